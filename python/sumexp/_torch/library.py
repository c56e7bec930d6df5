"""Each Operation as a torch.library operator, `torch.ops.sumexp.<name>`, for tracing and tensor subclasses."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sumexp import _core
from sumexp import _torch_private as private
from sumexp._table import Role
from sumexp._torch import autograd, batching
from sumexp._torch.inference import check, empty_results
from sumexp._torch.operation import Arguments, Operation, as_tuple, tensor_places

_LIBRARY = torch.library.Library("sumexp", "DEF")
_SCHEMAS = {
    Role.AXES: "int[]?",
    Role.AXIS: "int",
    Role.INT: "SymInt",
    Role.INTS: "SymInt[]",
    Role.FLOAT: "float?",
    Role.BOOL: "bool",
    Role.STR: "str",
    Role.DTYPE: "ScalarType?",
    Role.WINDOW: "SymInt[]?",
}


class _Field(NamedTuple):
    """An argument of an operator. It holds a parameter's value, or if that is of the wrong kind, `unused`."""

    declaration: str
    parameter: int
    holds_tensor: bool | None  # None for any value
    unused: Any = None


def _fields(operation: Operation, reads_host: bool) -> list[_Field]:
    """A schema has no unions, so each array parameter that may be a number has a twin for that.

    An overload that `reads_host` also has a tensor twin for each number. That is how a compiled call takes any float.
    Twins follow the parameters of their revision, and later revisions have defaults, so that saved programs still run.
    """
    fields = []
    for i, parameter in enumerate(operation.definition.parameters):
        name, revision, role = parameter.name, parameter.revision, parameter.role
        own = f"{_SCHEMAS.get(role, 'Tensor?')} {name}" + (f"={parameter.default!r}" if revision > 1 else "")
        absent = "=None" if revision > 1 else ""
        if role in (Role.PER_ROW, Role.BROADCAST):
            fields += [
                (revision, 0, _Field(own, i, True)),
                (revision, 1, _Field(f"Scalar? {name}_number{absent}", i, False)),
            ]
        elif role in (Role.FLOAT, Role.INT) and reads_host:
            fields += [
                (revision, 0, _Field(own, i, False, 0)),
                (revision, 2, _Field(f"Tensor? {name}_tensor{absent}", i, True)),
            ]
        else:
            fields.append((revision, 0, _Field(own, i, None)))
    return [field for *_, field in sorted(fields, key=lambda each: each[:2])]


class Operator:
    """The overload `host_scalars` reads 0-d tensors on the CPU as numbers, and so stays out of compiled CUDA graphs."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self._overloads = self._define("default", False), self._define("host_scalars", True)
        self._recorded = autograd.recorded(operation, self._below_autograd)

    def __call__(self, *values: Any) -> Any:
        a = self.operation.arguments(values)
        flat = [
            self._with_free_float(a, value, role)
            for value, role in zip(a, self.operation.parameters.values(), strict=True)
        ]
        tensors = [value for value in flat if isinstance(value, Tensor)]
        reads_host = any(i not in self.operation.arrays for i in tensor_places(*map(type, flat))) or (
            any(x.is_cuda for x in tensors) and any(x.is_cpu for x in tensors)
        )
        overload, fields = self._overloads[reads_host]
        result = overload(
            *[flat[i] if holds in (None, isinstance(flat[i], Tensor)) else unused for _, i, holds, unused in fields]
        )
        if not self.operation.has_several_results:
            return result
        return result[0] if len(result) == 1 else tuple(result)

    def _with_free_float(self, a: Arguments, value: Any, role: Role) -> Any:
        """A value as the schema has it. The compiler keeps a float symbolic only through arithmetic with a tensor."""
        if isinstance(value, torch.SymFloat) and (role is Role.FLOAT or private.is_float_input(value)):
            one: Any = torch.ones((), dtype=torch.float64, device="cpu")
            return (one * value).to(self.operation.dtype_of_number(a))
        if role in (Role.AXES, Role.INTS) and value is not None and not isinstance(value, Sequence):
            return [value]
        return value

    def _define(self, overload: str, reads_host: bool) -> tuple[Any, list[_Field]]:
        name = self.operation.name if overload == "default" else f"{self.operation.name}.{overload}"
        returns = "Tensor[]" if self.operation.has_several_results else "Tensor"
        fields = _fields(self.operation, reads_host)
        tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.cudagraph_unsafe] * reads_host]
        _LIBRARY.define(f"{name}({', '.join(field.declaration for field in fields)}) -> {returns}", tags=tags)
        defined = getattr(getattr(torch.ops.sumexp, self.operation.name), overload)
        on_flat = functools.partial(functools.partial, self._on_flat, fields)
        _LIBRARY.impl(name, on_flat(self._run), "CompositeExplicitAutograd")
        _LIBRARY.impl(name, on_flat(self._differentiate), "Autograd")
        torch.library.register_fake(defined, on_flat(self._fake), lib=_LIBRARY)
        torch.library.register_vmap(defined, functools.partial(self._batched, fields), lib=_LIBRARY)
        return defined, fields

    def _join(self, fields: Sequence[_Field], flat: Sequence[Any], defaults: Sequence[Any]) -> Arguments:
        """A twin comes later than its parameter, and so replaces it. The dispatcher leaves out trailing defaults."""
        values = list(defaults)
        for field, value in zip(fields, flat, strict=False):
            if value is not None or field.holds_tensor is None:
                values[field.parameter] = value
        return self.operation.arguments(values)

    def _returned(self, result: Any) -> Any:
        return list(as_tuple(result)) if self.operation.has_several_results else result

    def _on_flat(self, fields: Sequence[_Field], function: Any, *flat: Any) -> Any:
        return self._returned(function(self._join(fields, flat, self.operation.defaults)))

    def _run(self, a: Arguments) -> Any:
        return _core.execute(self.operation.name, a)

    def _fake(self, a: Arguments) -> Any:
        check(self.operation, a)
        results = empty_results(self.operation, a)
        return results if self.operation.has_several_results else results[0]

    def _batched(self, fields: Sequence[_Field], info: Any, in_dims: Sequence[Any], *flat: Any) -> tuple[Any, int]:
        a = self._join(fields, flat, self.operation.defaults)
        dims = self._join(fields, in_dims, [None] * len(a))
        result = batching.run_batched(self.operation, self, a, dims, info.batch_size, can_nest=False)
        return self._returned(result), 0

    def _differentiate(self, a: Arguments) -> Any:
        """A saved program meets transforms here, where torch.library's own autograd drops tangents or raises."""
        is_recorded = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in a)
        if private.is_forward_mode() or (is_recorded and private.is_differentiating_or_batching()):
            check(self.operation, a)
            return self.operation.composed(a)
        return self._recorded(a) if is_recorded else self._below_autograd(None, a, ())

    def _below_autograd(self, ctx: Any, a: Arguments, needed: Collection[str]) -> Any:
        with private.below_autograd():
            return self(*a)
