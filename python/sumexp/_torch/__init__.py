"""Where the binding hands over a call that PyTorch must see. Each kernel has an Operation in a module here."""

from typing import Any

import torch
from torch.autograd import forward_ad

from sumexp._core import TensorWithoutMemory
from sumexp._torch import arrays, autograd, library, linear_head, losses, softmax
from sumexp._torch.operation import Operation

OPERATIONS: dict[str, Operation] = {
    operation.name: operation for module in (softmax, losses, arrays, linear_head) for operation in module.OPERATIONS
}
_RECORDED = {name: autograd.recorded(operation) for name, operation in OPERATIONS.items()}
_OPERATORS = {name: library.Operator(operation) for name, operation in OPERATIONS.items()}
_TRANSFORMED = {name: autograd.transformed(OPERATIONS[name], operator) for name, operator in _OPERATORS.items()}


def record(name: str, arguments: tuple[Any, ...]) -> Any:
    """A call on plain tensors, of which one requires a gradient."""
    operation = OPERATIONS[name]
    try:
        result = operation.record_quickly(arguments)
        if result is not None:
            return result
        values, out = operation.prepare(arguments)
        if out is not None:
            raise _out_is_refused(name)
        return _RECORDED[name](*values)
    except TensorWithoutMemory:
        return dispatch(name, arguments)


def dispatch(name: str, arguments: tuple[Any, ...]) -> Any:
    """A call that is being traced or transformed, or that has a tensor with no plain memory."""
    operation = OPERATIONS[name]
    values, out = operation.prepare(arguments)
    tensors = [value for value in (*values, out) if isinstance(value, torch.Tensor)]
    if out is not None and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise _out_is_refused(name)
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        raise TypeError(f"{name}: sparse and nested tensors are not supported")
    transform = torch._C._functorch.peek_interpreter_stack()
    if forward_ad._current_level >= 0:
        result = operation.composed(operation.arguments(values))
    elif transform is not None and transform.key() != torch._C._functorch.TransformType.Functionalize:
        result = _TRANSFORMED[name](*values)
    else:
        result = _OPERATORS[name](*values)
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(f"{name}: out has shape {tuple(out.shape)}, expected {tuple(result.shape)}")
    if out.dtype != result.dtype:
        raise TypeError(f"{name}: out has dtype {out.dtype}, expected {result.dtype}")
    return out.copy_(result)


def empty_on_gpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, index: int) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", index))


def empty_on_storage(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, storage: torch.UntypedStorage
) -> torch.Tensor:
    """`.data` starts the version counter afresh."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides).data


def _out_is_refused(name: str) -> RuntimeError:
    return RuntimeError(f"{name}: out= cannot be used where autograd would record the call")
