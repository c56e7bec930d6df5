"""What PyTorch needs to know of a kernel. Autograd, torch.library and vmap are all derived from it."""

import collections
import contextlib
import enum
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from sumexp._call import call
from sumexp._core import run_kernel
from sumexp._inputs import as_array, dtype_name

Arguments: TypeAlias = Any
"""A named tuple, with a field for each parameter."""


PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_NUMBERS = frozenset((float, int, bool, torch.SymFloat, torch.SymInt, torch.SymBool))
_OPTIONS = _NUMBERS | {str}


class Role(enum.Enum):
    """A parameter's type in a torch.library schema, and how vmap batches it."""

    ARRAY = "Tensor?", "has the leading dimensions of the input"
    BROADCAST = "Tensor?", "broadcasts to the input"
    NUMBERS = "Tensor?", "is a number, or has one for each row"
    ASIDE = "Tensor?", "is shared by all rows"
    AXES = "int[]?", ""
    AXIS = "int", ""
    INT = "SymInt", ""
    INTS = "SymInt[]", ""
    FLOAT = "float?", ""
    BOOL = "bool", ""
    STR = "str", ""
    DTYPE = "ScalarType?", ""

    @property
    def schema(self) -> str:
        return self.value[0]


@dataclass(slots=True)
class Dropped:
    """Stands in for an input that was not kept for the backward pass."""

    dtype: torch.dtype
    shape: torch.Size


class Operation:
    """A subclass must give `empty` and `composed`. With `gradients`, its backward pass runs on kernels too."""

    lead: str | None = None  # for a row operation, the parameter that its axis refers to
    takes_out = False  # as the kernel's last argument, after `parameters`
    has_several_results = False
    kept_results = slice(0)  # those that `gradients` gets

    def __init__(self, name: str, **parameters: Role) -> None:
        self.name = name
        self.parameters = parameters
        fields = collections.namedtuple("Arguments", parameters)  # type: ignore[misc]
        self.arguments: Callable[[Iterable[Any]], Arguments] = functools.partial(tuple.__new__, fields)
        self.arrays = [i for i, role in enumerate(parameters.values()) if role.schema == "Tensor?"]
        self.options = [(i, role) for i, role in enumerate(parameters.values()) if role.schema != "Tensor?"]
        self._roles = list(parameters.values())

    def empty(self, a: Arguments) -> Any:
        """Results with the kernel's shapes, strides and dtypes. The sizes may be symbolic."""
        raise NotImplementedError

    def composed(self, a: Arguments) -> Any:
        """The same from differentiable PyTorch operations, for the derivatives that have no kernel."""
        raise NotImplementedError

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        """Any of the needed gradients. The others come from `composed`."""
        return {}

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
        return run_kernel(self.name, (*a, None) if self.takes_out else a)

    def backward(
        self, ctx: Any, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        return self.gradients(a, results, grads, needed)

    def __call__(self, *values: Any) -> Any:
        return call(self.name, *values, None) if self.takes_out else call(self.name, *values)

    def prepare(self, arguments: tuple[Any, ...]) -> tuple[list[Any], Any]:
        """Splits off `out`, and brings the rest to PyTorch's types, in which no option can change afterwards."""
        values = list(arguments)
        out = values.pop() if self.takes_out else None
        for i in self.arrays:
            is_ready = values[i] is None or isinstance(values[i], Tensor)
            if not is_ready and (type(values[i]) not in _NUMBERS or self._roles[i] is Role.ARRAY):
                device = next(value.device for value in arguments if isinstance(value, Tensor))
                values[i] = _as_operand(values[i], device, self.name, *list(self.parameters.items())[i])
        for i, role in self.options:
            if values[i] is not None and (role is Role.DTYPE or type(values[i]) not in _OPTIONS):
                values[i] = _as_option(values[i], role)
        return values, out


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def _as_option(value: Any, role: Role) -> Any:
    """What it cannot convert it leaves, for the kernel's check to name."""
    if role is Role.DTYPE:
        with contextlib.suppress(TypeError, AttributeError):
            return getattr(torch, dtype_name(value))
    elif isinstance(value, np.ndarray | np.generic) or (type(value) is Tensor and not value.requires_grad):
        return _as_option(value.tolist(), role) if value.ndim > 0 else value.item()
    elif isinstance(value, list | tuple):
        return tuple(_as_option(each, role) for each in value)
    elif isinstance(value, Fraction | Decimal):
        return float(value)
    return value


def _as_operand(value: Any, device: torch.device, operation: str, name: str, role: Role) -> Any:
    """A scalar is never copied to the device, since a graph capture would refuse that."""
    if isinstance(value, Fraction | Decimal):
        value = float(value)
    if type(value) is float and role is not Role.ARRAY:
        return value
    array = as_array(value, operation, name)
    if array.dtype.name == "bfloat16":
        array = array.astype("float32")
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise TypeError(f"{operation}: cannot take {name}: {array.dtype} is not supported")
    if array.ndim > 0:
        return torch.as_tensor(array.copy(), device=device)
    if role is Role.NUMBERS:
        return array.item()
    return torch.full((), array.item(), dtype=getattr(torch, array.dtype.name), device=device)
