"""Saving for the backward pass, and running it, for any Operation."""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from sumexp import _torch_private as private
from sumexp._core import is_transforming
from sumexp._table import Role
from sumexp._torch import formulas
from sumexp._torch.batching import run_batched
from sumexp._torch.formulas import reduced_dims
from sumexp._torch.operation import Arguments, Dropped, Operation, as_tuple, tensor_places


def needed_by(ctx: Any, operation: Operation) -> list[str]:
    return list(compress(operation.parameters, ctx.needs_input_grad))


def is_plain(grad: Tensor) -> bool:
    """Whether a backward pass runs on real memory: it is not recorded, batched or traced."""
    return (
        type(grad) is Tensor
        and not torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and private.has_storage(grad)
        and not grad.is_meta
        and not is_transforming()
    )


def save(
    ctx: Any, operation: Operation, a: Arguments, result: Any, needed: Collection[str], places: Sequence[int] = ()
) -> None:
    """Tensors go through save_for_backward, so that version checks and checkpointing see them."""
    values, unused, kept, tensors = list(a), operation.unused_by_gradients(a, needed), [], []
    for i in places or tensor_places(*map(type, a)):
        if a._fields[i] in unused:
            values[i] = Dropped(a[i].dtype, a[i].shape)
        else:
            kept.append(i)
            tensors.append(a[i])
            values[i] = None
    ctx.save_for_backward(*tensors, *operation.kept(ctx, a, as_tuple(result), needed))
    ctx.kept = values, kept, needed


def restore(ctx: Any, operation: Operation) -> tuple[Arguments, Sequence[Tensor], Collection[str]]:
    """The arguments, results and needed names that `save` was given."""
    values, places, needed = ctx.kept
    values, tensors = values.copy(), ctx.saved_tensors
    for n, i in enumerate(places):
        values[i] = tensors[n]
    return operation.arguments(values), tensors[len(places) :], needed


def given_grads(grads: Sequence[Tensor | None]) -> list[Tensor]:
    """Dense, and up to the last that is not None. Earlier ones become 0-d zeros."""
    if not grads or (last := grads[-1]) is None:
        return given_grads(grads[:-1]) if grads else []
    return [last.new_zeros(()) if grad is None else grad.to_dense() if grad.is_sparse else grad for grad in grads]


def backward(ctx: Any, operation: Operation, upstream: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    a, results, needed = restore(ctx, operation)
    if not (grads := given_grads(upstream)):
        return (None,) * len(a)
    return completed(operation, a, grads, needed, operation.backward(ctx, a, results, grads, needed))


def completed(
    operation: Operation, a: Arguments, grads: Sequence[Tensor], needed: Collection[str], found: dict[str, Tensor]
) -> tuple[Tensor | None, ...]:
    """A gradient or None for each parameter. Those that no kernel has `found` come from the composed form."""
    if len(found) < len(needed):
        others = [name for name in needed if name not in found]
        found |= composed_gradients(operation, _without_unused_nan(operation, a, grads), grads, others)
    return tuple(map(found.get, operation.parameters))


def _without_unused_nan(operation: Operation, a: Arguments, grads: Sequence[Tensor]) -> Arguments:
    """Makes rows finite where their result would be NaN and their upstream gradient is zero, so that theirs is too."""
    if operation.lead is None or any(map(private.is_legacy_batched, grads)):
        return a
    lead = getattr(a, operation.lead)
    dims = reduced_dims(a.axis, lead.dim())
    is_used = sum(
        formulas.row_sum(grad != 0, dims) if grad.dim() == lead.dim() else formulas.per_row(grad != 0, dims)
        for grad in grads
    )

    def mended(x: Any, role: Role) -> Any:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return x
        if role is Role.BROADCAST:
            return formulas.kept((is_used != 0) | (x < math.inf), x)
        if role is Role.ARRAY and x.dim() == lead.dim():
            return formulas.kept((is_used != 0) | ((x < math.inf) & formulas.has_weight(x, dims)), x)
        return x

    return operation.arguments([*map(mended, a, operation.parameters.values())])


def composed_gradients(
    operation: Operation, a: Arguments, grads: Sequence[Tensor], names: Sequence[str]
) -> dict[str, Tensor]:
    if torch.compiler.is_dynamo_compiling():  # compiled autograd would trace the inner backward pass as zeros
        untraced: dict[str, Tensor] = torch.compiler.disable(composed_gradients)(operation, a, grads, names)
        return untraced

    def floating_results(inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return tuple(r for r in as_tuple(operation.composed(a._replace(**inputs))) if r.is_floating_point())

    def matching(results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(grad.expand_as(result) for grad, result in zip(grads, results, strict=False))

    inputs = {name: getattr(a, name) for name in names}
    if private.is_functorch_active():
        results, pull_back, *_ = torch.func.vjp(floating_results, inputs)
        return dict(pull_back(matching(results))[0])
    # torch.func refuses to run under saved-tensor hooks.
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = {name: tensor.view_as(tensor).requires_grad_() for name, tensor in inputs.items()}
        results = floating_results(inputs)
        if not results[0].requires_grad:  # as for a bias that only hides places
            return {name: torch.zeros_like(tensor) for name, tensor in inputs.items()}
        found = torch.autograd.grad(
            results, list(inputs.values()), matching(results), create_graph=is_recorded, materialize_grads=True
        )
    return dict(zip(names, found, strict=True))


def _function(operation: Operation, **members: Callable[..., Any]) -> Any:
    methods = {name: staticmethod(member) for name, member in members.items()}
    return type("Sumexp" + operation.name.title().replace("_", ""), (torch.autograd.Function,), methods)


def eager_function(
    operation: Operation, forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Any]:
    return private.base_apply(_function(operation, forward=forward, backward=backward))


def recorded(operation: Operation, run: Callable[[Any, Arguments, Collection[str]], Any]) -> Callable[[Arguments], Any]:
    """`run` has the signature of Operation.forward. Autograd sees only the tensors, since each input costs it time."""

    def forward(ctx: Any, a: Arguments, places: list[int], *_tensors: Tensor) -> Any:
        ctx.places, needed = places, [a._fields[i] for i in compress(places, ctx.needs_input_grad[2:])]
        result = run(ctx, a, needed)
        save(ctx, operation, a, result, needed, places)
        return result

    def backward_to_tensors(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *map(backward(ctx, operation, grads).__getitem__, ctx.places)

    apply = eager_function(operation, forward, backward_to_tensors)
    return lambda a: apply(a, places := tensor_places(*map(type, a)), *map(a.__getitem__, places))


def transformed(operation: Operation, operator: Callable[..., Any]) -> Callable[..., Any]:
    """The form that torch.func can differentiate, which an operator's own autograd formula is not."""

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        a = operation.arguments(inputs)
        save(ctx, operation, a, output, needed_by(ctx, operation))

    def vmap(info: Any, in_dims: Sequence[Any], *values: Any) -> tuple[Any, int]:
        return run_batched(operation, operation, operation.arguments(values), in_dims, info.batch_size), 0

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        a, results, needed = restore(ctx, operation)
        a = operation.arguments(private.unwrap_if_dead(x) if isinstance(x, Tensor) else x for x in a)  # as after vjp
        return completed(operation, a, grads, needed, operation.gradients(a, results, grads, needed))

    function = _function(
        operation,
        forward=lambda *values: operator(*values),
        setup_context=setup_context,
        backward=backward,
        vmap=vmap,
    )
    apply: Callable[..., Any] = function.apply
    return apply
