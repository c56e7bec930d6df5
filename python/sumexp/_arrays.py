"""The work around a softmax: copies, broadcasting, binary operations and matmul, by NumPy's rules."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import numpy as np

from sumexp import _core
from sumexp._call import call, call_with, operation, wanted_among
from sumexp._loaded import loaded
from sumexp._types import Array, DType

__all__ = [
    "add", "astype", "broadcast_to", "contiguous", "divide", "equal", "greater", "greater_equal", "less", "less_equal",
    "matmul", "matmul_backward", "maximum", "minimum", "multiply", "not_equal", "power", "subtract", "sum_to",
]  # fmt: skip


def _is_torch(x: Array) -> bool:
    torch = loaded.torch
    return torch is not None and isinstance(x, torch.Tensor)


def contiguous(x: Array, *, out: Array | None = None) -> Array:
    """`x` in C order: itself if it is already, and otherwise a copy. `out` always gets one."""
    if _is_torch(x) or isinstance(x, _core.TensorBase):
        is_ready = x.is_contiguous()
    else:
        is_ready = type(x) is np.ndarray and x.flags.carray and x.dtype.isnative and x.dtype.kind in "biuf"
    return x if is_ready and out is None else call("contiguous", (x,), out)


@operation()
def astype(x: Array, dtype: DType, *, out: Array | None = None) -> Array:
    """A copy in another dtype, with x's order of dimensions. Floats round to nearest even, and to integers toward 0."""


def broadcast_to(x: Array, shape: int | Sequence[int], ignore_last_dims: int = 0) -> Array:
    """A view of `x` with stride 0 along the dimensions that it lacks.

    With `ignore_last_dims`, that many dimensions stay as they are in `x`, and the leading ones broadcast both ways,
    as the batches of a matmul do: (4, 5) against (2, 3, 4) with 2 gives (2, 4, 5).
    """
    if _is_torch(x):
        from sumexp._torch.arrays import expand

        return expand(x, shape, ignore_last_dims)
    return _core.broadcast_to(x, shape, ignore_last_dims)


@operation()
def sum_to(x: Array, shape: int | Sequence[int], *, out: Array | None = None) -> Array:
    """The reverse of broadcasting: sums over the dimensions that `shape` lacks or has as 1."""


@operation()
def matmul(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """The matrix product, for floats. Halves accumulate in float32, and broadcast batches are never copied out."""


def _run_for_each(name: str, arguments: tuple[Any, ...], wanted: Collection[str]) -> tuple[Any, ...]:
    names = wanted_among(name, ("a", "b"), wanted)
    return tuple(call_with(name, arguments, in_b=each == "b") if each in names else None for each in "ab")


@operation(_run_for_each)
def matmul_backward(  # type: ignore[empty-body]
    grad: Array, a: Array, b: Array, *, wanted: Collection[str] = ("a", "b")
) -> tuple[Array, Array]:
    """The gradients of `matmul` in `a` and `b`, each with its operand's shape and dtype; None for any not `wanted`."""


class BinaryFunction(Protocol):
    def __call__(self, a: Array, b: Array, *, out: Array | None = None) -> Array: ...


def _binary(name: str, meaning: str) -> BinaryFunction:
    def function(a: Array, b: Array, *, out: Array | None = None) -> Array:
        return call(name, (a, b), out)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{meaning}, with NumPy's broadcasting and type promotion. Either operand may be a number."
    return function


add = _binary("add", "`a + b`")
subtract = _binary("subtract", "`a - b`")
multiply = _binary("multiply", "`a * b`")
divide = _binary("divide", "`a / b`")
power = _binary("power", "`a ** b`")
maximum = _binary("maximum", "The larger of each pair, or NaN if either is")
minimum = _binary("minimum", "The smaller of each pair, or NaN if either is")
less = _binary("less", "`a < b`")
less_equal = _binary("less_equal", "`a <= b`")
greater = _binary("greater", "`a > b`")
greater_equal = _binary("greater_equal", "`a >= b`")
equal = _binary("equal", "`a == b`")
not_equal = _binary("not_equal", "`a != b`")
