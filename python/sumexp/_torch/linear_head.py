"""The linear forms of cross-entropy and token log-probabilities."""

from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from sumexp import _core
from sumexp import _torch_private as private
from sumexp._call import call
from sumexp._torch import losses
from sumexp._torch.autograd import composed_gradients, is_plain
from sumexp._torch.early_gradient import capture_of, runs_once
from sumexp._torch.operation import Arguments, Operation, Role, as_tuple

OPERANDS = ("hidden", "weight", "bias")
_HEAD = dict.fromkeys(OPERANDS, Role.ARRAY) | {"dtype": Role.DTYPE, "workspace_bytes": Role.INT, "target": Role.ARRAY}
_WANTED = {f"wants_{name}": Role.BOOL for name in OPERANDS}
_TARGET = list(_HEAD).index("target")


def autocast_dtype(hidden: Tensor) -> torch.dtype | None:
    kind = hidden.device.type
    applies = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if applies else None


def _product_dtype(a: Arguments) -> torch.dtype:
    if a.dtype is None and a.bias is not None and a.bias.dtype == torch.float64:
        return torch.float64
    return a.dtype or torch.promote_types(a.hidden.dtype, a.weight.dtype)


def _accumulator(a: Arguments) -> torch.dtype:
    return torch.promote_types(_product_dtype(a), torch.float32)


def _wanted(needed: Collection[str]) -> list[bool]:
    return [name in needed for name in OPERANDS]


def _wanted_names(a: Arguments) -> list[str]:
    return list(compress(OPERANDS, a[-len(OPERANDS) :]))


class LinearLoss(Operation):
    def __init__(self, loss: Operation) -> None:
        super().__init__(f"linear_{loss.name}", **_HEAD, **dict(list(loss.parameters.items())[2:]))
        self.loss, self.has_several_results = loss, loss.has_several_results

    def empty(self, a: Arguments) -> Any:
        if self.has_several_results:
            return tuple(a.hidden.new_empty(a.target.shape, dtype=_accumulator(a)) for _ in range(1 + a.return_entropy))
        return a.hidden.new_empty(a.target.shape if a.reduction == "none" else (), dtype=_accumulator(a))

    def composed(self, a: Arguments) -> Any:
        dtype = _product_dtype(a)
        with torch.autocast(a.hidden.device.type, enabled=False):
            logits = a.hidden.to(dtype) @ a.weight.to(dtype).T
        if a.bias is not None:
            logits = logits + a.bias.to(a.dtype or a.bias.dtype)
        return self.loss.composed(self.loss.arguments((logits, *a[_TARGET:])))

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        if not any(wanted := _wanted(needed)):
            return {}
        found = call(f"{self.name}_backward", *losses.upstream_arguments(self, grads), *a, *wanted)
        return dict(zip(compress(OPERANDS, wanted), as_tuple(found), strict=True))

    def forward(self, ctx: Any, a: Arguments, needed: Collection[str], vocabulary: object = None) -> Any:
        # Checkpointing runs this twice, and is there to keep less than whole gradients.
        wanted = _wanted(() if private.has_saved_tensor_hooks() else needed)
        result, ctx.early = _core.run_kernel(self.name, (*a, *wanted, vocabulary))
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
        early, ctx.early = ctx.early, ()  # handed over once, since its gradients are scaled in place
        if not runs_once(ctx, a.hidden):
            early = (*early[:1], None, None, None) if early else ()
        if not any(wanted := _wanted(needed)):
            return {}
        arguments = *losses.upstream_arguments(self, grads), *a, *wanted, vocabulary, *early
        return dict(zip(compress(OPERANDS, wanted), _core.run_kernel(f"{self.name}_backward", arguments), strict=True))


class LinearLossBackward(Operation):
    has_several_results = True

    def __init__(self, forward: LinearLoss) -> None:
        self.of, self.grad_count = forward, 1 + forward.has_several_results
        grads = dict.fromkeys(("grad", "entropy_grad")[: self.grad_count], Role.ARRAY)
        super().__init__(f"{forward.name}_backward", **grads, **forward.parameters, **_WANTED)

    def empty(self, a: Arguments) -> Any:
        return tuple(getattr(a, name).new_empty(getattr(a, name).shape) for name in _wanted_names(a))

    def composed(self, a: Arguments) -> Any:
        forward = self.of.arguments(a[self.grad_count : -len(OPERANDS)])
        return tuple(composed_gradients(self.of, forward, a[: self.grad_count], _wanted_names(a)).values())


class LinearLossWithGradients(Operation):
    """The loss, and then its gradients for an upstream of 1. A compiled graph takes this, and saves a matmul."""

    has_several_results, kept_results = True, slice(1, None)

    def __init__(self, forward: LinearLoss) -> None:
        super().__init__(f"{forward.name}_with_gradients", **forward.parameters, **_WANTED)
        self.of = forward

    def empty(self, a: Arguments) -> Any:
        def gradient(name: str, operand: Tensor) -> Tensor:
            is_kept = name != "bias" and operand.dtype == _product_dtype(a)
            return operand.new_empty(operand.shape, dtype=operand.dtype if is_kept else _accumulator(a))

        return self.of.empty(a), *(gradient(name, getattr(a, name)) for name in _wanted_names(a))

    def composed(self, a: Arguments) -> Any:
        """Only `backward` reads the gradients, and it never follows this."""
        return self.of.composed(self._forward_arguments(a)), *(unit.fill_(torch.nan) for unit in self.empty(a)[1:])

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        return self.of.gradients(self._forward_arguments(a), (), grads[:1], needed)

    def backward(
        self, ctx: Any, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        units = dict(zip(_wanted_names(a), results, strict=True))
        # As constants, the units would give second derivatives of zero.
        if torch.is_grad_enabled() or any(name in needed and name not in units for name in OPERANDS):
            return self.gradients(a, results, grads, needed)
        scaled = {
            name: torch.where(grads[0] == 0, 0, unit.to(grads[0].dtype) * grads[0]) for name, unit in units.items()
        }
        return {name: scaled[name].to(getattr(a, name).dtype) for name in needed if name in scaled}

    def _forward_arguments(self, a: Arguments) -> Arguments:
        return self.of.arguments(a[: -len(OPERANDS)])


def trace_cross_entropy(arguments: tuple[Any, ...]) -> Any:
    hidden, weight, _, dtype = arguments[:4]
    learned = [isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled() for x in arguments]
    wanted = learned[: len(OPERANDS)]
    is_float16 = (dtype or torch.promote_types(hidden.dtype, weight.dtype)) == torch.float16
    if not any(wanted) or any(learned[len(OPERANDS) :]) or is_float16 or arguments[_REDUCTION] == "none":
        return call("linear_cross_entropy", *arguments)
    return call("linear_cross_entropy_with_gradients", *arguments, *wanted)[0]


_CROSS_ENTROPY, _LOGPROBS = LinearLoss(losses.CROSS_ENTROPY), LinearLoss(losses.LOGPROBS)
_REDUCTION = list(_CROSS_ENTROPY.parameters).index("reduction")

OPERATIONS = [
    _CROSS_ENTROPY,
    LinearLossBackward(_CROSS_ENTROPY),
    LinearLossWithGradients(_CROSS_ENTROPY),
    _LOGPROBS,
    LinearLossBackward(_LOGPROBS),
]
