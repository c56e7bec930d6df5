"""The distillation loss on logits."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from sumexp._core import execute
from sumexp._torch import autograd, early_gradient, formulas
from sumexp._torch.formulas import Dims, accumulator, kept, reduced_dims
from sumexp._torch.losses import divergence, divided_by_normalizer
from sumexp._torch.operation import Arguments, Operation


def _jensen_shannon(p: Tensor, q: Tensor, beta: Any, dims: Dims) -> Tensor:
    """From log-probabilities. One that is -inf becomes so low that it adds nothing, and no NaN to a derivative."""
    p, q = (logs.clamp(min=-1e4) for logs in (p, q))
    level = torch.maximum(p, q).detach()
    mixture = level + (beta * (p - level).exp() + (1 - beta) * (q - level).exp()).log()
    losses: Tensor = beta * divergence(p, mixture, dims) + (1 - beta) * divergence(q, mixture, dims)
    return losses


def _losses(p: Tensor, q: Tensor, beta: Any, dims: Dims) -> Tensor:
    if not isinstance(beta, Tensor):
        if beta in (0, 1):
            return divergence(p, q, dims) if beta == 0 else divergence(q, p, dims)
        return _jensen_shannon(p, q, beta, dims)
    # A compiled call's beta is known only when it runs.
    is_end = (beta == 0) | (beta == 1)
    first, second = torch.where(beta == 1, q, p), torch.where(beta == 0, q, p)
    return torch.where(is_end, divergence(first, second, dims), _jensen_shannon(p, q, kept(~is_end, beta, 0.5), dims))


class Distillation(Operation):
    def composed(self, a: Arguments) -> Tensor:
        """In float64, which stands in for the kernels' care with nearly equal distributions."""
        dims = reduced_dims(a.axis, a.logits.dim())
        keep = None if a.keep is None else (a.keep != 0).unsqueeze(dims[0])

        def logs(logits: Tensor, softcap: Any) -> Tensor:
            scores = formulas.scores(kept(keep, logits.double()), dims, None, a.temperature, softcap)
            return formulas.log_softmax(scores.relative, dims)

        p, q = logs(a.teacher_logits.detach(), a.teacher_softcap), logs(a.logits, a.softcap)
        losses = kept(keep, _losses(p, q, a.beta, dims)).squeeze(dims)
        loss = losses if a.reduction == "none" else losses.sum()
        if a.normalizer is not None:
            loss = divided_by_normalizer(loss, a.normalizer)
        elif a.reduction == "mean":
            loss = loss / (math.prod(losses.shape) if keep is None else keep.sum())
        return loss.to(accumulator(a.logits, a.teacher_logits))

    def batches_as_rows(self, a: Arguments) -> bool:
        return bool(a.reduction == "none")

    def forward(self, ctx: Any, a: Arguments, needed: Collection[str]) -> Any:
        """A reduced loss writes its gradient while the logits are on chip. In float16 that could underflow unscaled."""
        ctx.early = None
        if not early_gradient.is_worth_writing(a) or a.logits.dtype == torch.float16:
            return execute(self.name, a)
        loss, ctx.early = execute("distillation_loss_with_gradient", a)
        ctx.capture = early_gradient.capture_of(loss)
        return loss

    def backward(
        self, ctx: Any, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        early, ctx.early = getattr(ctx, "early", None), None  # handed over once, since its next owner may change it
        if early is None or not autograd.is_plain(grads[0]) or not early_gradient.runs_once(ctx, early):
            return self.gradients(a, results, grads, needed)
        return {"logits": execute("scale_gradient", (early, grads[0]), early)}


DISTILLATION = Distillation("distillation_loss")
