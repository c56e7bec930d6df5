from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sumexp.torch import _attempts


def _theirs(name: str, input: Tensor, dim: int | None, third: Any, dtype: Any, out: Tensor | None) -> Tensor:
    stacklevel, dtype = (third, dtype) if isinstance(third, int) else (3, dtype or third)
    if out is None:
        result: Tensor = getattr(F, name)(input, dim, stacklevel + 2, dtype)
    else:
        result = getattr(torch, name)(input, dim, dtype=dtype, out=out)
    return result


def softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int | torch.dtype | None = 3,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """torch.softmax and torch.nn.functional.softmax."""
    result = _attempts.softmax("softmax", input, dim, _stacklevel, dtype, out=out)
    return _theirs("softmax", input, dim, _stacklevel, dtype, out) if result is None else result


def log_softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int | torch.dtype | None = 3,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """torch.log_softmax and torch.nn.functional.log_softmax."""
    result = _attempts.softmax("log_softmax", input, dim, _stacklevel, dtype, out=out)
    return _theirs("log_softmax", input, dim, _stacklevel, dtype, out) if result is None else result


def softmin(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """torch.nn.functional.softmin."""
    result = _attempts.softmax("softmin", input, dim, _stacklevel, dtype)
    return _theirs("softmin", input, dim, _stacklevel, dtype, None) if result is None else result


def logsumexp(
    input: Tensor, dim: int | tuple[int, ...] | list[int], keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """torch.logsumexp."""
    if out is not None:
        return torch.logsumexp(input, dim, keepdim, out=out)
    result = _attempts.logsumexp(input, dim, keepdim)
    return torch.logsumexp(input, dim, keepdim) if result is None else result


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
    loss = _attempts.cross_entropy(*arguments)
    return F.cross_entropy(*arguments) if loss is None else loss
