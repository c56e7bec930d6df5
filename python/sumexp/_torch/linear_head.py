"""The linear forms of cross-entropy, token log-probabilities and distillation."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from sumexp import _torch_private as private
from sumexp._call import call
from sumexp._core import execute
from sumexp._table import NAMES
from sumexp._torch import losses
from sumexp._torch.autograd import is_plain
from sumexp._torch.backward import BackwardOf
from sumexp._torch.batches import counted_tokens
from sumexp._torch.distillation import DISTILLATION
from sumexp._torch.early_gradient import capture_of, runs_once
from sumexp._torch.formulas import kept
from sumexp._torch.inference import empty_results
from sumexp._torch.operation import Arguments, Operation, as_tuple

LEARNED = ("hidden", "weight", "bias", "temperature")  # what the kernels have gradients for


def _wanting(needed: Collection[str]) -> dict[str, Any]:
    return {f"wants_{name}": name in needed for name in LEARNED}


def _wanted(a: Arguments) -> list[str]:
    return [name for name in LEARNED if getattr(a, f"wants_{name}", False)]


def _named(a: Arguments, gradients: Sequence[Tensor]) -> dict[str, Tensor]:
    """A temperature's comes in the loss's dtype and on its device."""
    found = dict(zip(_wanted(a), gradients, strict=True))
    if "temperature" in found:
        found["temperature"] = found["temperature"].to(a.temperature)
    return found


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    """As the kernels take them: from operands in the products' dtype, and never rounded to a half."""
    if dtype is None:
        is_wide = bias is not None and bias.dtype == torch.float64
        dtype = torch.float64 if is_wide else torch.promote_types(hidden.dtype, weight.dtype)
    wide = torch.promote_types(dtype, torch.float32)
    with torch.autocast("cuda" if hidden.is_cuda else "cpu", enabled=False):
        logits = hidden.to(dtype).to(wide) @ weight.to(dtype).to(wide).T
    return logits if bias is None else logits + bias.to(wide)


class LinearLoss(Operation):
    def __init__(self, loss: Operation) -> None:
        super().__init__(f"linear_{loss.name}")
        self.loss = loss
        LinearLossBackward(self)

    def composed(self, a: Arguments) -> Any:
        counted = counted_tokens(a).unsqueeze(-1)
        logits = {"logits": _logits(kept(counted, a.hidden), a.weight, a.bias, a.dtype)}
        if self.loss is DISTILLATION:
            of_teacher = _logits(kept(counted, a.teacher_hidden), a.teacher_weight, a.teacher_bias, a.dtype)
            logits["teacher_logits"] = of_teacher.to(logits["logits"].dtype)
        return self.loss.composed(self.loss.taken_from(a, **logits))

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        arguments = self.backward_arguments(a, grads, **_wanting(needed))
        return _named(arguments, as_tuple(self.backward_operation(*arguments))) if _wanted(arguments) else {}

    def forward(self, ctx: Any, a: Arguments, needed: Collection[str], vocabulary: object = None) -> Any:
        # Checkpointing runs this twice, and is there to keep less than whole gradients.
        internal = _wanting(() if private.has_saved_tensor_hooks() else needed) | {"vocabulary": vocabulary}
        result, ctx.early = execute(self.name, a, None, internal)
        ctx.capture = capture_of(a.hidden)
        ctx.set_materialize_grads(False)  # an entropy that is only logged has no gradient, which saves a matmul
        return result

    def backward(
        self, ctx: Any, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        if not hasattr(ctx, "early") or not all(map(is_plain, grads)):
            return self.gradients(a, results, grads, needed)
        return self.finish(ctx, a, grads, needed)

    def finish(
        self, ctx: Any, a: Arguments, grads: Sequence[Tensor], needed: Collection[str], vocabulary: object = None
    ) -> dict[str, Tensor]:
        """The backward pass on real memory, from whatever `forward` left."""
        # The rest is written over, and so handed over once. These stay, also for a graph that replays this pass.
        early, ctx.early = ctx.early, {name: ctx.early[name] for name in ("states", "tokens")}
        internal = early if runs_once(ctx, a.hidden) else ctx.early
        arguments = self.backward_arguments(a, grads, **_wanting(needed))
        if not _wanted(arguments):
            return {}
        found, _ = execute(self.backward_operation.name, arguments, None, internal | {"vocabulary": vocabulary})
        return _named(arguments, as_tuple(found))


class LinearLossBackward(BackwardOf):
    def differentiated(self, a: Arguments) -> list[str]:
        return _wanted(a)


class LinearLossWithGradients(Operation):
    """The one result, and then its gradients for an upstream of 1. A compiled graph takes this, and saves a matmul."""

    def __init__(self, forward: LinearLoss) -> None:
        super().__init__(f"{forward.name}_with_gradients")
        self.of = forward

    def composed(self, a: Arguments) -> Any:
        """Only `backward` reads the gradients, and it never follows this."""
        return self.of.composed(a), *(unit.fill_(torch.nan) for unit in empty_results(self, a)[1:])

    def kept(self, ctx: Any, a: Arguments, results: Sequence[Tensor], needed: Collection[str]) -> Sequence[Tensor]:
        return results[1:]

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        return self.of.gradients(a, (), grads[:1], needed)

    def backward(
        self, ctx: Any, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        units = dict(zip(_wanted(a), results, strict=True))
        # As constants, the units would give second derivatives of zero.
        if torch.is_grad_enabled() or any(name in needed and name not in units for name in LEARNED):
            return self.gradients(a, results, grads, needed)
        grad = grads[0].unsqueeze(-1) if grads[0].dim() > 0 else grads[0]  # a token's own scales its hidden gradient
        return {
            name: torch.where((grad == 0) | (unit == 0), 0, unit.to(grad.dtype) * grad).to(getattr(a, name))
            for name, unit in units.items()
            if name in needed
        }


def trace(name: str, given: dict[str, Any]) -> Any:
    """A call in a compiled graph, which takes its gradients early wherever eager mode would."""
    learned = [each for each, x in given.items() if isinstance(x, Tensor) and x.requires_grad]
    hidden, target = given["hidden"], given.get("target")
    if torch.is_grad_enabled() and learned and isinstance(hidden, Tensor) and not given.get("return_entropy"):
        has_several = target is not None and getattr(target, "ndim", hidden.dim()) == hidden.dim()
        if given.get("reduction", "none") == "none":
            is_early = learned == ["hidden"] and not has_several
        else:
            is_early = all(each in LEARNED for each in learned)
        if is_early and (given["dtype"] or torch.promote_types(hidden.dtype, given["weight"].dtype)) != torch.float16:
            name, named = f"{name}_with_gradients", {**given, **_wanting(learned)}
            return call(name, tuple(named[each] for each in NAMES[name]))[0]
    return call(name, tuple(given.values()))


LinearLossWithGradients(LinearLoss(losses.CROSS_ENTROPY))
LinearLossWithGradients(LinearLoss(losses.LOGPROBS))
LinearLossWithGradients(LinearLoss(DISTILLATION))
