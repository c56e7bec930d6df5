"""What a build makes of the machine's toolkit and GPUs."""

import os
import re
import runpy
import subprocess
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
CUDA_EXTRA = runpy.run_path(ROOT / "python/wheel/cuda_extra.py")
NVCC = CUDA_EXTRA["find_nvcc"]()
needs_nvcc = pytest.mark.skipif(NVCC is None, reason="needs nvcc")


def machine_code(source, chip, folder):
    (folder / "kernel.cu").write_text(source)
    options = ["-std=c++20", "--expt-relaxed-constexpr", f"-I{ROOT}/src", f"-I{ROOT}/include", f"-arch={chip}"]
    subprocess.run(["timeout", "120", NVCC, *options, "--cubin", "kernel.cu"], cwd=folder, check=True)
    return (folder / "kernel.cubin").read_bytes()


@pytest.mark.parametrize("variable", ["CUDACXX", "CMAKE_ARGS", "PATH"])
@pytest.mark.parametrize(("release", "cublas"), [(12.8, "nvidia-cublas-cu12>=12,<13"), (13.0, "nvidia-cublas>=13,<14")])
def test_the_extra_installs_the_toolkits_cublas(tmp_path, monkeypatch, variable, release, cublas):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
    nvcc.chmod(0o755)
    values = {"CUDACXX": nvcc, "CMAKE_ARGS": f"-DCMAKE_CUDA_COMPILER={nvcc}", "PATH": tmp_path}
    for name, value in values.items():
        monkeypatch.setenv(name, str(value) if name == variable else "")
    assert CUDA_EXTRA["dynamic_metadata"]({}, {}) == {"optional-dependencies": {"cuda": [cublas]}}


@needs_nvcc
def test_a_build_is_for_the_machines_gpus_if_it_has_any(tmp_path):
    project = f"cmake_minimum_required(VERSION 3.26)\nproject(p CXX)\ninclude({ROOT}/cmake/CudaSetup.cmake)\n"
    (tmp_path / "CMakeLists.txt").write_text(project)
    environment = {name: value for name, value in os.environ.items() if name != "CUDAARCHS"}
    present = {"{}{}-real".format(*torch.cuda.get_device_capability(i)) for i in range(torch.cuda.device_count())}
    for _ in range(2):  # the second time, CMake's cache has a value
        log = subprocess.check_output(["cmake", "-S", tmp_path, "-B", tmp_path / "build"], env=environment, text=True)
        chosen = re.search("Building for these GPUs: (.*)", log)[1]
        assert set(chosen.split(";")) == (present or {"75-real", "80-real", "90"})


@needs_nvcc
def test_bulk_copies_on_sm_120_make_no_call_into_the_driver(tmp_path):
    if "sm_120" not in subprocess.check_output([NVCC, "--list-gpu-code"], text=True):
        pytest.skip("needs CUDA 12.8")
    source = """
#include "runtime/cuda/async_copy.cuh"
using namespace sumexp::gpu;
__global__ void copy(const std::byte* x) { shared_at<ArrivalBarrier>(0)->load_in_bulk(128, x, 4096, false); }
"""
    assert b"cuda_syscall" not in machine_code(source, "sm_120", tmp_path)


@needs_nvcc
@pytest.mark.parametrize("op", ["SoftmaxBackward", "LogSoftmaxBackward"])
def test_the_general_backward_kernels_compile_for_sm_75(tmp_path, op):
    source = """
#include "rows/cuda/row_kernels.cuh"
using namespace sumexp;
auto kernel() { return gpu::lanes_kernel<gpu::Variant<ops::OP, float, plan::kAnything>>; }
"""
    assert b"lanes_kernel" in machine_code(source.replace("OP", op), "sm_75", tmp_path)
