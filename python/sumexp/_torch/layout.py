"""The shapes, strides and dtypes that the kernels give their results, for sizes that may be symbolic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def reduced_dims(name: str, axis: Any, rank: int) -> list[int]:
    """The axes, counted from the front. A 0-d tensor is one row over no axis."""
    if axis is None:
        return list(range(rank))
    axes = axis if isinstance(axis, Sequence) else [axis]
    for each in axes:
        if not -max(rank, 1) <= each < max(rank, 1):
            raise IndexError(f"{name}: axis {each} is out of range for {rank} dimensions")
    return [each % rank for each in axes if rank > 0]


def accumulator(*operands: Any) -> torch.dtype:
    """What holds the values of all these tensors and dtypes. Anything else has no say."""
    dtypes = (getattr(each, "dtype", each) for each in operands)
    is_wide = any(isinstance(each, torch.dtype) and each.itemsize >= 4 and each != torch.float32 for each in dtypes)
    return torch.float64 if is_wide else torch.float32


def empty_ordered(lead: Tensor, shape: Sequence[int], like: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Dense, with the dimensions in the order of the strides `like`: sumexp::dense_strides."""
    order = list(reversed(range(len(shape))))
    ordered = [i for i, d in enumerate(order) if like[d] != 0 and shape[d] > 1]
    for n, i in enumerate(ordered):
        for j in ordered[n + 1 :]:
            if like[order[j]] < like[order[i]]:
                order[i], order[j] = order[j], order[i]
    strides, stride = list(shape), 1
    for d in order:
        strides[d] = stride
        stride = stride * torch.sym_max(shape[d], 1)
    return lead.new_empty_strided(shape, strides, dtype=dtype)


def empty_places(lead: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return empty_ordered(lead, lead.shape, lead.stride(), dtype or lead.dtype)


def empty_rows(lead: Tensor, dims: Sequence[int], dtype: torch.dtype, keepdims: bool = False) -> Tensor:
    kept = [d for d in range(lead.dim()) if keepdims or d not in dims]
    shape = [1 if d in dims else lead.shape[d] for d in kept]
    return empty_ordered(lead, shape, [lead.stride(d) for d in kept], dtype)
