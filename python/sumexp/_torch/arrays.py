"""Copies, binary operations and matmul. Gradients are made of the same operations, and so are differentiable too."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from sumexp._call import call
from sumexp._table import TABLE, Role
from sumexp._torch.inference import placed, result_dtype
from sumexp._torch.operation import OPERATIONS, Arguments, Operation, as_integers

Shape = Sequence[int]


def _run(name: str, *arguments: Any) -> Any:
    return call(name, arguments)


def expand(x: Tensor, shape: int | Shape, ignored: int) -> Tensor:
    """broadcast_to, as a view that PyTorch tracks."""
    shape, own = as_integers(shape), tuple(x.shape)
    if not 0 <= ignored <= min(len(own), len(shape)):
        raise ValueError(f"broadcast_to: cannot ignore the last {ignored} dimensions of {own} and {shape}")
    try:
        leading = tuple(torch.broadcast_shapes(own[: len(own) - ignored], shape[: len(shape) - ignored]))
    except RuntimeError:
        raise ValueError(f"broadcast_to: shapes {own} and {shape} do not broadcast") from None
    if ignored == 0 and leading != shape:
        raise ValueError(f"broadcast_to: x of shape {own} does not broadcast to {shape}")
    return x.expand(leading + own[len(own) - ignored :])


def _fitted(gradient: Tensor, like: Any) -> Tensor:
    """Summed back to an input's shape, in its dtype."""
    if gradient.shape != like.shape:
        gradient = _run("sum_to", gradient, tuple(like.shape))
    return gradient if gradient.dtype == like.dtype else _run("astype", gradient, like.dtype)


class Copy(Operation):
    def unused_by_gradients(self, a: Arguments, needed: Collection[str]) -> Collection[str]:
        return ("x",)

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        return {"x": _fitted(grads[0].expand(a.x.shape), a.x)}


class Contiguous(Copy):
    def composed(self, a: Arguments) -> Any:
        return a.x.clone(memory_format=torch.contiguous_format)


class AsType(Copy):
    def composed(self, a: Arguments) -> Any:
        return a.x.to(a.dtype, copy=True)


class SumTo(Copy):
    def composed(self, a: Arguments) -> Any:
        return a.x.sum_to_size(as_integers(a.shape)).clone()


def multiply_or_zero(a: Any, b: Any) -> Any:
    """The chain rule's product: a factor of 0 gives 0, even against an infinity or NaN."""
    return _run("multiply_or_zero", a, b)


_COMPOSED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "power": torch.pow,
    "equal": torch.eq,
    "multiply_or_zero": lambda a, b: a.where(a.isfinite() | (b != 0), 0) * b.where(b.isfinite() | (a != 0), 0),
    "divide_or_zero": lambda a, b: a / b.where((a != 0) | (b.abs() > 0), 1),
}

Slope = Callable[[Tensor, Any, Any], Tensor]
"""From the upstream gradient and both operands to an operand's gradient, before it is summed back."""


class Binary(Operation):
    def __init__(self, name: str, in_a: Slope | None = None, in_b: Slope | None = None) -> None:
        super().__init__(name)
        self.slopes = {"a": in_a, "b": in_b}

    def composed(self, a: Arguments) -> Any:
        common, lead = self.dtype_of_number(a), placed(a)
        operands = (x.to(common) if isinstance(x, Tensor) else lead.new_full((), x, dtype=common) for x in a)
        return (_COMPOSED.get(self.name) or getattr(torch, self.name))(*(x.to(lead.device) for x in operands))

    def dtype_of_number(self, a: Arguments) -> torch.dtype:
        return result_dtype(self if self.slopes["a"] else OPERATIONS["maximum"], a)

    def unused_by_gradients(self, a: Arguments, needed: Collection[str]) -> Collection[str]:
        tensors = [name for name in "ab" if isinstance(getattr(a, name), Tensor)]
        return tensors if self.name in ("add", "subtract") else ()

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        slopes = ((name, self.slopes[name]) for name in needed)
        return {name: _fitted(slope(grads[0], *a), getattr(a, name)) for name, slope in slopes if slope}


def _where_larger(grad: Tensor, first: Any, second: Any) -> Any:
    """Ties share the gradient, as in PyTorch."""
    twice_the_share = _run(
        "add", _run("astype", _run("greater", first, second), grad.dtype), _run("greater_equal", first, second)
    )
    return multiply_or_zero(grad, _run("multiply", twice_the_share, 0.5))


def _in_base(grad: Tensor, base: Tensor, exponent: Any) -> Any:
    """An exponent of 0 stays 0, so that a base of 0 gives no NaN."""
    if isinstance(exponent, Tensor):
        exponent = exponent if exponent.is_floating_point() else _run("astype", exponent, grad.dtype)
        lower = _run("subtract", exponent, _run("not_equal", exponent, 0))
    else:
        lower = exponent - (exponent != 0)
    return multiply_or_zero(grad, _run("multiply", _run("power", base, lower), exponent))


def _in_exponent(grad: Tensor, base: Any, exponent: Tensor) -> Any:
    """It is 0 at a base of 0, as in PyTorch."""
    wide = base.to(grad.dtype) if isinstance(base, Tensor) else grad.new_full((), base)
    log = torch.where((wide == 0) & (exponent >= 0), 1, wide).log()
    return multiply_or_zero(grad, _run("multiply", _run("power", base, exponent), log))


def _in_divisor(grad: Tensor, dividend: Any, divisor: Tensor) -> Any:
    return multiply_or_zero(_run("multiply", grad, -1), _run("divide", _run("divide", dividend, divisor), divisor))


class Matmul(Operation):
    def composed(self, a: Arguments) -> Any:
        dtype = result_dtype(self, a)
        with torch.autocast(a.a.device.type, enabled=False):
            return a.a.to(dtype) @ a.b.to(dtype)


_PRODUCT: tuple[Slope, Slope] = (lambda g, a, b: multiply_or_zero(g, b)), (lambda g, a, b: multiply_or_zero(g, a))
_QUOTIENT: tuple[Slope, Slope] = (lambda g, a, b: _run("divide_or_zero", g, b)), _in_divisor
_SLOPES: dict[str, tuple[Slope, Slope]] = {
    "add": (lambda g, a, b: g, lambda g, a, b: g),
    "subtract": (lambda g, a, b: g, lambda g, a, b: _run("multiply", g, -1)),
    "multiply": _PRODUCT,
    "multiply_or_zero": _PRODUCT,
    "divide": _QUOTIENT,
    "divide_or_zero": _QUOTIENT,
    "power": (_in_base, _in_exponent),
    "maximum": (_where_larger, lambda g, a, b: _where_larger(g, b, a)),
    "minimum": (lambda g, a, b: _where_larger(g, b, a), _where_larger),
}

Contiguous("contiguous")
AsType("astype")
SumTo("sum_to")
Matmul("matmul")
for _name, _definition in TABLE.items():
    if [each.role for each in _definition.parameters] == [Role.BROADCAST] * 2:
        Binary(_name, *_SLOPES.get(_name, ()))
