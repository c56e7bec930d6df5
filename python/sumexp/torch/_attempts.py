"""PyTorch's functions on sumexp's kernels. Each returns None for a call that it leaves to PyTorch."""

import itertools
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import sumexp
from sumexp import _core
from sumexp import _torch_private as private
from sumexp._call import call
from sumexp._core import is_plain_input, run
from sumexp._torch import PLAIN_TYPES, early_gradient, is_eager
from sumexp._torch.losses import CROSS_ENTROPY

_FLOATS = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
# sumexp raises these before it writes anything. PyTorch then takes the call, or raises its own error.
_REFUSALS = (TypeError, ValueError, IndexError)


def _raise_if_foreign(error: Exception) -> None:
    if not getattr(error, "is_from_sumexp", False):
        raise error


@private.constant_when_compiled
def _can_use_gpu(index: int) -> bool:
    return torch.version.cuda is not None and _core.cuda_unusable_reason(index) is None


def _takes(input: Any) -> bool:
    """torch.jit.trace serves exports, which know only PyTorch's operators. Forward mode would gain nothing."""
    return (
        type(input) in PLAIN_TYPES
        and input.dtype in _FLOATS
        and input.layout is torch.strided
        and not input.is_nested
        and (input.is_cpu or (input.is_cuda and _can_use_gpu(input.device.index)))
        and (
            is_dynamo_compiling()
            or not (private.is_jit_tracing() or private.is_forward_mode() or private.has_names(input))
        )
    )


def _is_autocast_to_float32(input: Tensor, on_cpu_too: bool = False) -> bool:
    if input.is_cuda:
        return torch.is_autocast_enabled("cuda") and input.dtype != torch.float64
    return on_cpu_too and torch.is_autocast_enabled("cpu") and input.dtype != torch.float64


def _in_c_order(input: Tensor) -> Tensor:
    """An input whose result is contiguous, as PyTorch's is. Slices and broadcasts need no copy for that."""
    if input.is_contiguous():
        return input
    strides = [stride for size, stride in zip(input.shape, input.stride(), strict=True) if size > 1 and stride != 0]
    is_ordered = all(outer >= inner for outer, inner in itertools.pairwise(strides))
    return input if is_ordered else sumexp.contiguous(input)


def softmax(
    name: str, input: Tensor, dim: Any = None, _stacklevel: Any = 3, dtype: Any = None, *, out: Any = None
) -> Tensor | None:
    """Also log_softmax and softmin, by `name`. torch.softmax has the dtype third, where F.softmax has `_stacklevel`."""
    try:
        has_defaults = dtype is None and out is None and type(dim) is int and type(_stacklevel) is int
        if has_defaults and not is_dynamo_compiling() and is_plain_input(input):  # all that follows, in less time
            return cast("Tensor", run(name, (input, dim, 1.0, None, None, None, None, False, None, None)))
        if out is not None or not (dim is None or isinstance(dim, int)) or not _takes(input):
            return None
        if not isinstance(_stacklevel, int):
            _stacklevel, dtype = 3, dtype or _stacklevel
        if dim is None:
            dim = private.implicit_softmax_dim(name, input.dim(), _stacklevel + 1)
        if dtype is None:
            dtype = torch.float32 if _is_autocast_to_float32(input) else None
        elif dtype not in _FLOATS:
            return None
        elif torch.promote_types(input.dtype, dtype) != dtype:
            input = input.to(dtype)  # PyTorch rounds the input, not only the result
        return cast("Tensor", call(name, _in_c_order(input), dim, 1.0, None, None, None, None, False, dtype, None))
    except _REFUSALS as error:
        _raise_if_foreign(error)
        return None


def logsumexp(input: Tensor, dim: Any, keepdim: bool = False, *, out: Any = None) -> Tensor | None:
    has_axes = isinstance(dim, int) or (isinstance(dim, (tuple, list)) and len(dim) > 0)
    is_plain = not is_dynamo_compiling() and is_plain_input(input)
    if out is not None or not has_axes or not (is_plain or _takes(input)):
        return None
    dtype = torch.float32 if not is_plain and _is_autocast_to_float32(input) else None
    try:
        result: Tensor = call("logsumexp", input, dim, 1.0, None, None, None, None, False, dtype, keepdim)
    except _REFUSALS as error:
        _raise_if_foreign(error)
        return None
    return result if is_plain else result.contiguous()


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: Any = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    is_plain = not is_dynamo_compiling() and is_plain_input(input)
    if not (is_plain or (_takes(input) and input.numel() > 0)) or type(target) not in PLAIN_TYPES:
        return None
    dtype = torch.float32 if not is_plain and _is_autocast_to_float32(input, on_cpu_too=True) else input.dtype
    floats = dtype, input.dtype  # operands of other types meet PyTorch's own promotion
    if target.is_floating_point() and (target.dtype not in floats or ignore_index >= 0):
        return None
    if weight is not None and not (_takes(weight) and weight.dtype in floats):
        return None
    if size_average is not None or reduce is not None:
        reduction = private.legacy_reduction(size_average, reduce)
    rest = target, min(input.ndim - 1, 1), weight, ignore_index, reduction, None, label_smoothing, 0.0, 1.0, None
    try:
        loss: Tensor = call("cross_entropy", _safe_from_changes(input, rest), *rest)
    except _REFUSALS as error:
        _raise_if_foreign(error)
        return None
    loss = loss if loss.dtype == dtype else loss.to(dtype)
    return loss if is_plain else loss.contiguous()


def _safe_from_changes(logits: Tensor, rest: tuple[Any, ...]) -> Tensor:
    """PyTorch's loss lets a program change its logits before the backward pass. So where ours holds them, it copies."""
    if is_dynamo_compiling() or not torch.is_grad_enabled():
        return logits
    a = CROSS_ENTROPY.arguments((logits, *rest))
    if is_eager(a) and early_gradient.replaces_logits(a):
        return logits
    is_recorded = any(isinstance(x, Tensor) and x.requires_grad for x in a) or private.is_functorch_active()
    return logits.clone() if is_recorded else logits
