"""cuDNN's softmax, called directly, for the dense cases that it takes."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable

import torch

from workloads import Case

DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 9}
ALGORITHMS = {"softmax": 1, "log_softmax": 2}
NCHW, PER_INSTANCE, PER_CHANNEL = 0, 0, 1
ONE, ZERO = ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"cuDNN status {status}")


@functools.cache
def _library() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    library, handle = ctypes.CDLL("libcudnn.so.9"), ctypes.c_void_p()
    _check(library.cudnnCreate(ctypes.byref(handle)))
    return library, handle


def build(case: Case) -> Callable[..., torch.Tensor] | None:
    algorithm = ALGORITHMS.get(case.op.removesuffix("_backward"))
    if algorithm is None or case.view or case.mask or case.dtype not in DATA_TYPES:
        return None
    library, handle = _library()
    axis, layout = case.axis % len(case.shape), ctypes.c_void_p()
    extents = math.prod(case.shape[:axis]), case.shape[axis], math.prod(case.shape[axis + 1 :]), 1
    _check(library.cudnnCreateTensorDescriptor(ctypes.byref(layout)))
    _check(library.cudnnSetTensor4dDescriptor(layout, NCHW, DATA_TYPES[case.dtype], *extents))
    mode = PER_INSTANCE if extents[2] == 1 else PER_CHANNEL
    entry = library.cudnnSoftmaxBackward if case.op.endswith("_backward") else library.cudnnSoftmaxForward

    def call(*inputs: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(inputs[0])
        operands = [word for t in reversed(inputs) for word in (layout, ctypes.c_void_p(t.data_ptr()))]
        _check(library.cudnnSetStream(handle, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)))
        _check(entry(handle, algorithm, mode, ONE, *operands, ZERO, layout, ctypes.c_void_p(out.data_ptr())))
        return out

    return call
