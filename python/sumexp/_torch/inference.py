"""An operation's own checks and shape rules, for tensors that it will not see: fake, batched, sharded or on meta."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sumexp import _core
from sumexp import _torch_private as private
from sumexp._inputs import dtype_name
from sumexp._table import Description
from sumexp._torch.operation import PLAIN_TYPES, Arguments, Operation, as_integers

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_WITH_CHECKED_VALUES = ("target", "temperature", "normalizer")


def check(operation: Operation, a: Arguments) -> None:
    """Raises what a plain call would. Sizes that depend on data leave that to the graph's run."""
    stand_ins = _StandIns(operation, a)
    tensors = ((name, getattr(a, name, None)) for name in _WITH_CHECKED_VALUES)
    extremes = {name: pair for name, x in tensors if isinstance(x, Tensor) and (pair := _extremes(x, name, a))}
    for side in range(2 if extremes else 1):
        filled = {
            name: np.broadcast_to(pair[side], getattr(stand_ins.a, name).shape) for name, pair in extremes.items()
        }
        _core.infer(operation.name, stand_ins.a._replace(**filled), None, stand_ins.are_exact)


def check_out(operation: Operation, a: Arguments, out: Tensor) -> None:
    stand_ins = _StandIns(operation, a, out)
    if stand_ins.are_exact:
        _core.infer(operation.name, stand_ins.a, stand_ins.out, False)


def result_dtype(operation: Operation, a: Arguments) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, _core.infer(operation.name, _StandIns(operation, a).a, None, False)[0][0])
    return dtype


def placed(a: Arguments) -> Tensor:
    """A tensor on the results' device: a 0-d one on the CPU may count as a number."""
    return max((x for x in a if isinstance(x, Tensor)), key=lambda x: not x.is_cpu)


def empty_results(operation: Operation, a: Arguments) -> tuple[Tensor, ...]:
    """With the shapes, strides and dtypes that the operation gives. The sizes may be symbolic."""
    for x in a:
        for size in x.shape if isinstance(x, Tensor) else ():
            _guard(size == 1)  # which decides what broadcasts
    rules = _core.infer(operation.name, _StandIns(operation, a).a, None, False)
    return tuple(_follow(a, getattr(torch, dtype), dimensions) for dtype, dimensions in rules)


def _follow(a: Arguments, dtype: torch.dtype, dimensions: Sequence[tuple[int, Any, Any]]) -> Tensor:
    shape, strides, stride, inner = [0] * len(dimensions), [0] * len(dimensions), 1, 0
    for d, size, model in dimensions:
        if not isinstance(size, int):
            sizes = getattr(a, size[0])
            size = sizes.shape[size[1]] if isinstance(sizes, Tensor) else as_integers(sizes)[size[1]]
        shape[d], strides[d], stride = size, stride, stride * torch.sym_max(size, 1)
        if model is not None and not (isinstance(size, int) and size <= 1):
            outer = getattr(a, model[0]).stride(model[1])
            _guard(outer < inner)
            inner = outer
    return placed(a).new_empty_strided(shape, strides, dtype=dtype)


def _guard(condition: Any) -> None:
    """Makes a compiled graph serve only the calls for which the condition is as it is now."""
    if isinstance(condition, torch.SymBool) and private.example_of(condition) is not None:
        bool(condition)


class _StandIns:
    """The arguments with descriptions for arrays, and with the values that symbols have in the traced call."""

    def __init__(self, operation: Operation, a: Arguments, out: Tensor | None = None) -> None:
        self.are_exact = True
        named = [(name, x) for name, x in (*zip(a._fields, a, strict=True), ("out", out)) if isinstance(x, Tensor)]
        kinds = {x.is_meta: (name, x.device) for name, x in named if x.dim() or not x.is_cpu or name == operation.lead}
        if len(kinds) > 1:
            raise ValueError("{}: {} is on {}, but {} is on {}".format(operation.name, *kinds[True], *kinds[False]))
        self.a = operation.arguments(self._of(x, i in operation.arrays) for i, x in enumerate(a))
        self.out = self._of(out, True)

    def _of(self, value: Any, is_array: bool = False) -> Any:
        if isinstance(value, _SYMBOLS):
            return self._examples([value])[0]
        if isinstance(value, list | tuple):
            return tuple(map(self._of, value))
        if not isinstance(value, Tensor):
            return value
        layout, rank = self._examples([*value.shape, *value.stride()]), value.dim()
        if not is_array:
            return np.broadcast_to(1, layout[:rank])  # 1 is valid for every option
        gpu = value.device.index or 0 if value.is_cuda else -1
        return Description(layout[:rank], layout[rank:], dtype_name(value.dtype), gpu)

    def _examples(self, numbers: Sequence[Any]) -> tuple[Any, ...]:
        examples = tuple(private.example_of(n) if isinstance(n, _SYMBOLS) else n for n in numbers)
        if None not in examples:
            return examples
        self.are_exact = False
        return tuple(private.made_up(n) if isinstance(n, _SYMBOLS) else n for n in numbers)


def _extremes(tensor: Tensor, name: str, a: Arguments) -> tuple[Any, ...]:
    """The lowest and highest value over a whole batch. As in a plain call, only the CPU's memory is looked at."""
    raw = torch.func.debug_unwrap(tensor)
    if type(raw) not in PLAIN_TYPES or not raw.is_cpu or raw.dim() > 16:
        return ()
    if name == "target" and raw.is_floating_point():
        return ()
    try:
        values = np.asarray(_core.to_numpy(raw))
    except TypeError:  # it has no memory, or a dtype that the check itself will name
        return ()
    if name == "target" and type(a.ignore_index) is int:
        values = values[values != a.ignore_index]
    elif name == "target":
        return ()
    return (values.min(), values.max()) if values.size else ()
