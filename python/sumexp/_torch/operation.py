"""What PyTorch needs to know of a kernel. Autograd, torch.library and vmap are all derived from it."""

import collections
import enum
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from sumexp._call import call
from sumexp._core import run_kernel
from sumexp._inputs import as_array

Arguments: TypeAlias = Any
"""A named tuple, with a field for each parameter."""


_TENSOR_OR_NUMBER = (Tensor, float, int, torch.SymFloat, torch.SymInt)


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
    keeps_results = False  # for `gradients`

    def __init__(self, name: str, **parameters: Role) -> None:
        self.name = name
        self.parameters = parameters
        fields = collections.namedtuple("Arguments", parameters)  # type: ignore[misc]
        self.arguments: Callable[[Iterable[Any]], Arguments] = functools.partial(tuple.__new__, fields)
        self.arrays = [i for i, role in enumerate(parameters.values()) if role.schema == "Tensor?"]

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

    def record_quickly(self, arguments: tuple[Any, ...]) -> Any:
        """The result under eager autograd, if this call is so simple that it needs none of the above; else None."""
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
        """Splits off `out`, and makes tensors of lists and NumPy arrays."""
        values = list(arguments)
        out = values.pop() if self.takes_out else None
        for i in self.arrays:
            if values[i] is not None and not isinstance(values[i], _TENSOR_OR_NUMBER):
                device = next(value.device for value in arguments if isinstance(value, Tensor))
                values[i] = _as_tensor(values[i], device, self.name, list(self.parameters)[i])
        return values, out


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def _as_tensor(value: Any, device: torch.device, operation: str, role: str) -> Tensor:
    array = as_array(value, operation, role)
    if array.dtype.name == "bfloat16":
        array = array.astype("float32")
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise TypeError(f"{operation}: cannot take {role}: {array.dtype} is not supported")
    return torch.as_tensor(array.copy(), device=device)
