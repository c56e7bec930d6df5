"""What PyTorch needs to know of an operation, beyond the table. Autograd, torch.library and vmap follow from it."""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from sumexp._call import call
from sumexp._core import execute
from sumexp._inputs import as_array, dtype_name
from sumexp._table import TABLE, Parameter, Role

Arguments: TypeAlias = Any
"""A named tuple, with a field for each parameter."""

Packer: TypeAlias = Callable[[tuple[Any, ...]], tuple[Any, ...]]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_NUMBERS = frozenset((float, int, bool, torch.SymFloat, torch.SymInt, torch.SymBool))
_ARRAY_ROLES = Role.ARRAY, Role.BROADCAST, Role.PER_ROW, Role.SHARED
_OPEN_SIDE = 2**62  # of a window, since a schema's list cannot hold None

OPERATIONS: dict[str, "Operation"] = {}


@dataclass(slots=True)
class Dropped:
    """Stands in for an input that was not kept for the backward pass."""

    dtype: torch.dtype
    shape: torch.Size


class Operation:
    """A subclass gives `composed`. Making an instance enters it in OPERATIONS."""

    # The backward operation sets these two, if there is one.
    backward_operation: "Operation"
    pack_backward: Packer  # from (whether the second gradient is wanted, grad, entropy_grad, *a)

    def __init__(self, name: str) -> None:
        self.name, self.definition = name, TABLE[name]
        parameters = self.definition.parameters
        self.parameters = {each.name: each.role for each in parameters}
        self.defaults = tuple(each.default for each in parameters)
        self.has_several_results = self.definition.has_several_results
        self.lead = next((each.name for each in parameters if each.is_scores), None)  # what its axis refers to
        self.upstream = [each.name for each in parameters if each.is_upstream]
        self.picker = next((each.name for each in parameters if each.picks_second), None)
        named = collections.namedtuple("Arguments", self.parameters)  # type: ignore[misc]
        self.arguments: Callable[[Iterable[Any]], Arguments] = functools.partial(tuple.__new__, named)
        self.arrays = [i for i, each in enumerate(parameters) if each.role in _ARRAY_ROLES]
        self._packers: dict[tuple[Any, ...], Packer] = {}
        OPERATIONS[name] = self

    def packer(self, *names: str) -> Packer:
        """A function from values of these names to its arguments. The first of a name counts, or else the default."""
        pick, defaults = operator.itemgetter(*map((*names, *self.parameters).index, self.parameters)), self.defaults
        return lambda values: pick(values + defaults)

    def taken_from(self, a: Arguments, **changes: Any) -> Arguments:
        """Its arguments from the changes, and else from those of the same names in a call of any operation."""
        key = type(a), *changes
        if key not in self._packers:
            self._packers[key] = self.packer(*changes, *a._fields)
        return self.arguments(self._packers[key]((*changes.values(), *a)))

    def backward_arguments(self, a: Arguments, grads: Sequence[Tensor], **changes: Any) -> Arguments:
        changes.update(zip(self.backward_operation.upstream, grads, strict=False))
        return self.backward_operation.taken_from(a, **changes)

    def composed(self, a: Arguments) -> Any:
        """The same from differentiable PyTorch operations, for the derivatives that have no kernel."""
        raise NotImplementedError(f"{self.name}: this derivative is not supported")

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        """Any of the needed gradients, by default those of the backward operation. The others come from `composed`."""
        return {
            name: call(self.backward_operation.name, self.pack_backward((i == 1, *(*grads, None)[:2], *a)))
            for i, name in enumerate(self.definition.differentiates)
            if name in needed
        }

    def kept(self, ctx: Any, a: Arguments, results: Sequence[Tensor], needed: Collection[str]) -> Sequence[Tensor]:
        """The `results` that `gradients` gets."""
        return ()

    def unused_by_gradients(self, a: Arguments, needed: Collection[str]) -> Collection[str]:
        """The inputs that the backward pass can do without. It sees them as Dropped."""
        return ()

    def batches_as_rows(self, a: Arguments) -> bool:
        """Whether a batch of calls is one call with a further leading dimension."""
        return self.lead is not None

    def dtype_of_number(self, a: Arguments) -> torch.dtype:
        """That of a 0-d tensor which gives the same result as a float in its place."""
        return torch.float64

    def record_quickly(self, arguments: tuple[Any, ...]) -> Any:
        """The result under eager autograd, if this call has a quicker way there than the usual one; else None."""
        return None

    def forward(self, ctx: Any, a: Arguments, needed: Collection[str]) -> Any:
        """The forward pass of eager autograd, which may leave more in `ctx` for `backward`."""
        return execute(self.name, a)

    def backward(
        self, ctx: Any, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        return self.gradients(a, results, grads, needed)

    def __call__(self, *values: Any) -> Any:
        return call(self.name, values)

    def prepare(self, arguments: tuple[Any, ...]) -> Arguments:
        """Adds the defaults, and brings the arguments to PyTorch's types, in which no option can change afterwards."""
        unready = _unready(self, *map(type, arguments))
        if not unready and len(arguments) == len(self.defaults):
            return self.arguments(arguments)
        values = [*arguments, *self.defaults[len(arguments) :]]
        device = next((value.device for value in arguments if isinstance(value, Tensor)), None)
        for i in unready:
            parameter = self.definition.parameters[i]
            if parameter.role in _ARRAY_ROLES:
                values[i] = _as_operand(values[i], device, self.name, parameter)
            else:
                values[i] = _as_option(values[i], parameter.role)
        return self.arguments(values)


@functools.cache
def _unready(operation: Operation, *types: type) -> list[int]:
    """Which arguments of these types need converting."""

    def is_ready(kind: type, role: Role) -> bool:
        if role in _ARRAY_ROLES:
            return issubclass(kind, Tensor) or (kind in _NUMBERS and role is not Role.ARRAY)
        return kind is torch.dtype if role is Role.DTYPE else kind in _NUMBERS or kind is str

    given = enumerate(zip(types, operation.parameters.values(), strict=False))
    return [i for i, (kind, role) in given if kind is not type(None) and not is_ready(kind, role)]


@functools.cache
def tensor_places(*types: type) -> list[int]:
    return [i for i, kind in enumerate(types) if issubclass(kind, Tensor)]


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def as_integers(value: Any) -> tuple[Any, ...]:
    """An axis or a shape, which may be one integer or several."""
    return tuple(value) if isinstance(value, Sequence) else (value,)


def _as_option(value: Any, role: Role) -> Any:
    """What it cannot convert it leaves, for the operation's check to name."""
    if role is Role.DTYPE:
        with contextlib.suppress(TypeError, AttributeError):
            return getattr(torch, dtype_name(value))
    elif isinstance(value, np.ndarray | np.generic) or (type(value) is Tensor and not value.requires_grad):
        return _as_option(value.tolist(), role) if value.ndim > 0 else value.item()
    elif isinstance(value, list | tuple):
        return tuple(_OPEN_SIDE if each is None and role is Role.WINDOW else _as_option(each, role) for each in value)
    elif isinstance(value, Fraction | Decimal):
        return float(value)
    return value


def _as_operand(value: Any, device: torch.device | None, operation: str, parameter: Parameter) -> Any:
    """A scalar is never copied to the device, since a graph capture would refuse that."""
    name, role = parameter.name, parameter.role
    if isinstance(value, Fraction | Decimal) or (parameter.is_upstream and type(value) is int):
        value = float(value)
    if type(value) is float and role is not Role.ARRAY:
        return value
    array = as_array(value, operation, name)
    if array.dtype.name == "bfloat16":
        array = array.astype("float32")
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise TypeError(f"{operation}: cannot take {name}: {array.dtype} is not supported")
    if parameter.is_scores and array.dtype.kind in "iu":
        array = array.astype("float64")
    if array.ndim > 0:
        return torch.as_tensor(array.copy(), device=device)
    if role is Role.PER_ROW:
        return array.item()
    return torch.full((), array.item(), dtype=getattr(torch, array.dtype.name), device=device)
