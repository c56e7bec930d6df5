"""Each Operation as a torch.library operator, `torch.ops.sumexp.<name>`, for tracing and tensor subclasses."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from sumexp import _core
from sumexp import _torch_private as private
from sumexp._torch import autograd, batching
from sumexp._torch.checks import check
from sumexp._torch.operation import Arguments, Operation, Role, as_tuple

_LIBRARY = torch.library.Library("sumexp", "DEF")


class Operator:
    """A schema has no unions, so each array parameter that may be a number has a twin for that at the end.

    The overload `host_scalars` reads 0-d tensors on the CPU as numbers, and so stays out of compiled CUDA graphs. After
    those twins it has a tensor twin for each number parameter. That is how a compiled call takes any float.
    """

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        names, roles = list(operation.parameters), list(operation.parameters.values())
        self.number_twins = [i for i, role in enumerate(roles) if role in (Role.NUMBERS, Role.BROADCAST)]
        self.tensor_twins = [i for i, role in enumerate(roles) if role in (Role.FLOAT, Role.INT)]
        declared = [f"{role.schema} {name}" for name, role in operation.parameters.items()]
        declared += [f"Scalar? {names[i]}_number" for i in self.number_twins]
        self.default = self._define("default", declared)
        declared += [f"Tensor? {names[i]}_tensor" for i in self.tensor_twins]
        self.host_scalars = self._define("host_scalars", declared, torch.Tag.cudagraph_unsafe)
        self._recorded = autograd.recorded(operation, self._below_autograd)

    def __call__(self, *values: Any) -> Any:
        a = self.operation.arguments(values)
        flat = [
            self._with_free_float(a, value, role)
            for value, role in zip(a, self.operation.parameters.values(), strict=True)
        ]
        tensors = [value for value in flat if isinstance(value, Tensor)]
        reads_host = any(isinstance(flat[i], Tensor) for i in self.tensor_twins) or (
            any(x.is_cuda for x in tensors) and any(x.is_cpu for x in tensors)
        )
        for i in self.number_twins:
            is_number = not isinstance(flat[i], Tensor)
            flat.append(flat[i] if is_number else None)
            flat[i] = None if is_number else flat[i]
        for i in self.tensor_twins if reads_host else ():
            is_tensor = isinstance(flat[i], Tensor)
            flat.append(flat[i] if is_tensor else None)
            flat[i] = 0 if is_tensor else flat[i]
        result = (self.host_scalars if reads_host else self.default)(*flat)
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

    def _define(self, overload: str, declared: Sequence[str], *tags: torch.Tag) -> Any:
        name = self.operation.name if overload == "default" else f"{self.operation.name}.{overload}"
        returns = "Tensor[]" if self.operation.has_several_results else "Tensor"
        _LIBRARY.define(f"{name}({', '.join(declared)}) -> {returns}", tags=[torch.Tag.pt2_compliant_tag, *tags])
        defined = getattr(getattr(torch.ops.sumexp, self.operation.name), overload)
        _LIBRARY.impl(name, functools.partial(self._on_flat, self._run), "CompositeExplicitAutograd")
        _LIBRARY.impl(name, functools.partial(self._on_flat, self._differentiate), "Autograd")
        torch.library.register_fake(defined, functools.partial(self._on_flat, self._fake), lib=_LIBRARY)
        torch.library.register_vmap(defined, self._batched, lib=_LIBRARY)
        return defined

    def _join(self, flat: Sequence[Any]) -> Arguments:
        count = len(self.operation.parameters)
        values = list(flat[:count])
        for i, twin in zip(self.number_twins + self.tensor_twins, flat[count:], strict=False):
            values[i] = values[i] if twin is None else twin
        return self.operation.arguments(values)

    def _returned(self, result: Any) -> Any:
        return list(as_tuple(result)) if self.operation.has_several_results else result

    def _on_flat(self, function: Any, *flat: Any) -> Any:
        return self._returned(function(self._join(flat)))

    def _run(self, a: Arguments) -> Any:
        return _core.run_kernel(self.operation.name, (*a, None) if self.operation.takes_out else a)

    def _fake(self, a: Arguments) -> Any:
        if any(isinstance(value, Tensor) and value.is_meta for value in a):  # no kernel will follow
            check(self.operation, a)
        return self.operation.empty(a)

    def _batched(self, info: Any, in_dims: Sequence[Any], *flat: Any) -> tuple[Any, int]:
        result = batching.run_batched(self.operation, self, self._join(flat), in_dims, info.batch_size, can_nest=False)
        return self._returned(result), 0

    def _differentiate(self, a: Arguments) -> Any:
        """A saved program meets transforms here, where torch.library's own autograd drops tangents or raises."""
        is_recorded = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in a)
        if private.is_forward_mode() or (is_recorded and private.is_differentiating_or_batching()):
            check(self.operation, a)
            return self.operation.composed(a)
        return self._recorded(*a) if is_recorded else self._below_autograd(None, a, ())

    def _below_autograd(self, ctx: Any, a: Arguments, needed: Collection[str]) -> Any:
        with private.below_autograd():
            return self(*a)
