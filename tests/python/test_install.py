"""Each way to install gives something that works outside the checkout. With ccache, each takes a minute or two."""

import os
import subprocess
import sys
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
    run(sys.executable, "-m", "build", "--outdir", outside / "dist", ROOT)  # the sdist, and from that the wheel
    return outside / "dist"


@pytest.mark.parametrize("source", ["whl", "tar.gz", "git"])
def test_pip_install(source, run, outside, request):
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
