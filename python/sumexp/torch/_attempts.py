"""PyTorch's functions on sumexp's kernels. Each returns None for a call that it leaves to PyTorch.

They get plain tensors, or the fake ones that stand for those while a graph is compiled.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sumexp import _core
from sumexp import _torch_private as private
from sumexp._core import is_plain_input, run
from sumexp._torch import early_gradient
from sumexp._torch.inference import check
from sumexp._torch.losses import CROSS_ENTROPY
from sumexp._torch.operation import OPERATIONS, PLAIN_TYPES, Arguments
from sumexp._torch.routing import is_eager

_FLOATS = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
_pack_softmax = OPERATIONS["softmax"].packer("x", "axis", "dtype")
_pack_logsumexp = OPERATIONS["logsumexp"].packer("x", "axis", "dtype", "keepdims")
_pack_loss = CROSS_ENTROPY.packer(
    "logits", "target", "axis", "class_weight", "ignore_index", "reduction", "label_smoothing"
)


def _takes(input: Any) -> bool:
    """torch.jit.trace serves exports, which know only PyTorch's operators. Forward mode would gain nothing."""
    return (
        isinstance(input, Tensor)
        and input.dtype in _FLOATS
        and input.layout is torch.strided
        and not (input.is_nested or private.has_names(input) or private.is_jit_tracing() or private.is_forward_mode())
        and (input.is_cpu or (input.is_cuda and _can_use_gpu(input.device.index)))
    )


def _can_use_gpu(index: int) -> bool:
    return torch.version.cuda is not None and _core.cuda_unusable_reason(index) is None


def _is_autocast_to_float32(input: Tensor, on_cpu_too: bool = False) -> bool:
    if input.is_cuda:
        return torch.is_autocast_enabled("cuda") and input.dtype != torch.float64
    return on_cpu_too and torch.is_autocast_enabled("cpu") and input.dtype != torch.float64


def _run_in_c_order(name: str, arguments: tuple[Any, ...]) -> Any:
    """Gives a contiguous result, as PyTorch does. Slices and broadcasts need no copy for that."""
    x = arguments[0]
    if not x.is_contiguous():
        strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and stride != 0]
        if any(outer < inner for outer, inner in itertools.pairwise(strides)):
            x = run("contiguous", (x,))
    return run(name, (x, *arguments[1:]))


def _unless_refused(name: str, arguments: tuple[Any, ...], function: Callable[..., Tensor] = run) -> Tensor | None:
    """sumexp refuses a call before it writes anything. PyTorch then takes it, or raises its own error."""
    try:
        if type(arguments[0]) not in PLAIN_TYPES:  # once compiled, it would be too late
            operation = OPERATIONS[name]
            check(operation, operation.prepare(arguments))
        return function(name, arguments)
    except (TypeError, ValueError, IndexError) as error:
        if not getattr(error, "is_from_sumexp", False):
            raise
        return None


def softmax(
    name: str, input: Tensor, dim: Any = None, _stacklevel: Any = 3, dtype: Any = None, *, out: Any = None
) -> Tensor | None:
    """Also log_softmax and softmin, by `name`. torch.softmax has the dtype third, where F.softmax has `_stacklevel`."""
    if not (dtype is None and out is None and type(dim) is int and type(_stacklevel) is int and is_plain_input(input)):
        if out is not None or not (dim is None or isinstance(dim, int)) or not _takes(input):
            return None
        if not isinstance(_stacklevel, int):
            _stacklevel, dtype = 3, dtype or _stacklevel
        if dim is None:
            dim = private.implicit_softmax_dim(name, input.dim(), _stacklevel + 2)
        if dtype is None:
            dtype = torch.float32 if _is_autocast_to_float32(input) else None
        elif dtype not in _FLOATS:
            return None
        elif torch.promote_types(input.dtype, dtype) != dtype:
            input = input.to(dtype)  # PyTorch rounds the input, not only the result
        return _unless_refused(name, _pack_softmax((input, dim, dtype)), _run_in_c_order)
    return _unless_refused(name, (input, dim))


def logsumexp(input: Tensor, dim: Any, keepdim: bool = False, *, out: Any = None) -> Tensor | None:
    has_axes = isinstance(dim, int) or (isinstance(dim, (tuple, list)) and len(dim) > 0)
    is_plain = is_plain_input(input)
    if out is not None or not has_axes or not (is_plain or _takes(input)):
        return None
    dtype = torch.float32 if not is_plain and _is_autocast_to_float32(input) else None
    result = _unless_refused("logsumexp", _pack_logsumexp((input, dim, dtype, keepdim)))
    return result if is_plain or result is None else result.contiguous()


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
    is_plain = is_plain_input(input)
    if not (is_plain or (_takes(input) and input.numel() > 0)) or not isinstance(target, Tensor):
        return None
    dtype = torch.float32 if not is_plain and _is_autocast_to_float32(input, on_cpu_too=True) else input.dtype
    floats = dtype, input.dtype  # operands of other types meet PyTorch's own promotion
    if target.is_floating_point() and (target.dtype not in floats or ignore_index >= 0):
        return None
    if weight is not None and not (_takes(weight) and weight.dtype in floats):
        return None
    if size_average is not None or reduce is not None:
        reduction = private.legacy_reduction(size_average, reduce)
    a = _pack_loss((input, target, min(input.ndim - 1, 1), weight, ignore_index, reduction, label_smoothing))
    loss = _unless_refused("cross_entropy", a, _run_holding_copies)
    if loss is None:
        return None
    loss = loss if loss.dtype == dtype else loss.to(dtype)
    return loss if is_plain else loss.contiguous()


def _run_holding_copies(name: str, arguments: tuple[Any, ...]) -> Any:
    """PyTorch's loss holds copies of some operands, so a program may change those before the backward pass."""
    a = CROSS_ENTROPY.arguments(arguments)
    is_learned = a.logits.requires_grad or a.target.requires_grad or getattr(a.class_weight, "requires_grad", False)
    if not (is_learned or private.is_functorch_active()) or not torch.is_grad_enabled():
        return run(name, a)
    is_autocast = private.is_any_autocast_enabled()
    if not a.target.is_contiguous() or (a.target.is_floating_point() and (is_autocast or a.label_smoothing != 0)):
        a = a._replace(target=_copy(a.target))
    if a.class_weight is not None and is_autocast:
        a = a._replace(class_weight=_copy(a.class_weight))
    if early_gradient.replaces_logits(a):
        if is_eager(a):
            return run(name, a)
        if _is_compiled(a):
            return early_gradient.trace(a)
    return run(name, a._replace(logits=_copy(a.logits)))


def _is_compiled(a: Arguments) -> bool:
    return type(a.logits) not in PLAIN_TYPES and not private.is_exporting and not private.is_functorch_active()


def _copy(x: Tensor) -> Any:
    """Ours, unlike PyTorch's, checks that there is memory, and is not dropped by a compiler."""
    is_watched = type(x) in PLAIN_TYPES and _core.is_transforming()
    return x.clone() if is_watched else run("astype", (x, x.dtype))


ATTEMPTS: dict[Any, Callable[..., Tensor | None]] = {
    **{
        getattr(owner, name): functools.partial(softmax, name)
        for owner in (torch, Tensor, torch.special, F)
        for name in ("softmax", "log_softmax")
    },
    **dict.fromkeys((torch.logsumexp, Tensor.logsumexp, torch.special.logsumexp), logsumexp),
    F.softmin: functools.partial(softmax, "softmin"),
    F.cross_entropy: cross_entropy,
}
FUNCTIONS = tuple(ATTEMPTS)
_NUMPY_SPELLINGS = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input"}


def attempt_first(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    named = {_NUMPY_SPELLINGS.get(name, name): x for name, x in kwargs.items()} if kwargs else kwargs
    result = ATTEMPTS[function](*args, **named)
    return function(*args, **kwargs) if result is None else result
