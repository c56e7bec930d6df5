"""Tells scikit-build-core what the extra `sumexp[cuda]` installs: the cuBLAS of the toolkit that builds the wheel."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def find_nvcc() -> str | None:
    """Where CMake looks, in its order."""
    defined = re.findall(r"-DCMAKE_CUDA_COMPILER(?::\w+)?=(\S+)", os.environ.get("CMAKE_ARGS", ""))
    named = shlex.split(os.environ.get("CUDACXX", ""))
    candidates = [*defined[-1:], *named[:1], "nvcc", f"{os.environ.get('CUDA_PATH', '')}/bin/nvcc"]
    return next(filter(None, map(shutil.which, candidates)), None)


def cublas_requirements() -> list[str]:
    nvcc = find_nvcc()
    if nvcc is None:
        return []
    major = int(re.findall(r"release (\d+)", subprocess.check_output([nvcc, "--version"], text=True))[0])
    package = "nvidia-cublas-cu12" if major == 12 else "nvidia-cublas"
    return [f"{package}>={major},<{major + 1}"]


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    return {"optional-dependencies": {"cuda": cublas_requirements()}}


def get_requires_for_dynamic_metadata(settings: Mapping[str, Any]) -> list[str]:
    """CUTLASS, which only a build with CUDA needs."""
    return (Path(__file__).parents[2] / "cmake/cutlass.txt").read_text().split() if find_nvcc() else []


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    """A wheel need not agree with the sdist that it is built from."""
    return {"optional-dependencies": True}
