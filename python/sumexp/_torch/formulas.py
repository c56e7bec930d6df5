"""Pieces of the operations' composed forms. No NaN at a hidden place may reach a value or a derivative."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sumexp._torch.operation import Arguments

Dims = Sequence[int]


def row_sum(values: Tensor, dims: Dims) -> Tensor:
    return values.sum(tuple(dims), keepdim=True) if dims else values


def per_row(numbers: Any, dims: Dims) -> Any:
    """A number, or an array of one for each row, made to broadcast against whole rows."""
    if isinstance(numbers, Tensor) and numbers.dim() > 0:
        return functools.reduce(torch.unsqueeze, sorted(dims), numbers)
    return numbers


def positions(x: Tensor, dim: int) -> Tensor:
    return torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - 1 - dim))


def visible(x: Tensor, a: Arguments, dims: Dims) -> Tensor | None:
    """The places that `bias`, `mask`, `lengths` and `causal` keep. None if there are none of those."""
    keeps = []
    if a.bias is not None:
        keeps.append(torch.as_tensor(a.bias != -math.inf, device=x.device))
    if a.mask is not None:
        keeps.append(torch.as_tensor(a.mask != 0, device=x.device))
    if a.lengths is not None:
        keeps.append(positions(x, dims[0]) < per_row(a.lengths, dims))
    if a.causal:
        keeps.append(positions(x, x.dim() - 1) <= positions(x, x.dim() - 2) + (x.shape[-1] - x.shape[-2]))
    return functools.reduce(torch.logical_and, keeps) if keeps else None


def kept(keep: Tensor | None, values: Tensor, otherwise: float = 0.0) -> Tensor:
    return values if keep is None else torch.where(keep, values, otherwise)


def scaled(x: Tensor, temperature: Any, softcap: float | None, dims: Dims) -> Tensor:
    infinite = x.isinf()
    finite = x.masked_fill(infinite, 0)
    if softcap is not None:
        finite = softcap * torch.tanh(finite / softcap)
    return torch.where(infinite, x, (finite / per_row(temperature, dims)).to(x.dtype))


def scores(x: Tensor, a: Arguments, dims: Dims, keep: Tensor | None) -> Tensor:
    result = scaled(kept(keep, x), a.temperature, a.softcap, dims)
    return kept(keep, result if a.bias is None else (result + a.bias).to(x.dtype), -math.inf)


def has_weight(logs: Tensor, dims: Dims) -> Tensor:
    """Whether a row has a place above -inf."""
    return row_sum(logs != -math.inf, dims) != 0


def logsumexp(scores: Tensor, dims: Dims) -> Tensor:
    return scores.logsumexp(tuple(dims), keepdim=True) if dims else scores


def log_softmax(scores: Tensor, dims: Dims) -> Tensor:
    shifted = scores - logsumexp(scores.detach(), dims)  # a single rounded logsumexp loses too much of large scores
    return shifted - logsumexp(shifted, dims)


def times_log(weights: Tensor, logs: Tensor) -> Tensor:
    """The product, but 0 where a weight of 0 meets an infinity."""
    return weights * logs.masked_fill((weights == 0) & ~logs.isfinite(), 0)
