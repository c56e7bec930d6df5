"""Cross-entropy, token log-probabilities and KL divergence."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sumexp._torch import formulas
from sumexp._torch.formulas import accumulator, reduced_dims
from sumexp._torch.operation import Arguments, Operation


class Targets(NamedTuple):
    shares: Tensor  # of each class; NaN throughout a row whose index is out of range
    counted: Tensor | None  # the rows that are not ignored


def targets_of(a: Arguments, like: Tensor, dim: int) -> Targets:
    """As probabilities in the dtype of `like`, which has the logits' shape."""
    if a.target.is_floating_point():
        return Targets(formulas.kept(formulas.visible(like, a, [dim]), a.target.to(like.dtype)), None)
    indices = a.target.long().unsqueeze(dim)
    counted = indices != a.ignore_index
    shares = ((formulas.positions(like, dim) == indices) & counted).to(like.dtype)
    return Targets(shares.masked_fill(counted & ((indices < 0) | (indices >= like.shape[dim])), math.nan), counted)


def class_weights(a: Arguments, like: Tensor, dim: int) -> Any:
    return 1.0 if a.class_weight is None else a.class_weight.to(like.dtype)[formulas.positions(like, dim)]


def smoothed(a: Arguments, targets: Targets, dim: int) -> Tensor:
    """What multiplies each class's negative log-probability in a row's cross-entropy."""
    even: Any = 1 / max(targets.shares.shape[dim], 1)
    if a.mask is not None:
        keep = (a.mask != 0) + torch.zeros_like(targets.shares)
        even = keep / formulas.row_sum(keep, [dim]).clamp(min=1)
    shares = targets.shares * (1 - a.label_smoothing) + a.label_smoothing * even
    return formulas.kept(targets.counted, shares * class_weights(a, shares, dim))


def divided_by_normalizer(values: Tensor, normalizer: Any) -> Tensor:
    divisor = (normalizer + values.new_zeros(())).to(values.dtype).reshape(())
    return torch.div(values, divisor.masked_fill((divisor == 0) & (values == 0), 1))


def reduced(a: Arguments, values: Tensor, targets: Targets, dim: int) -> Tensor:
    """Divided as a sum over rows is for the loss."""
    if a.reduction == "sum":
        return values
    if a.normalizer is not None:
        return divided_by_normalizer(values, a.normalizer)
    if targets.counted is None:
        divisor = values.new_full((), math.prod(size for d, size in enumerate(targets.shares.shape) if d != dim))
    else:
        divisor = (targets.shares.nan_to_num() * class_weights(a, targets.shares, dim)).sum()
    return values / divisor


def _scores(a: Arguments, logits: Tensor, dims: list[int], *more: Any) -> tuple[formulas.Scores, Tensor]:
    """The scores and their log-probabilities. The dtypes of `more` have a say in the accumulator's."""
    keep, wide = formulas.visible(logits, a, dims), logits.to(accumulator(logits, a.temperature, *more))
    scores = formulas.scores(wide, dims, keep, a.temperature, a.softcap)
    logs = formulas.log_probabilities(scores.relative, dims, keep)
    if keep is None:
        return scores, logs
    # As in the kernels, the gradient of a hidden target still reaches the visible classes.
    total = formulas.kept(formulas.has_weight(logs, dims), formulas.logsumexp(scores, dims))
    return scores, torch.where(keep, logs, -math.inf - total)


class CrossEntropy(Operation):
    def composed(self, a: Arguments) -> Tensor:
        dims, probabilities = reduced_dims(a.axis, a.logits.dim()), a.target if a.target.is_floating_point() else None
        logits = a.logits.to(accumulator(a.logits, a.temperature, a.class_weight, probabilities))
        targets = targets_of(a, logits, dims[0])
        scores, logs = _scores(a, formulas.kept(targets.counted, logits), dims)
        losses = -formulas.row_sum(formulas.times_log(smoothed(a, targets, dims[0]), logs), dims)
        if isinstance(a.z_loss, Tensor) or a.z_loss != 0:
            losses = losses + a.z_loss * formulas.logsumexp(scores, dims) ** 2
        losses = formulas.kept(targets.counted, losses).squeeze(dims)
        return (losses if a.reduction == "none" else reduced(a, losses.sum(), targets, dims[0])).to(
            accumulator(a.logits)
        )

    def batches_as_rows(self, a: Arguments) -> bool:
        return bool(a.reduction == "none")


class TokenLogprobs(Operation):
    def composed(self, a: Arguments) -> Any:
        dims, dtype = reduced_dims(a.axis, a.logits.dim()), accumulator(a.logits)
        has_several, width = a.target.dim() == a.logits.dim(), a.logits.shape[dims[0]]
        indices = a.target.long() if has_several else a.target.long().unsqueeze(dims[0])
        counted = indices != a.ignore_index
        is_valid = (indices >= 0) & (indices < width)
        row_counted = (formulas.row_sum(counted, dims) != 0) | (indices.shape[dims[0]] == 0)
        poison = torch.where(formulas.row_sum(counted & ~is_valid, dims) != 0, math.nan, 1).to(dtype)
        _, logs = _scores(a, formulas.kept(row_counted, a.logits), dims)
        picked = (logs if width else formulas.row_sum(logs, dims)).gather(dims[0], indices * is_valid)
        logp = formulas.kept(counted, picked * poison).to(dtype)
        logp = logp if has_several else logp.squeeze(dims)
        if not a.return_entropy:
            return logp
        entropy = -formulas.row_sum(formulas.times_log(logs.exp(), logs), dims) * poison
        return logp, formulas.kept(row_counted, entropy).squeeze(dims).to(dtype)


def divergence(p: Tensor, q: Tensor, dims: formulas.Dims) -> Tensor:
    """KL(p || q) from log-probabilities, with the axis kept."""
    is_impossible = (q == -math.inf) & (p > -math.inf)  # even where p's probability underflows
    total = formulas.row_sum(formulas.times_log(p.exp(), p - q) + torch.where(is_impossible, math.inf, 0), dims)
    return torch.where(total < 0, total - total.detach(), total)


class Divergence(Operation):
    def composed(self, a: Arguments) -> Tensor:
        dims, dtype = reduced_dims(a.axis, a.p_logits.dim()), accumulator(a.p_logits, a.q_logits)
        p, q = (_scores(a, logits, dims, dtype)[1] for logits in (a.p_logits, a.q_logits))
        return divergence(p, q, dims).squeeze(dims).to(dtype)


CROSS_ENTROPY, LOGPROBS = CrossEntropy("cross_entropy"), TokenLogprobs("token_logprobs")
WITH_GRADIENT = Operation("cross_entropy_with_gradient")  # early_gradient.py differentiates it
Divergence("kl_divergence")
