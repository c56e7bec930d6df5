"""The private names of PyTorch that the binding relies on."""

from typing import Any

import torch
from torch.autograd import forward_ad

_C: Any = torch._C

count_dispatch_modes = _C._len_torch_dispatch_stack
is_functorch_active = _C._are_functorch_transforms_active
is_jit_tracing = _C._is_tracing

empty_on_cpu = _C._dynamo.guards._empty_strided_cpu
empty_on_current_gpu = _C._dynamo.guards._empty_strided_cuda
increment_versions = _C._increment_version
is_any_autocast_enabled = _C._is_any_autocast_enabled
is_batched = _C._functorch.is_batchedtensor
is_zero_tensor = _C.TensorBase._is_zerotensor


def current_gpu() -> int:
    index: int = _C._cuda_getDevice()
    return index


def is_transforming() -> bool:
    """Whether anything but eager autograd watches operations."""
    return bool(is_functorch_active() or count_dispatch_modes() or is_jit_tracing() or forward_ad._current_level >= 0)
