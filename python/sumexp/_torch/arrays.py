"""Copies, binary operations and matmul. Gradients are made of the same operations, and so are differentiable too."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import sumexp as sx
from sumexp import _core
from sumexp._call import call
from sumexp._torch.backward import BackwardOf
from sumexp._torch.layout import empty_ordered, empty_places
from sumexp._torch.operation import Arguments, Operation, Role

Shape = Sequence[int]


def _as_shape(shape: int | Shape) -> tuple[int, ...]:
    return tuple(shape) if isinstance(shape, Sequence) else (shape,)


def _broadcast(name: str, a: Shape, b: Shape, ignored: int = 0) -> tuple[int, ...]:
    try:
        return tuple(torch.broadcast_shapes(a[: len(a) - ignored], b[: len(b) - ignored]))
    except RuntimeError:
        raise ValueError(f"{name}: shapes {tuple(a)} and {tuple(b)} do not broadcast") from None


def expand(x: Tensor, shape: int | Shape, ignored: int) -> Tensor:
    """broadcast_to, as a view that PyTorch tracks."""
    shape, own = _as_shape(shape), tuple(x.shape)
    if not 0 <= ignored <= min(len(own), len(shape)):
        raise ValueError(f"broadcast_to: cannot ignore the last {ignored} dimensions of {own} and {shape}")
    leading = _broadcast("broadcast_to", own, shape, ignored)
    if ignored == 0 and leading != shape:
        raise ValueError(f"broadcast_to: x of shape {own} does not broadcast to {shape}")
    return x.expand(leading + own[len(own) - ignored :])


@functools.cache
def _dtype_from_kernel(name: str, *kinds: torch.dtype | type) -> torch.dtype:
    samples = [kind(1) if isinstance(kind, type) else sx.zeros(1, kind) for kind in kinds]
    dtype: torch.dtype = getattr(torch, np.dtype(_core.run_kernel(name, (*samples, None)).dtype).name)
    return dtype


def result_dtype(name: str, *operands: Any) -> torch.dtype:
    """By the kernel's own promotion, which is NumPy's."""
    numbers = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    kinds = (x.dtype if isinstance(x, Tensor) else numbers.get(type(x), type(x)) for x in operands)
    return _dtype_from_kernel(name, *kinds)


def _fitted(gradient: Tensor, like: Any) -> Tensor:
    """Summed back to an input's shape, in its dtype."""
    if gradient.shape != like.shape:
        gradient = sx.sum_to(gradient, tuple(like.shape))
    return gradient if gradient.dtype == like.dtype else sx.astype(gradient, like.dtype)


class Copy(Operation):
    def unused_by_gradients(self, a: Arguments, needed: Collection[str]) -> Collection[str]:
        return ("x",)

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        return {"x": _fitted(grads[0].expand(a.x.shape), a.x)}


class Contiguous(Copy):
    def empty(self, a: Arguments) -> Any:
        return a.x.new_empty(a.x.shape)

    def composed(self, a: Arguments) -> Any:
        return a.x.clone(memory_format=torch.contiguous_format)


class AsType(Copy):
    def empty(self, a: Arguments) -> Any:
        return empty_places(a.x, a.dtype)

    def composed(self, a: Arguments) -> Any:
        return a.x.to(a.dtype, copy=True)


class SumTo(Copy):
    def empty(self, a: Arguments) -> Any:
        if _broadcast(self.name, a.shape, a.x.shape) != tuple(a.x.shape):
            raise ValueError(f"sum_to: shape {tuple(a.shape)} does not broadcast to {tuple(a.x.shape)}")
        dtype = a.x.dtype if a.x.is_floating_point() else torch.int64
        return empty_ordered(a.x, a.shape, a.x.stride()[a.x.dim() - len(a.shape) :], dtype)

    def composed(self, a: Arguments) -> Any:
        return a.x.sum_to_size(_as_shape(a.shape)).clone()


def multiply_or_zero(a: Any, b: Any) -> Any:
    """The chain rule's product: a factor of 0 gives 0, even against an infinity or NaN."""
    return call("multiply_or_zero", a, b, None)


def _divide_or_zero(a: Any, b: Any) -> Any:
    return call("divide_or_zero", a, b, None)


_COMPOSED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "power": torch.pow,
    "equal": torch.eq,
    "multiply_or_zero": lambda a, b: a.where(a.isfinite() | (b != 0), 0) * b.where(b.isfinite() | (a != 0), 0),
    "divide_or_zero": lambda a, b: a / b.where((a != 0) | (b.abs() > 0), 1),
}

Slope = Callable[[Tensor, Any, Any], Tensor]
"""From the upstream gradient and both operands to an operand's gradient, before it is summed back."""


class Binary(Operation):
    takes_out = True

    def __init__(self, name: str, in_a: Slope | None = None, in_b: Slope | None = None) -> None:
        super().__init__(name, a=Role.BROADCAST, b=Role.BROADCAST)
        self.slopes = {"a": in_a, "b": in_b}

    def empty(self, a: Arguments) -> Any:
        shape = _broadcast(self.name, getattr(a.a, "shape", ()), getattr(a.b, "shape", ()))
        tensors = [x for x in a if isinstance(x, Tensor)]
        spread = [[0 if n == 1 else s for n, s in zip(shape, x.expand(shape).stride(), strict=True)] for x in tensors]
        like = max(spread, key=lambda strides: sum(bool(stride != 0) for stride in strides))
        return empty_ordered(_placed(tensors), shape, like, result_dtype(self.name, *a))

    def composed(self, a: Arguments) -> Any:
        common, lead = self.dtype_of_number(a), _placed([x for x in a if isinstance(x, Tensor)])
        operands = (x.to(common) if isinstance(x, Tensor) else lead.new_full((), x, dtype=common) for x in a)
        return (_COMPOSED.get(self.name) or getattr(torch, self.name))(*(x.to(lead.device) for x in operands))

    def dtype_of_number(self, a: Arguments) -> torch.dtype:
        return result_dtype(self.name if self.slopes["a"] else "maximum", *a)

    def unused_by_gradients(self, a: Arguments, needed: Collection[str]) -> Collection[str]:
        tensors = [name for name in "ab" if isinstance(getattr(a, name), Tensor)]
        return tensors if self.name in ("add", "subtract") else ()

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        slopes = ((name, self.slopes[name]) for name in needed)
        return {name: _fitted(slope(grads[0], *a), getattr(a, name)) for name, slope in slopes if slope}


def _placed(tensors: Sequence[Tensor]) -> Tensor:
    """The operand on whose device the result lies: a 0-d one on the CPU counts as a number."""
    return max(tensors, key=lambda x: x.device.type != "cpu")


def _where_larger(grad: Tensor, first: Any, second: Any) -> Any:
    """Ties share the gradient, as in PyTorch."""
    twice_the_share = sx.add(sx.astype(sx.greater(first, second), grad.dtype), sx.greater_equal(first, second))
    return multiply_or_zero(grad, sx.multiply(twice_the_share, 0.5))


def _in_base(grad: Tensor, base: Tensor, exponent: Any) -> Any:
    """An exponent of 0 stays 0, so that a base of 0 gives no NaN."""
    if isinstance(exponent, Tensor):
        exponent = exponent if exponent.is_floating_point() else sx.astype(exponent, grad.dtype)
        lower = sx.subtract(exponent, sx.not_equal(exponent, 0))
    else:
        lower = exponent - (exponent != 0)
    return multiply_or_zero(grad, sx.multiply(sx.power(base, lower), exponent))


def _in_exponent(grad: Tensor, base: Any, exponent: Tensor) -> Any:
    """It is 0 at a base of 0, as in PyTorch."""
    wide = base.to(grad.dtype) if isinstance(base, Tensor) else grad.new_full((), base)
    log = torch.where((wide == 0) & (exponent >= 0), 1, wide).log()
    return multiply_or_zero(grad, sx.multiply(sx.power(base, exponent), log))


def _in_divisor(grad: Tensor, dividend: Any, divisor: Tensor) -> Any:
    return multiply_or_zero(sx.multiply(grad, -1), sx.divide(sx.divide(dividend, divisor), divisor))


class Matmul(Operation):
    takes_out = True

    def empty(self, a: Arguments) -> Any:
        left, right = tuple(a.a.shape), tuple(a.b.shape)
        if not left or not right or left[-1] != right[max(len(right) - 2, 0)]:
            raise ValueError(f"matmul: a of shape {left} and b of shape {right} differ in their inner size")
        shape = _broadcast(self.name, left[:-2], right[:-2]) + left[-2:-1] + right[1:][-1:]
        return a.a.new_empty(shape, dtype=result_dtype(self.name, *a))

    def composed(self, a: Arguments) -> Any:
        dtype = result_dtype(self.name, *a)
        with torch.autocast(a.a.device.type, enabled=False):
            return a.a.to(dtype) @ a.b.to(dtype)

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        return {name: call("matmul_backward", grads[0], *a, name == "b") for name in needed}


class MatmulBackward(BackwardOf):
    def empty(self, a: Arguments) -> Any:
        operand = getattr(a, self.input_of(a))
        return operand.new_empty(operand.shape)


_MATMUL = Matmul("matmul", a=Role.ARRAY, b=Role.ARRAY)

OPERATIONS = [
    Contiguous("contiguous", x=Role.ARRAY),
    AsType("astype", x=Role.ARRAY, dtype=Role.DTYPE),
    SumTo("sum_to", x=Role.ARRAY, shape=Role.INTS),
    Binary("add", lambda g, a, b: g, lambda g, a, b: g),
    Binary("subtract", lambda g, a, b: g, lambda g, a, b: sx.multiply(g, -1)),
    *(
        Binary(name, lambda g, a, b: multiply_or_zero(g, b), lambda g, a, b: multiply_or_zero(g, a))
        for name in ("multiply", "multiply_or_zero")
    ),
    *(Binary(name, lambda g, a, b: _divide_or_zero(g, b), _in_divisor) for name in ("divide", "divide_or_zero")),
    Binary("power", _in_base, _in_exponent),
    Binary("maximum", _where_larger, lambda g, a, b: _where_larger(g, b, a)),
    Binary("minimum", lambda g, a, b: _where_larger(g, b, a), _where_larger),
    *(Binary(name) for name in ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")),
    _MATMUL,
    MatmulBackward(_MATMUL, input_of=lambda a: "b" if a.in_b else "a", in_b=Role.BOOL),
]
