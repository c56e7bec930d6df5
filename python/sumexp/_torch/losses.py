"""Cross-entropy, token log-probabilities and KL divergence."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sumexp._call import call
from sumexp._torch import formulas
from sumexp._torch.backward import BackwardOf
from sumexp._torch.layout import accumulator, empty_places, empty_rows, reduced_dims
from sumexp._torch.operation import Arguments, Operation, Role


class Targets(NamedTuple):
    shares: Tensor  # of each class; NaN throughout a row whose index is out of range
    counted: Tensor | None  # the rows that are not ignored


def targets_of(a: Arguments, like: Tensor, dim: int) -> Targets:
    """As probabilities in the dtype of `like`, which has the logits' shape."""
    if a.target.is_floating_point():
        return Targets(a.target.to(like.dtype), None)
    indices = a.target.long().unsqueeze(dim)
    counted = indices != a.ignore_index
    shares = ((formulas.positions(like, dim) == indices) & counted).to(like.dtype)
    return Targets(shares.masked_fill(counted & ((indices < 0) | (indices >= like.shape[dim])), math.nan), counted)


def class_weights(a: Arguments, like: Tensor, dim: int) -> Any:
    return 1.0 if a.class_weight is None else a.class_weight.to(like.dtype)[formulas.positions(like, dim)]


def smoothed(a: Arguments, targets: Targets, dim: int) -> Tensor:
    """What multiplies each class's negative log-probability in a row's cross-entropy."""
    shares = targets.shares * (1 - a.label_smoothing) + a.label_smoothing / max(targets.shares.shape[dim], 1)
    return formulas.kept(targets.counted, shares * class_weights(a, shares, dim))


def reduced(a: Arguments, values: Tensor, targets: Targets, dim: int) -> Tensor:
    """Divided as a sum over rows is for the loss."""
    if a.reduction == "sum":
        return values
    divisor: Tensor
    if a.normalizer is not None:
        divisor = (a.normalizer + values.new_zeros(())).to(values.dtype).reshape(())
        return torch.div(values, divisor.masked_fill((divisor == 0) & (values == 0), 1))
    if targets.counted is None:
        divisor = values.new_full((), math.prod(size for d, size in enumerate(targets.shares.shape) if d != dim))
    else:
        divisor = (targets.shares.nan_to_num() * class_weights(a, targets.shares, dim)).sum()
    return values / divisor


def _class_scores(name: str, a: Arguments, *more: Any) -> tuple[formulas.Scores, Targets, list[int]]:
    """The scores, the targets and the axis. The dtypes of `more` have a say in the accumulator's."""
    dims, logits = reduced_dims(name, a.axis, a.logits.dim()), a.logits.to(accumulator(a.logits, a.temperature, *more))
    targets = targets_of(a, logits, dims[0])
    return formulas.scores(formulas.kept(targets.counted, logits), dims, None, a.temperature, a.softcap), targets, dims


def upstream_arguments(operation: Operation, grads: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """What a loss's backward kernel takes first. That of log-probabilities has a place for the entropy's gradient."""
    return (*grads, None)[:2] if operation.has_several_results else grads


class CrossEntropy(Operation):
    lead = "logits"

    def empty(self, a: Arguments) -> Tensor:
        dims = reduced_dims(self.name, a.axis if a.reduction == "none" else None, a.logits.dim())
        return empty_rows(a.logits, dims, accumulator(a.logits))

    def composed(self, a: Arguments) -> Tensor:
        probabilities = a.target if a.target.is_floating_point() else None
        scores, targets, dims = _class_scores(self.name, a, a.class_weight, probabilities)
        logs = formulas.log_softmax(scores.relative, dims)
        losses = -formulas.row_sum(formulas.times_log(smoothed(a, targets, dims[0]), logs), dims)
        if isinstance(a.z_loss, Tensor) or a.z_loss != 0:
            losses = losses + a.z_loss * formulas.logsumexp(scores, dims) ** 2
        losses = formulas.kept(targets.counted, losses).squeeze(dims)
        return (losses if a.reduction == "none" else reduced(a, losses.sum(), targets, dims[0])).to(
            accumulator(a.logits)
        )

    def batches_as_rows(self, a: Arguments) -> bool:
        return bool(a.reduction == "none")

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        return {"logits": call("cross_entropy_backward", grads[0], *a)} if "logits" in needed else {}


class CrossEntropyWithGradient(Operation):
    """The loss, its gradient for the upstream `grad`, and each row's loss. early_gradient.py differentiates it."""

    has_several_results = True

    def empty(self, a: Arguments) -> tuple[Tensor, ...]:
        dims = reduced_dims(self.name, a.axis, a.logits.dim())
        return CROSS_ENTROPY.empty(a), empty_places(a.logits), empty_rows(a.logits, dims, accumulator(a.logits))


class TokenLogprobs(Operation):
    lead, has_several_results = "logits", True

    def empty(self, a: Arguments) -> tuple[Tensor, ...]:
        dims = reduced_dims(self.name, a.axis, a.logits.dim())
        return tuple(empty_rows(a.logits, dims, accumulator(a.logits)) for _ in range(1 + a.return_entropy))

    def composed(self, a: Arguments) -> Any:
        scores, (target, counted), dims = _class_scores(self.name, a)
        logs = formulas.log_softmax(scores.relative, dims)

        def expected_log(probabilities: Tensor) -> Tensor:
            total = formulas.row_sum(formulas.times_log(probabilities, logs), dims)
            return formulas.kept(counted, total).squeeze(dims).to(accumulator(a.logits))

        if not a.return_entropy:
            return expected_log(target)
        return expected_log(target), -expected_log(logs.exp() + 0 * target)  # a bad target makes both NaN

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        if "logits" not in needed:
            return {}
        return {"logits": call("token_logprobs_backward", *upstream_arguments(self, grads), *a)}


class Divergence(Operation):
    lead = "p_logits"

    def empty(self, a: Arguments) -> Tensor:
        dims = reduced_dims(self.name, a.axis, a.p_logits.dim())
        return empty_rows(a.p_logits, dims, accumulator(a.p_logits, a.q_logits))

    def composed(self, a: Arguments) -> Tensor:
        dims, dtype = reduced_dims(self.name, a.axis, a.p_logits.dim()), accumulator(a.p_logits, a.q_logits)
        wide = accumulator(dtype, a.temperature)
        p, q = (
            formulas.log_softmax(formulas.scores(logits.to(wide), dims, None, a.temperature).relative, dims)
            for logits in (a.p_logits, a.q_logits)
        )
        is_impossible = (q == -math.inf) & (p > -math.inf)  # even where p's probability underflows
        total = formulas.row_sum(formulas.times_log(p.exp(), p - q) + torch.where(is_impossible, math.inf, 0), dims)
        return torch.where(total < 0, total - total.detach(), total).squeeze(dims).to(dtype)

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        sides = (name for name in ("p_logits", "q_logits") if name in needed)
        return {name: call("kl_divergence_backward", grads[0], *a, name == "q_logits") for name in sides}


LOSS_OPTIONS = {
    "axis": Role.AXIS,
    "class_weight": Role.ASIDE,
    "ignore_index": Role.INT,
    "reduction": Role.STR,
    "normalizer": Role.NUMBERS,
    "label_smoothing": Role.FLOAT,
    "z_loss": Role.FLOAT,
    "temperature": Role.NUMBERS,
    "softcap": Role.FLOAT,
}
LOGPROB_OPTIONS = {
    "axis": Role.AXIS,
    "temperature": Role.NUMBERS,
    "softcap": Role.FLOAT,
    "ignore_index": Role.INT,
    "return_entropy": Role.BOOL,
}
CROSS_ENTROPY = CrossEntropy("cross_entropy", logits=Role.ARRAY, target=Role.ARRAY, **LOSS_OPTIONS)
WITH_GRADIENT = CrossEntropyWithGradient("cross_entropy_with_gradient", grad=Role.ARRAY, **CROSS_ENTROPY.parameters)
LOGPROBS = TokenLogprobs("token_logprobs", logits=Role.ARRAY, target=Role.ARRAY, **LOGPROB_OPTIONS)
_DIVERGENCE = Divergence(
    "kl_divergence", p_logits=Role.ARRAY, q_logits=Role.ARRAY, axis=Role.AXIS, temperature=Role.NUMBERS
)

OPERATIONS = [
    CROSS_ENTROPY,
    BackwardOf(CROSS_ENTROPY),
    WITH_GRADIENT,
    LOGPROBS,
    BackwardOf(LOGPROBS, grads=("grad", "entropy_grad")),
    _DIVERGENCE,
    BackwardOf(_DIVERGENCE, input_of=lambda a: "q_logits" if a.in_q else "p_logits", in_q=Role.BOOL),
]
