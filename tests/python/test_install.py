"""Each way to install gives something that works outside the checkout. With ccache, each takes a minute or two."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import sumexp

pytestmark = pytest.mark.downloads

ROOT = Path(__file__).parents[2]
SYSTEM_LIBRARIES = ("ld-linux", "libc.", "libm.", "libdl.", "librt.", "libpthread.", "libgcc_s.", "libstdc++.")


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    return tmp_path_factory.mktemp("outside")


@pytest.fixture(scope="module")
def run(outside):
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "LD_LIBRARY_PATH")}
    environment = inherited | {"TMPDIR": str(outside), "CCACHE_BASEDIR": str(outside)}

    def run(*command, **variables):
        done = subprocess.run(command, cwd=outside, env=environment | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def dist(run, outside):
    """The sdist, and the wheel that is built from it, repaired as scripts/wheel does."""
    folder = outside / "dist"
    run(sys.executable, "-m", "build", "--outdir", folder, "-Ccmake.define.SUMEXP_REQUIRE_NOTICES=ON", ROOT)
    (unrepaired,) = folder.glob("*.whl")
    run(sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", folder, unrepaired)
    unrepaired.unlink()
    return folder


@pytest.fixture(scope="module")
def needs_its_own_tbb(run, outside):
    """A library that brings a libtbb.so.12 with a function that ours lacks, as scikit-learn-intelex does."""
    (outside / "tbb.cpp").write_text("int newer() { return 42; }")
    (outside / "user.cpp").write_text('int newer(); extern "C" int answer() { return newer(); }')
    run("g++", "-shared", "-fPIC", "tbb.cpp", "-o", "libtbb.so.12", "-Wl,-soname,libtbb.so.12")
    run("g++", "-shared", "-fPIC", "user.cpp", "-o", "libuser.so", "libtbb.so.12", "-Wl,-rpath,$ORIGIN")
    return outside / "libuser.so"


def test_the_wheel_is_fit_to_publish(run, dist):
    (wheel,) = dist.glob("*manylinux*.whl")
    run(sys.executable, "-m", "twine", "check", "--strict", *dist.iterdir())
    with zipfile.ZipFile(wheel) as archive:
        files = [name for name in archive.namelist() if not name.endswith("/")]
        notices = b"".join(archive.read(name) for name in files if ".dist-info/licenses/" in name).lower()
    # Those of nanobind and its hash table name only their authors.
    for words in (b"highway", b"tbb", b"openblas", b"dlpack", b"numpy", b"wenzel jakob", b"goetghebuer"):
        assert words in notices
    assert b"nvidia" in notices or not sumexp._core.has_cuda


@pytest.mark.parametrize("source", ["whl", "tar.gz", "git"])
def test_pip_install(source, run, outside, needs_its_own_tbb, request):
    requirement = f"git+file://{ROOT}" if source == "git" else next(request.getfixturevalue("dist").glob(f"*.{source}"))
    venv = outside / f"venv-{source}"
    python = venv / "bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", python, "install", requirement)

    assert str(venv) in run(python, "-c", "import sumexp; print(sumexp.__file__)")
    assert f"sumexp {sumexp.__version__}" in run(python, "-m", "sumexp")
    assert "matches float64" in run(python, "-m", "sumexp", "bench", "256x1000")
    (extension,) = venv.glob("lib/*/site-packages/sumexp/_core.*.so")
    for name, _, path in (line.strip().partition(" => ") for line in run("ldd", extension).splitlines()):
        assert not path or path.startswith(str(venv)) or name.startswith(SYSTEM_LIBRARIES)
    assert all("-sumexp.so" in library.name for library in extension.with_name("lib").iterdir())
    later_load = f"""
import ctypes, numpy, sumexp
sumexp.softmax(numpy.zeros((1000, 1000)))
print(ctypes.CDLL("{needs_its_own_tbb}").answer())
"""
    assert run(python, "-c", later_load).strip() == "42"


def test_cmake_install_and_find_package(run, outside):
    build, prefix, consumer = ROOT / "build-install", outside / "prefix", outside / "consumer"
    run("cmake", "-S", ROOT, "-B", build)
    run("cmake", "--build", build, CCACHE_BASEDIR=str(ROOT))
    run("cmake", "--install", build, "--prefix", prefix)

    run("cmake", "-S", ROOT / "tests/consumer", "-B", consumer, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", consumer)
    main, libraries = ROOT / "tests/consumer/main.cpp", prefix / "lib"
    run("g++", "-std=c++20", main, f"-I{prefix}/include", f"-L{libraries}", "-lsumexp", f"-Wl,-rpath,{libraries}")
    for program in (consumer / "consumer", outside / "a.out"):
        assert run(program).startswith("0.5 0.5 0 0 softmax: axis 1")
