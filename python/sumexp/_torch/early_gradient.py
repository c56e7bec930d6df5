"""A reduced cross-entropy in eager mode writes its gradient in the forward pass, while the logits are on chip.

The pending loss then holds that gradient in place of the logits, and its backward pass only scales it. Where the
gradient cannot stand in for the logits, it is written early only if the caller names the upstream gradient; then both
are held, and a backward pass with another upstream gradient starts again from the logits.
"""

from typing import Any

import torch
from torch import Tensor

from sumexp import _torch_private as private
from sumexp._core import capture_id, execute, run
from sumexp._torch import autograd, formulas, losses
from sumexp._torch.arrays import multiply_or_zero
from sumexp._torch.formulas import accumulator, reduced_dims
from sumexp._torch.losses import CROSS_ENTROPY, WITH_GRADIENT
from sumexp._torch.operation import PLAIN_TYPES, Arguments, tensor_places

# Beyond this either way, a gradient written for the named scale might leave the range of float32 and bfloat16.
_WIDEST_SCALE = 2.0**32
_with_upstream = WITH_GRADIENT.packer("grad", *CROSS_ENTROPY.parameters)


def capture_of(tensor: Tensor) -> int:
    """Identifies the CUDA graph that work on this tensor is being captured into; 0 for none."""
    return capture_id(tensor.get_device()) if tensor.is_cuda else 0


def runs_once(ctx: Any, tensor: Tensor) -> bool:
    """False if a CUDA graph has only one of the two passes, and so may replay it on memory that the other has used."""
    return bool(capture_of(tensor) == ctx.capture)


def is_worth_writing(a: Arguments) -> bool:
    """Checkpointing and offloading, which set hooks, are there to keep less."""
    is_learned = isinstance(a.logits, Tensor) and a.logits.requires_grad
    return is_learned and a.reduction != "none" and not private.has_saved_tensor_hooks()


def replaces_logits(a: Arguments) -> bool:
    """Whether every derivative that may be asked for follows from the gradient.

    A float16 gradient underflows before it is scaled. A cap and a z-loss hide the probabilities in it.
    """
    return (
        is_worth_writing(a)
        and a.logits.dtype != torch.float16
        and a.softcap is None
        and a.z_loss == 0
        and not any(getattr(x, "requires_grad", False) for x in a[1:])
    )


def record(a: Arguments, grad_scale: Any) -> Tensor | None:
    """The loss, or None if its gradient is better left to the backward pass."""
    loss: Tensor | None = None
    if replaces_logits(a):
        loss = _hold_gradient(a.logits, a, _harmless(grad_scale, a.logits))[0]
    elif grad_scale is not None and is_worth_writing(a):
        loss = _hold_both(*a, _on_device(grad_scale, a.logits))
    return loss


def trace(a: Arguments) -> Any:
    """The same loss in a compiled graph, where the gradient replaces the logits."""
    return _hold_gradient(a.logits, a, None)[0]


def _on_device(scale: Any, logits: Tensor) -> Tensor:
    """A copy, since a loss scaler changes its own in place."""
    if isinstance(scale, Tensor) and not scale.is_cpu:
        return scale.detach().reshape(()).to(logits.device, accumulator(logits), copy=True)
    return logits.new_ones((), dtype=accumulator(logits)) * _as_float(scale)


def _as_float(scale: Any) -> float:
    return float(scale.item() if hasattr(scale, "item") else scale)


def _harmless(scale: Any, logits: Tensor) -> Tensor | None:
    """The scale to write the gradient for, so that it can be rescaled to any other. None means 1."""
    if isinstance(scale, Tensor) and not scale.is_cpu:
        scale = _on_device(scale, logits)
        return torch.where(scale.abs().clamp(1 / _WIDEST_SCALE, _WIDEST_SCALE) == scale.abs(), scale, 1)
    number = 1 if scale is None else _as_float(scale)
    if number == 1 or not 1 / _WIDEST_SCALE <= abs(number) <= _WIDEST_SCALE:
        return None
    return logits.new_full((), number, dtype=accumulator(logits))


def _forward_to_gradient(ctx: Any, _logits: Tensor, a: Arguments, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gradient is a result too, which ties it to the logits for higher derivatives."""
    is_traced = type(a.logits) not in PLAIN_TYPES
    loss, gradient, row_losses = (run if is_traced else execute)(WITH_GRADIENT.name, _with_upstream((scale, *a)))
    options = {i: a[i] for i in tensor_places(*map(type, a))[1:]}
    ctx.save_for_backward(gradient, row_losses, scale, *options.values())
    ctx.kept = [None if i == 0 or i in options else value for i, value in enumerate(a)], list(options)
    ctx.capture, ctx.is_shared = 0 if is_traced else capture_of(gradient), False
    ctx.set_materialize_grads(False)
    return loss, gradient


def _backward_from_gradient(ctx: Any, grad: Tensor | None, direction: Tensor | None) -> tuple[Any, None, None]:
    gradient, row_losses, scale, *options = ctx.saved_tensors
    result = None
    if direction is not None:
        values, places = ctx.kept
        saved = dict(zip(places, options, strict=True))
        a = CROSS_ENTROPY.arguments(saved.get(i, value) for i, value in enumerate(values))
        result = _hessian_times(direction, gradient, row_losses, scale, a)
    if grad is not None:
        scaled = _scaled(ctx, gradient, grad if scale is None else grad / scale)
        result = scaled if result is None else result + scaled
    if torch.is_grad_enabled():
        ctx.is_shared = True  # with the graph that is being recorded
    return result, None, None


def _scaled(ctx: Any, gradient: Tensor, factor: Tensor) -> Any:
    if torch.compiler.is_compiling():  # in operations that the compiler can fuse with the next ones
        return torch.where((gradient == 0) | (factor == 0), 0, gradient.to(factor.dtype) * factor).to(gradient.dtype)
    if not autograd.is_plain(factor):
        return multiply_or_zero(gradient, factor).to(gradient.dtype)
    is_last_use = not ctx.is_shared and not private.is_graph_retained() and runs_once(ctx, gradient)
    gradient = gradient.detach()
    return execute("scale_gradient", (gradient, factor), gradient if is_last_use else None)


def _hessian_times(direction: Tensor, gradient: Tensor, row_losses: Tensor, scale: Any, a: Arguments) -> Tensor:
    """A row's gradient is `mass * probabilities - targets`, from which this recovers the probabilities."""
    dims, wide = reduced_dims(a.axis, gradient.dim()), gradient.to(row_losses.dtype)
    inverse = formulas.inverse_temperature(a.temperature, dims, wide.dtype)
    targets = losses.targets_of(a, wide, dims[0])
    weights = losses.smoothed(a, targets, dims[0])
    pulls = losses.reduced(a, weights, targets, dims[0]) * inverse * (1 if scale is None else scale)
    pulls = formulas.kept(targets.counted, pulls)
    mass = formulas.row_sum(pulls, dims)
    pulls = formulas.kept(formulas.visible(wide, a, dims), pulls)  # a hidden target has mass, but no place
    spread = wide + pulls

    # At the main target that sum cancels, so the value there is found another way.
    is_main = formulas.alone((pulls == formulas.row_max(pulls, dims)) & (pulls != 0), dims)
    if targets.counted is not None and a.label_smoothing == 0:
        at_main = mass * (-row_losses.unsqueeze(dims[0]) / formulas.row_sum(weights, dims)).exp()
    else:
        at_main = mass - formulas.row_sum(formulas.kept(~is_main, spread), dims)
    spread = torch.where(is_main, at_main.detach() + (wide - wide.detach()), spread)

    # The Hessian ignores a constant in a row. Taking out the likeliest place's value spares it a cancellation too.
    direction = direction.to(wide.dtype)
    is_likeliest = formulas.alone(spread == formulas.row_max(spread, dims), dims)
    spread = formulas.kept(spread.isfinite() | (formulas.row_sum(direction != 0, dims) != 0), spread)
    centred = direction - formulas.row_sum(formulas.kept(is_likeliest, direction), dims)
    mean = formulas.row_sum(spread * centred, dims) / mass.masked_fill(mass == 0, 1)
    product: Tensor = formulas.kept(targets.counted, spread * (centred - mean) * inverse)
    return product.to(gradient.dtype)


def _forward_to_both(ctx: Any, *values: Any) -> Any:
    a, scale = CROSS_ENTROPY.arguments(values[:-1]), values[-1]
    (loss, gradient, _), saved = execute(WITH_GRADIENT.name, _with_upstream((scale, *a)), None, {})
    ctx.early, ctx.capture = (gradient, scale, saved["divisor"]), capture_of(gradient)
    autograd.save(ctx, CROSS_ENTROPY, a, loss, autograd.needed_by(ctx, CROSS_ENTROPY))
    return loss


def _backward_from_both(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    early, ctx.early = ctx.early, None  # handed over once, since its next owner may change it
    if early is None or not autograd.is_plain(grad) or not runs_once(ctx, grad):
        return *autograd.backward(ctx, CROSS_ENTROPY, [grad]), None
    (a, _, needed), (gradient, scale, divisor) = autograd.restore(ctx, CROSS_ENTROPY), early
    # The divisor saves counting the targets again. As a 0-d tensor on the CPU it would be checked as a user's number,
    # but class weights may sum to anything.
    counted = a if divisor is None else a._replace(normalizer=divisor if divisor.is_cuda else divisor[None])
    arguments = CROSS_ENTROPY.backward_arguments(counted, [grad])
    found = {"logits": execute("cross_entropy_backward", arguments, gradient, {"unit": scale})[0]}
    return *autograd.completed(CROSS_ENTROPY, a, [grad], needed, found), None


_hold_gradient = autograd.eager_function(CROSS_ENTROPY, _forward_to_gradient, _backward_from_gradient)
_hold_both = autograd.eager_function(CROSS_ENTROPY, _forward_to_both, _backward_from_both)
