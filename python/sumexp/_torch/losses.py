"""Cross-entropy, token log-probabilities and KL divergence."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from sumexp import _core
from sumexp._call import call
from sumexp._torch import formulas, upstream
from sumexp._torch.backward import BackwardOf
from sumexp._torch.layout import accumulator, empty_rows, reduced_dims
from sumexp._torch.operation import Arguments, Operation, Role


def _class_scores(name: str, a: Arguments) -> tuple[Tensor, Tensor, Tensor | None, list[int]]:
    """The scores, the target as probabilities, the rows that are not ignored, and the axis."""
    dims, logits = reduced_dims(name, a.axis, a.logits.dim()), a.logits.to(accumulator(a.logits))
    counted, target = None, a.target
    if not target.is_floating_point():
        indices = target.long().unsqueeze(dims[0])
        counted = indices != a.ignore_index
        target = (formulas.positions(logits, dims[0]) == indices) & counted
    scores = formulas.scaled(formulas.kept(counted, logits), a.temperature, a.softcap, dims)
    return scores, target.to(logits.dtype), counted, dims


def upstream_arguments(operation: Operation, grads: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """What a loss's backward kernel takes first. That of log-probabilities has a place for the entropy's gradient."""
    return (*grads, None)[:2] if operation.has_several_results else grads


class CrossEntropy(Operation):
    lead = "logits"

    def empty(self, a: Arguments) -> Tensor:
        dims = reduced_dims(self.name, a.axis if a.reduction == "none" else None, a.logits.dim())
        return empty_rows(a.logits, dims, accumulator(a.logits))

    def composed(self, a: Arguments) -> Tensor:
        scores, target, counted, dims = _class_scores(self.name, a)
        weight = 1.0 if a.class_weight is None else a.class_weight.to(scores.dtype)[formulas.positions(scores, dims[0])]
        smoothed = target * (1 - a.label_smoothing) + a.label_smoothing / max(scores.shape[dims[0]], 1)
        losses = -formulas.row_sum(formulas.times_log(smoothed * weight, formulas.log_softmax(scores, dims)), dims)
        if a.z_loss != 0:
            losses = losses + a.z_loss * formulas.logsumexp(scores, dims) ** 2
        losses = formulas.kept(counted, losses).squeeze(dims)
        if a.reduction != "mean":
            return losses if a.reduction == "none" else losses.sum()
        if a.normalizer is None:
            return losses.mean() if counted is None else losses.sum() / (target * weight).sum()
        total = losses.sum()
        divisor: Tensor = (a.normalizer + total.new_zeros(())).to(total.dtype).reshape(())
        return total / divisor.masked_fill((divisor == 0) & (total == 0), 1)

    def batches_as_rows(self, a: Arguments) -> bool:
        return bool(a.reduction == "none")

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        return {"logits": call("cross_entropy_backward", grads[0], *a)} if "logits" in needed else {}

    def forward(self, ctx: Any, a: Arguments, needed: Collection[str]) -> Any:
        """Writes the gradient while the logits are on chip, if the upstream gradient can be foreseen."""
        if "logits" not in needed or a.reduction == "none":
            return super().forward(ctx, a, needed)
        ctx.early, unit = (), upstream.foresee(a.logits)
        if unit is None:
            return super().forward(ctx, a, needed)
        grad = None if unit == 1 else a.logits.new_full((), unit, dtype=accumulator(a.logits))
        loss, gradient, ctx.divisor = _core.run_kernel("cross_entropy_with_gradient", (grad, *a))
        ctx.early = gradient, unit
        return loss

    def backward(
        self, ctx: Any, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        if not hasattr(ctx, "early") or not upstream.is_plain(grads[0]):
            return self.gradients(a, results, grads, needed)
        early, ctx.early = ctx.early, ()  # handed over once, since its next owner may change it
        values = [grads[0], *a, *early]
        if early and ctx.divisor is not None:
            # A 0-d tensor on the CPU would be checked as a user's number, but class weights may sum to anything.
            values[1 + _NORMALIZER] = ctx.divisor if ctx.divisor.is_cuda else ctx.divisor[None]
        gradient = _core.run_kernel("cross_entropy_backward", tuple(values))
        upstream.observe(a.logits, grads[0])
        return {"logits": gradient}


class TokenLogprobs(Operation):
    lead, has_several_results = "logits", True

    def empty(self, a: Arguments) -> tuple[Tensor, ...]:
        dims = reduced_dims(self.name, a.axis, a.logits.dim())
        return tuple(empty_rows(a.logits, dims, accumulator(a.logits)) for _ in range(1 + a.return_entropy))

    def composed(self, a: Arguments) -> Any:
        scores, target, counted, dims = _class_scores(self.name, a)
        logs = formulas.log_softmax(scores, dims)

        def expected_log(probabilities: Tensor) -> Tensor:
            return formulas.kept(counted, formulas.row_sum(formulas.times_log(probabilities, logs), dims)).squeeze(dims)

        return (expected_log(target), -expected_log(logs.exp())) if a.return_entropy else expected_log(target)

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
        dims, wide = reduced_dims(self.name, a.axis, a.p_logits.dim()), accumulator(a.p_logits, a.q_logits)
        p, q = (
            formulas.log_softmax(formulas.scaled(logits.to(wide), a.temperature, None, dims), dims)
            for logits in (a.p_logits, a.q_logits)
        )
        return formulas.row_sum(formulas.times_log(p.exp(), p - q), dims).squeeze(dims)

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
_NORMALIZER = list(CROSS_ENTROPY.parameters).index("normalizer")
LOGPROBS = TokenLogprobs("token_logprobs", logits=Role.ARRAY, target=Role.ARRAY, **LOGPROB_OPTIONS)
_DIVERGENCE = Divergence(
    "kl_divergence", p_logits=Role.ARRAY, q_logits=Role.ARRAY, axis=Role.AXIS, temperature=Role.NUMBERS
)

OPERATIONS = [
    CROSS_ENTROPY,
    BackwardOf(CROSS_ENTROPY),
    LOGPROBS,
    BackwardOf(LOGPROBS, grads=("grad", "entropy_grad")),
    _DIVERGENCE,
    BackwardOf(_DIVERGENCE, input_of=lambda a: "q_logits" if a.in_q else "p_logits", in_q=Role.BOOL),
]
