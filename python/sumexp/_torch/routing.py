"""Where the binding hands over a call that PyTorch must see."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from sumexp import _torch_private as private
from sumexp._call import is_distributed
from sumexp._core import TensorWithoutMemory, is_transforming
from sumexp._table import TABLE
from sumexp._torch import arrays, autograd, distillation, early_gradient, library, linear_head, losses, softmax  # noqa: F401
from sumexp._torch.backward import BackwardOf
from sumexp._torch.inference import check, check_out
from sumexp._torch.operation import OPERATIONS, PLAIN_TYPES, Arguments, Operation

# An operation that those modules leave out has what the table gives: an operator, and its first derivatives.
for _name, _definition in TABLE.items():
    _operation = OPERATIONS.get(_name) or Operation(_name)
    if _definition.backward and _definition.backward not in OPERATIONS:
        BackwardOf(_operation)
_RECORDED = {name: autograd.recorded(operation, operation.forward) for name, operation in OPERATIONS.items()}
_OPERATORS = {name: library.Operator(operation) for name, operation in OPERATIONS.items()}
_TRANSFORMED = {name: autograd.transformed(OPERATIONS[name], operator) for name, operator in _OPERATORS.items()}


def is_eager(arguments: Iterable[Any]) -> bool:
    """Whether autograd is on, and nothing else would see a call with these arguments."""
    return (
        not torch.compiler.is_compiling()
        and torch.is_grad_enabled()
        and not is_transforming()
        and all(type(value) in PLAIN_TYPES for value in arguments if isinstance(value, Tensor))
    )


def record(name: str, arguments: tuple[Any, ...], out: Any, grad_scale: Any = None) -> Any:
    """A call on plain tensors, of which one requires a gradient."""
    operation = OPERATIONS[name]
    if out is not None:
        raise _out_is_refused(name)
    if len(arguments) < len(operation.defaults):
        arguments += operation.defaults[len(arguments) :]
    try:
        result = operation.record_quickly(arguments)
        if result is not None:
            return result
        a = operation.prepare(arguments)
        if operation is losses.CROSS_ENTROPY:
            result = early_gradient.record(a, grad_scale)
        return _RECORDED[name](a) if result is None else result
    except TensorWithoutMemory:
        return dispatch(name, arguments, None)


def dispatch(name: str, arguments: tuple[Any, ...], out: Any, run: Callable[..., Any] | None = None) -> Any:
    """A call that is being traced or transformed, or that has a tensor with no plain memory, or a `run` of its own."""
    operation = OPERATIONS[name]
    a = operation.prepare(arguments)
    tensors = [value for value in (*a, out) if isinstance(value, Tensor)]
    if out is not None and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise _out_is_refused(name)
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        raise TypeError(f"{name}: sparse and nested tensors are not supported")
    result = run(operation, a) if run else _run(operation, a, tensors)
    if out is None:
        return result
    check_out(operation, a, out)
    if is_distributed(out) != is_distributed(result):
        raise TypeError(f"{name}: out is a {type(out).__name__}, but the result is a {type(result).__name__}")
    return out.copy_(result)


def _run(operation: Operation, a: Arguments, tensors: list[Tensor]) -> Any:
    if any(map(is_distributed, a)):
        from sumexp._torch import meshes

        return meshes.run(operation, a)
    is_transformed = private.is_differentiating_or_batching()
    if (
        private.is_forward_mode()
        # functionalize takes no autograd.Function, and the vmap behind `is_grads_batched` no list of results.
        or (is_transformed and private.is_functionalizing())
        or (operation.has_several_results and any(map(private.is_legacy_batched, tensors)))
    ):
        check(operation, a)
        return operation.composed(a)
    if is_transformed:
        check(operation, a)
        return _TRANSFORMED[operation.name](*a)
    if private.is_tracing():
        check(operation, a)  # within the operator, PyTorch would log the error as its own
    try:
        return _OPERATORS[operation.name](*a)
    except RuntimeError as error:
        refusal = error  # perhaps the schema's, which names no cause
    check(operation, a)
    raise refusal


def _out_is_refused(name: str) -> RuntimeError:
    return RuntimeError(f"{name}: out= cannot be used where autograd would record the call")
