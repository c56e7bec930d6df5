"""Drivers and GPUs that this machine does not have, by a mock of libcuda.so.1."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sumexp import _core

pytestmark = pytest.mark.skipif(not _core.has_cuda, reason="needs a build with CUDA")

NEW_DRIVER = 99000
PRELUDE = """
import ctypes
from sumexp import _core
driver = ctypes.CDLL("libcuda.so.1")
def try_gpu(index):
    try:
        _core.synchronize(index)
    except RuntimeError as error:
        return str(error)
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("mock_driver") / "libcuda.cpp"
    subprocess.run(["g++", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)

    def python(*arguments, version, gpus):
        libraries = f"{folder}:{os.environ.get('LD_LIBRARY_PATH', folder)}"
        variables = {"LD_LIBRARY_PATH": libraries, "MOCK_VERSION": str(version), "MOCK_GPUS": gpus}
        return subprocess.check_output([sys.executable, *arguments], env=os.environ | variables, text=True).splitlines()

    return python


@pytest.mark.parametrize(
    ("version", "gpus", "cause"),
    [
        (11080, "90", r"the NVIDIA driver is too old: it supports CUDA 11\.8, and this build needs CUDA 1\d\.0"),
        (NEW_DRIVER, "35", "this build has no code for sm_35"),
        (NEW_DRIVER, "", "no device"),
    ],
)
def test_the_cause_is_named_and_no_context_is_started(python, version, gpus, cause):
    program = f"""{PRELUDE}
print(_core.cuda_unusable_reason(0))
print(try_gpu(0))
print(any(map(driver.mock_has_context, range({len(gpus.split())}))))
"""
    reason, error, has_context = python("-c", program, version=version, gpus=gpus)
    assert re.search(cause, reason)
    assert error == f"synchronize: cannot use cuda:0: {reason}"
    assert has_context == "False"
    assert reason in python("-m", "sumexp", version=version, gpus=gpus)[2]


def test_bench_takes_the_cpu_if_the_gpu_is_of_no_use(python):
    assert any(
        "matches float64" in line for line in python("-m", "sumexp", "bench", "8x8", version=NEW_DRIVER, gpus="35")
    )


def test_each_gpu_is_judged_on_its_own(python):
    program = f"{PRELUDE}for index in range(-1, 150): print(_core.cuda_unusable_reason(index))"
    below, *reasons, beyond = python("-c", program, version=NEW_DRIVER, gpus=" ".join(map(str, range(149))))
    assert below == beyond == "the number of GPUs is 149"
    assert "no code for sm_61" in reasons[61]
    assert "None" in reasons


@pytest.mark.parametrize("earlier", [None, 2])
def test_a_call_starts_a_context_only_on_its_own_gpu_and_leaves_the_current_one(python, earlier):
    program = f"""{PRELUDE}
context, device = ctypes.c_void_p(), ctypes.c_int(-1)
if {earlier}:
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), {earlier})
    driver.cuCtxPushCurrent_v2(context)
usable = next(index for index in range(150) if _core.cuda_unusable_reason(index) is None)
try_gpu(usable)
driver.cuCtxGetDevice(ctypes.byref(device))
print(device.value)
print([index for index in range(150) if driver.mock_has_context(index) != (index == usable)])
"""
    current, others = python("-c", program, version=NEW_DRIVER, gpus=" ".join(map(str, range(150))))
    assert (current, others) == (("2", "[2]") if earlier else ("-1", "[]"))
