"""Each Operation as a torch.library operator, `torch.ops.sumexp.<name>`, for tracing and tensor subclasses."""

from collections.abc import Sequence
from typing import Any

import torch

from sumexp import _core
from sumexp._inputs import dtype_name
from sumexp._torch import autograd, batching
from sumexp._torch.operation import Arguments, Operation, Role, as_tuple

_LIBRARY = torch.library.Library("sumexp", "DEF")


class Operator:
    """A schema has no unions, so each array parameter that may be a number has a twin for that at the end."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        name, parameters = operation.name, operation.parameters
        self.twins = [i for i, role in enumerate(parameters.values()) if role in (Role.NUMBERS, Role.BROADCAST)]
        declared = [f"{role.schema} {parameter}" for parameter, role in parameters.items()]
        declared += [f"Scalar? {list(parameters)[i]}_number" for i in self.twins]
        returns = "Tensor[]" if operation.has_several_results else "Tensor"
        _LIBRARY.define(f"{name}({', '.join(declared)}) -> {returns}", tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, self._run, "CompositeExplicitAutograd")
        self.overload = getattr(torch.ops.sumexp, name).default
        torch.library.register_fake(self.overload, self._fake, lib=_LIBRARY)
        torch.library.register_vmap(self.overload, self._batched, lib=_LIBRARY)
        torch.library.register_autograd(self.overload, self._backward, setup_context=self._save, lib=_LIBRARY)

    def __call__(self, *values: Any) -> Any:
        result = self.overload(*self.flatten(values))
        if not self.operation.has_several_results:
            return result
        return result[0] if len(result) == 1 else tuple(result)

    def flatten(self, values: Sequence[Any]) -> list[Any]:
        """The kernel's arguments as the schema has them."""
        flat = list(values)
        for i, role in enumerate(self.operation.parameters.values()):
            if flat[i] is None:
                continue
            if role in (Role.AXES, Role.INTS) and not isinstance(flat[i], Sequence):
                flat[i] = [flat[i]]
            elif role is Role.DTYPE:
                flat[i] = getattr(torch, dtype_name(flat[i]))
        for i in self.twins:
            is_number = not isinstance(flat[i], torch.Tensor)
            flat.append(flat[i] if is_number else None)
            flat[i] = None if is_number else flat[i]
        return flat

    def _join(self, flat: Sequence[Any]) -> Arguments:
        count = len(self.operation.parameters)
        values = list(flat[:count])
        for i, number in zip(self.twins, flat[count:], strict=True):
            values[i] = values[i] if number is None else number
        return self.operation.arguments(values)

    def _returned(self, result: Any) -> Any:
        return list(as_tuple(result)) if self.operation.has_several_results else result

    def _run(self, *flat: Any) -> Any:
        out = (None,) if self.operation.takes_out else ()
        return self._returned(_core.run_kernel(self.operation.name, (*self._join(flat), *out)))

    def _fake(self, *flat: Any) -> Any:
        return self._returned(self.operation.empty(self._join(flat)))

    def _batched(self, info: Any, in_dims: Sequence[Any], *flat: Any) -> tuple[Any, int]:
        result = batching.run_batched(self.operation, self, self._join(flat), in_dims, info.batch_size)
        return self._returned(result), 0

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        autograd.save(ctx, self.operation, self._join(inputs), output, autograd.needed_by(ctx, self.operation))

    def _backward(self, ctx: Any, grads: Any) -> tuple[Any, ...]:
        return *autograd.backward(ctx, self.operation, as_tuple(grads)), *(None for _ in self.twins)
