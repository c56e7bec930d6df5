"""Where the binding hands over a call that PyTorch must see. Each kernel has an Operation in a module here."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sumexp import _torch_private as private
from sumexp._call import is_distributed
from sumexp._core import TensorWithoutMemory
from sumexp._torch import arrays, autograd, early_gradient, library, linear_head, losses, softmax
from sumexp._torch.checks import check
from sumexp._torch.operation import PLAIN_TYPES, Arguments, Operation

OPERATIONS: dict[str, Operation] = {
    operation.name: operation for module in (softmax, losses, arrays, linear_head) for operation in module.OPERATIONS
}
_RECORDED = {name: autograd.recorded(operation, operation.forward) for name, operation in OPERATIONS.items()}
_OPERATORS = {name: library.Operator(operation) for name, operation in OPERATIONS.items()}
_TRANSFORMED = {name: autograd.transformed(OPERATIONS[name], operator) for name, operator in _OPERATORS.items()}


def is_eager(arguments: Iterable[Any]) -> bool:
    """Whether autograd is on, and nothing else would see a call with these arguments."""
    return (
        not torch.compiler.is_compiling()
        and torch.is_grad_enabled()
        and not private.is_transforming()
        and all(type(value) in PLAIN_TYPES for value in arguments if isinstance(value, Tensor))
    )


def record(name: str, arguments: tuple[Any, ...], grad_scale: Any = None) -> Any:
    """A call on plain tensors, of which one requires a gradient."""
    operation = OPERATIONS[name]
    try:
        result = operation.record_quickly(arguments)
        if result is not None:
            return result
        values, out = operation.prepare(arguments)
        if out is not None:
            raise _out_is_refused(name)
        if operation is losses.CROSS_ENTROPY:
            result = early_gradient.record(operation.arguments(values), grad_scale)
        return _RECORDED[name](*values) if result is None else result
    except TensorWithoutMemory:
        return dispatch(name, arguments)


def dispatch(name: str, arguments: tuple[Any, ...]) -> Any:
    """A call that is being traced or transformed, or that has a tensor with no plain memory."""
    operation = OPERATIONS[name]
    values, out = operation.prepare(arguments)
    tensors = [value for value in (*values, out) if isinstance(value, Tensor)]
    if out is not None and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise _out_is_refused(name)
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        raise TypeError(f"{name}: sparse and nested tensors are not supported")
    result = _run(operation, operation.arguments(values), tensors)
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(f"{name}: out has shape {tuple(out.shape)}, expected {tuple(result.shape)}")
    if out.dtype != result.dtype:
        raise TypeError(f"{name}: out has dtype {out.dtype}, expected {result.dtype}")
    if out.device != result.device:
        raise ValueError(f"{name}: out is on {out.device}, expected {result.device}")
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
    return _OPERATORS[operation.name](*a)


def _out_is_refused(name: str) -> RuntimeError:
    return RuntimeError(f"{name}: out= cannot be used where autograd would record the call")
