"""Pieces of the operations' composed forms.

They keep the kernels' accuracy, in values and in derivatives, and no NaN at a hidden place reaches either.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sumexp._torch.operation import Arguments, as_integers

Dims = Sequence[int]


def reduced_dims(axis: Any, rank: int) -> list[int]:
    """Checked axes, counted from the front. A 0-d tensor is one row over no axis."""
    axes = range(rank) if axis is None else as_integers(axis)
    return [each % rank for each in axes if rank > 0]


def accumulator(*operands: Any) -> torch.dtype:
    """What holds the values of all these tensors and dtypes. Anything else has no say."""
    dtypes = (getattr(each, "dtype", each) for each in operands)
    is_wide = any(isinstance(each, torch.dtype) and each.itemsize >= 4 and each != torch.float32 for each in dtypes)
    return torch.float64 if is_wide else torch.float32


def row_sum(values: Tensor, dims: Dims) -> Tensor:
    return values.sum(tuple(dims), keepdim=True) if dims else values


def row_max(values: Tensor, dims: Dims) -> Tensor:
    """With no derivative. An empty row gives -inf."""
    if not dims:
        return values.detach()
    if any(values.shape[dim] == 0 for dim in dims):
        return row_sum(values.detach(), dims) - math.inf
    return values.detach().amax(tuple(dims), keepdim=True)


def alone(marks: Tensor, dims: Dims) -> Tensor:
    """The marks of rows that have exactly one."""
    return marks & (row_sum(marks, dims) == 1)


def per_row(numbers: Any, dims: Dims) -> Any:
    """A number, or an array of one for each row, made to broadcast against whole rows."""
    if isinstance(numbers, Tensor) and numbers.dim() > 0:
        return functools.reduce(torch.unsqueeze, sorted(dims), numbers)
    return numbers


def positions(x: Tensor, dim: int) -> Tensor:
    return torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - 1 - dim))


def visible(x: Tensor, a: Arguments, dims: Dims) -> Tensor | None:
    """The places that the call's `bias`, `mask`, `lengths`, `causal` and `window` keep. None if it has none."""
    keeps = []
    if getattr(a, "bias", None) is not None:
        keeps.append(a.bias != -math.inf)
    if getattr(a, "mask", None) is not None:
        keeps.append(a.mask != 0)
    if getattr(a, "lengths", None) is not None:
        keeps.append(positions(x, dims[0]) < per_row(a.lengths, dims))
    if getattr(a, "causal", False) or getattr(a, "window", None) is not None:
        ahead = positions(x, x.dim() - 1) - positions(x, x.dim() - 2) - (x.shape[-1] - x.shape[-2])
        keeps += [ahead <= 0] if a.causal else []
        keeps += [] if a.window is None else [-ahead <= a.window[0], ahead <= a.window[1]]
    return functools.reduce(operator.and_, keeps, x.new_ones((), dtype=torch.bool)) if keeps else None


def kept(keep: Tensor | None, values: Tensor, otherwise: float = 0.0) -> Tensor:
    return values if keep is None else torch.where(keep, values, otherwise)


def inverse_temperature(temperature: Any, dims: Dims, dtype: torch.dtype) -> Any:
    """It stays finite when doubled. A bad temperature in an array gives NaN, as in the GPU's kernels."""
    highest = torch.finfo(dtype).max / 2
    if not isinstance(temperature, Tensor):
        return torch.sym_min(1 / temperature, highest)
    poison = torch.where((temperature > 0) & temperature.isfinite(), 1, math.nan)
    return per_row((poison / temperature.to(dtype)).clamp(max=highest).to(dtype), dims)


class Scores(NamedTuple):
    """Each score is `relative + offset`. Apart, a large offset costs the differences within a row no accuracy."""

    relative: Tensor  # -inf at hidden places
    offset: Tensor  # one a row
    ranks: Tensor  # in the order of the scores, with no ties that rounding made


def scores(
    x: Tensor, dims: Dims, keep: Tensor | None, temperature: Any, softcap: Any = None, bias: Any = None
) -> Scores:
    x = kept(keep, x)
    infinite = x.isinf()
    capped = x.masked_fill(infinite, 0)
    if softcap is not None:
        capped = softcap * torch.tanh(capped / softcap)
    inverse = inverse_temperature(temperature, dims, x.dtype)
    fixed = inverse.detach() if isinstance(inverse, Tensor) else inverse

    def with_infinities(values: Tensor) -> Tensor:
        return kept(keep, values + torch.where(infinite, x.detach(), 0), -math.inf)

    ranked = capped if bias is None else (capped * fixed + bias).to(x.dtype)
    ranks = with_infinities(ranked)
    pivot = row_max(kept(ranks == row_max(ranks, dims), capped, -math.inf), dims).nan_to_num(0, 0, 0)
    half_gaps = capped / 2 - pivot / 2  # a whole one may overflow
    if bias is None:
        return Scores(with_infinities(half_gaps * (2 * inverse)), pivot * inverse, ranks)
    # A bias may cancel a large x, so the values are not shifted. Their derivative in the temperature still is.
    drift = inverse - fixed
    return Scores(with_infinities(ranked + half_gaps * (2 * drift)), pivot * drift, ranks)


def has_weight(logs: Tensor, dims: Dims) -> Tensor:
    """Whether a row has a place above -inf."""
    return row_sum(logs != -math.inf, dims) != 0


def _around_peak(values: Tensor, dims: Dims) -> tuple[Tensor, Tensor, Tensor]:
    """A row's peak, each value less that, and the logsumexp of those gaps.

    A lone peak is left out of the sum, and its derivative comes from the other places'. So neither cancels against 1.
    """
    level = row_max(values, dims).nan_to_num(0, 0, 0)
    shifted = values - level
    is_peak = alone(shifted == 0, dims)
    peak = row_sum(kept(is_peak, shifted), dims)
    gaps = kept(~is_peak, shifted - peak)
    others = row_sum(kept(~is_peak, gaps.exp()), dims)
    return level + peak, gaps, torch.where(row_sum(is_peak, dims) != 0, others, others - 1).log1p()


def logsumexp(row: Scores, dims: Dims) -> Tensor:
    """A row that is all -inf, or has +inf, gives that with a derivative of 0."""
    highest = row_max(row.relative, dims)
    is_finite = ~highest.isinf()
    peak, _, log_total = _around_peak(kept(is_finite, row.relative), dims)
    return torch.where(is_finite, row.offset + peak + log_total, highest)


def log_softmax(values: Tensor, dims: Dims) -> Tensor:
    _, gaps, log_total = _around_peak(values, dims)
    return gaps - (log_total + 0 * log_total.detach())  # a row with +inf is NaN throughout


def log_probabilities(scores: Tensor, dims: Dims, keep: Tensor | None) -> Tensor:
    """Where places may be hidden, a row with nothing to sum is -inf, not NaN."""
    if keep is None:
        return log_softmax(scores, dims)
    live = has_weight(scores, dims)
    return kept(keep & live, log_softmax(kept(live, scores), dims), -math.inf)


def with_sink(total: Tensor, sink: Any, dims: Dims) -> tuple[Tensor, Tensor]:
    """From a row's logsumexp: that with the sink, and the log of the share that is left to the row's places."""
    sink = (per_row(sink, dims) + torch.zeros_like(total)).to(total.dtype)
    is_higher = total < sink
    high, low = torch.where(is_higher, sink, total), torch.where(is_higher, total, sink)
    gap = kept(~high.isinf(), low - high, -math.inf)
    rise = gap.exp().log1p()
    return high + rise, kept(is_higher, gap) - rise


def times_log(weights: Tensor, logs: Tensor) -> Tensor:
    """The product, but 0 where a weight of 0 meets an infinity. There the weight has no derivative, finite or not."""
    is_infinite = ~logs.isfinite()
    return torch.where(is_infinite, weights.detach(), weights) * logs.masked_fill((weights == 0) & is_infinite, 0)
