"""A kernel's own checks, for calls that it will not see as they were made: composed, batched, sharded or on meta."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from sumexp import _core
from sumexp import _torch_private as private
from sumexp._inputs import dtype_name
from sumexp._torch.operation import PLAIN_TYPES, Arguments, Operation

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_WITH_CHECKED_VALUES = ("target", "temperature", "normalizer")


class _DependsOnData(Exception):
    """A traced size has no example, so nothing can be checked before the graph runs."""


def check(operation: Operation, a: Arguments) -> None:
    """Raises what the kernel would. It is given NumPy arrays that have the tensors' shapes but a single value."""
    tensors = {name: x for name, x in zip(a._fields, a, strict=True) if isinstance(x, Tensor)}
    _check_devices(operation, tensors)
    extremes = {name: _extremes(tensors[name], name, a) for name in _WITH_CHECKED_VALUES if name in tensors}
    for side in range(2 if extremes else 1):
        fills = {name: pair[side] for name, pair in extremes.items() if pair}
        try:
            values = [_stand_in(operation.name, name, x, fills.get(name)) for name, x in zip(a._fields, a, strict=True)]
        except _DependsOnData:
            return
        arguments = (*values, None) if operation.takes_out else tuple(values)
        _core.check(lambda: _core.run_kernel(operation.name, arguments))  # noqa: B023 (it is called at once)


def _check_devices(operation: Operation, tensors: dict[str, Tensor]) -> None:
    """A 0-d tensor on the CPU serves as a number."""
    placed = [(name, x.device) for name, x in tensors.items() if x.dim() > 0 or not x.is_cpu or name == operation.lead]
    for name, device in placed[1:]:
        if device != placed[0][1]:
            raise ValueError(f"{operation.name}: {name} is on {device}, but {placed[0][0]} is on {placed[0][1]}")


def _extremes(tensor: Tensor, name: str, a: Arguments) -> tuple[Any, ...]:
    """The lowest and highest value over a whole batch. As in the kernels, only the CPU's memory is looked at."""
    raw = torch.func.debug_unwrap(tensor)
    if type(raw) not in PLAIN_TYPES or not raw.is_cpu or raw.dim() > 16:
        return ()
    if name == "target" and raw.is_floating_point():
        return ()
    try:
        values = np.asarray(_core.run_kernel("to_numpy", (raw,)))
    except TypeError:  # it has no memory, or a dtype that the check itself will name
        return ()
    if name == "target" and type(a.ignore_index) is int:
        values = values[values != a.ignore_index]
    return (values.min(), values.max()) if values.size else ()


def _stand_in(operation: str, name: str, value: Any, fill: Any) -> Any:
    if isinstance(value, _SYMBOLS):
        if (example := private.example_of(value)) is None:
            raise _DependsOnData
        return example
    if isinstance(value, list | tuple):
        return [_stand_in(operation, name, each, None) for each in value]
    if not isinstance(value, Tensor):
        return value
    try:
        dtype = np.dtype(ml_dtypes.bfloat16) if value.dtype == torch.bfloat16 else np.dtype(dtype_name(value.dtype))
    except TypeError:
        raise TypeError(f"{operation}: cannot take {name}: {dtype_name(value.dtype)} is not supported") from None
    harmless = 0 if name == "target" else 1
    shape = _stand_in(operation, name, tuple(value.shape), None)
    return np.broadcast_to(np.array(harmless if fill is None else fill, dtype), shape)
