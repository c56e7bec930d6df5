import itertools
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import sumexp
import sumexp._torch  # registers the operators, which a saved program may name
from sumexp import _core
from sumexp._call import call
from sumexp._core import is_plain_input, run

_FLOATS = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
_PLAIN = (Tensor, torch.nn.Parameter)
_HAS_CUDA = _core.has_cuda and torch.version.cuda is not None
# sumexp raises these before it writes anything. PyTorch then takes the call, or raises its own error.
_REFUSALS = (TypeError, ValueError, IndexError)


def _takes(input: Any) -> bool:
    return type(input) in _PLAIN and input.dtype in _FLOATS and (input.is_cpu or (input.is_cuda and _HAS_CUDA))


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


def _softmax(name: str, input: Tensor, dim: int | None, stacklevel: Any, dtype: Any, out: Tensor | None) -> Tensor:
    has_defaults = dtype is None and out is None and dim is not None and type(stacklevel) is int
    if has_defaults and not is_dynamo_compiling() and is_plain_input(input):  # all that follows, in less time
        try:
            result: Tensor = run(name, (input, dim, 1.0, None, None, None, None, False, None, None))
            return result
        except _REFUSALS:
            pass
    if isinstance(stacklevel, torch.dtype):  # torch.softmax has the dtype third, where the functional form has this
        stacklevel, dtype = 3, stacklevel
    if dim is None:
        dim = F._get_softmax_dim(name, input.dim(), stacklevel + 1)  # type: ignore[attr-defined]
    if out is None and _takes(input) and input.layout is torch.strided and not input.is_nested:
        if dtype is None:
            dtype = torch.float32 if _is_autocast_to_float32(input) else None
        elif dtype in _FLOATS and torch.promote_types(input.dtype, dtype) != dtype:
            input = input.to(dtype)  # PyTorch rounds the input, not only the result
        try:
            return cast("Tensor", call(name, _in_c_order(input), dim, 1.0, None, None, None, None, False, dtype, None))
        except _REFUSALS:
            pass
    if name == "softmin":
        return F.softmin(input, dim, dtype=dtype)
    theirs = torch.softmax if name == "softmax" else torch.log_softmax
    return theirs(input, dim, dtype=dtype) if out is None else theirs(input, dim, dtype=dtype, out=out)


def softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int | torch.dtype | None = 3,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """torch.softmax and torch.nn.functional.softmax."""
    return _softmax("softmax", input, dim, _stacklevel, dtype, out)


def log_softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int | torch.dtype | None = 3,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """torch.log_softmax and torch.nn.functional.log_softmax."""
    return _softmax("log_softmax", input, dim, _stacklevel, dtype, out)


def softmin(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """torch.nn.functional.softmin."""
    return _softmax("softmin", input, dim, _stacklevel, dtype, None)


def logsumexp(
    input: Tensor, dim: int | tuple[int, ...] | list[int], keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """torch.logsumexp."""
    has_axes = isinstance(dim, int) or (isinstance(dim, (tuple, list)) and len(dim) > 0)
    is_plain = not is_dynamo_compiling() and is_plain_input(input)
    if out is None and has_axes and (is_plain or _takes(input)):
        dtype = torch.float32 if not is_plain and _is_autocast_to_float32(input) else None
        try:
            result: Tensor = call("logsumexp", input, dim, 1.0, None, None, None, None, False, dtype, keepdim)
            return result if is_plain else result.contiguous()
        except _REFUSALS:
            pass
    return torch.logsumexp(input, dim, keepdim) if out is None else torch.logsumexp(input, dim, keepdim, out=out)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: Any = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """torch.nn.functional.cross_entropy, with the classes on dimension 1."""
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    is_plain = not is_dynamo_compiling() and is_plain_input(input)
    if (is_plain or (_takes(input) and input.numel() > 0)) and type(target) in _PLAIN:
        dtype = torch.float32 if not is_plain and _is_autocast_to_float32(input, on_cpu_too=True) else input.dtype
        # Operands of mixed types meet PyTorch's own promotion.
        floats = dtype, input.dtype
        takes_target = (target.dtype in floats and ignore_index < 0) or not target.is_floating_point()
        if takes_target and (weight is None or (_takes(weight) and weight.dtype in floats)):
            options = min(input.ndim - 1, 1), weight, ignore_index, reduction, None, label_smoothing, 0.0, 1.0, None
            try:
                loss: Tensor = call("cross_entropy", input, target, *options)
                loss = loss if loss.dtype == dtype else loss.to(dtype)
                return loss if is_plain else loss.contiguous()
            except _REFUSALS:
                pass
    return F.cross_entropy(
        input, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
