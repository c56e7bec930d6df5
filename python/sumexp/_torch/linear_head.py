"""The linear forms of cross-entropy and token log-probabilities."""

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
from sumexp._torch.early_gradient import capture_of, runs_once
from sumexp._torch.inference import empty_results
from sumexp._torch.operation import Arguments, Operation, as_tuple

OPERANDS = ("hidden", "weight", "bias")


def _product_dtype(a: Arguments) -> torch.dtype:
    if a.dtype is None and a.bias is not None and a.bias.dtype == torch.float64:
        return torch.float64
    return a.dtype or torch.promote_types(a.hidden.dtype, a.weight.dtype)


def _wanting(needed: Collection[str]) -> dict[str, Any]:
    return {f"wants_{name}": name in needed for name in OPERANDS}


def _wanted(a: Arguments) -> list[str]:
    return [name for name in OPERANDS if getattr(a, f"wants_{name}")]


class LinearLoss(Operation):
    def __init__(self, loss: Operation) -> None:
        super().__init__(f"linear_{loss.name}")
        self.loss = loss
        LinearLossBackward(self)

    def composed(self, a: Arguments) -> Any:
        dtype = _product_dtype(a)
        with torch.autocast(a.hidden.device.type, enabled=False):
            logits = a.hidden.to(dtype) @ a.weight.to(dtype).T
        if a.bias is not None:
            logits = logits + a.bias.to(a.dtype or a.bias.dtype)
        return self.loss.composed(self.loss.taken_from(a, logits=logits))

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        arguments = self.backward_arguments(a, grads, **_wanting(needed))
        names = _wanted(arguments)
        return dict(zip(names, as_tuple(self.backward_operation(*arguments)), strict=True)) if names else {}

    def forward(self, ctx: Any, a: Arguments, needed: Collection[str], vocabulary: object = None) -> Any:
        # Checkpointing runs this twice, and is there to keep less than whole gradients.
        internal = _wanting(() if private.has_saved_tensor_hooks() else needed) | {"vocabulary": vocabulary}
        result, ctx.early = execute(self.name, a, None, internal)
        ctx.capture = capture_of(a.hidden)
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
        early, ctx.early = ctx.early, {}  # handed over once, since its gradients are scaled in place
        internal = early if runs_once(ctx, a.hidden) else {"states": early.get("states")}
        arguments = self.backward_arguments(a, grads, **_wanting(needed))
        if not (names := _wanted(arguments)):
            return {}
        found, _ = execute(self.backward_operation.name, arguments, None, internal | {"vocabulary": vocabulary})
        return dict(zip(names, as_tuple(found), strict=True))


class LinearLossBackward(BackwardOf):
    def differentiated(self, a: Arguments) -> list[str]:
        return _wanted(a)


class LinearLossWithGradients(Operation):
    """The loss, and then its gradients for an upstream of 1. A compiled graph takes this, and saves a matmul."""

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
        if torch.is_grad_enabled() or any(name in needed and name not in units for name in OPERANDS):
            return self.gradients(a, results, grads, needed)
        scaled = {
            name: torch.where(grads[0] == 0, 0, unit.to(grads[0].dtype) * grads[0]) for name, unit in units.items()
        }
        return {name: scaled[name].to(getattr(a, name).dtype) for name in needed if name in scaled}


def trace_cross_entropy(given: dict[str, Any]) -> Any:
    learned = [name for name, x in given.items() if isinstance(x, Tensor) and x.requires_grad]
    is_early = torch.is_grad_enabled() and learned and all(name in OPERANDS for name in learned)
    if is_early and given["reduction"] != "none":
        dtype = given["dtype"] or torch.promote_types(given["hidden"].dtype, given["weight"].dtype)
        if dtype != torch.float16:
            name, named = "linear_cross_entropy_with_gradients", {**given, **_wanting(learned)}
            return call(name, tuple(named[each] for each in NAMES[name]))[0]
    return call("linear_cross_entropy", tuple(given.values()))


LinearLossWithGradients(LinearLoss(losses.CROSS_ENTROPY))
LinearLoss(losses.LOGPROBS)
