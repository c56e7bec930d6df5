from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sumexp._torch.operation import PLAIN_TYPES
from sumexp.torch import _attempts
from sumexp.torch._routes import route


def _softmax(name: str, input: Tensor, dim: int | None, third: Any, dtype: Any, out: Tensor | None) -> Tensor:
    """torch.softmax has the dtype `third`, where F.softmax has a stack level."""
    if not is_dynamo_compiling() and type(input) in PLAIN_TYPES:  # as `route` would, in less time
        result = _attempts.softmax(name, input, dim, third, dtype, out=out)
        if result is not None:
            return result
    stacklevel, dtype = (third, dtype) if isinstance(third, int) else (3, dtype or third)
    if out is not None:
        return route(getattr(torch, name), (input, dim), {"dtype": dtype, "out": out})
    return route(getattr(F, name), (input, dim, stacklevel + 2, dtype), {})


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
    if out is not None:
        return torch.logsumexp(input, dim, keepdim, out=out)
    return route(torch.logsumexp, (input, dim, keepdim), {})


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
    arguments = input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
    return route(F.cross_entropy, arguments, {})
