"""The rule for torch.vmap."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sumexp._table import Role
from sumexp._torch.formulas import reduced_dims
from sumexp._torch.operation import Arguments, Operation


def run_batched(
    operation: Operation,
    run: Callable[..., Any],
    a: Arguments,
    in_dims: Sequence[Any],
    size: int,
    can_nest: bool = True,
) -> Any:
    """Runs `size` calls, with each argument batched along its entry in `in_dims`. The results have the batch first.

    Within PyTorch's dispatcher, a second vmap cannot nest in the first.
    """
    dims = [dim if isinstance(value, Tensor) else None for value, dim in zip(a, in_dims, strict=False)]
    roles = list(operation.parameters.values())
    if operation.lead is not None and operation.batches_as_rows(a):
        rank = getattr(a, operation.lead).dim() - (dims[a._fields.index(operation.lead)] is not None)
        if rank > 0 and all(dim is None for dim, role in zip(dims, roles, strict=True) if role is Role.SHARED):
            axes = [axis + 1 for axis in reduced_dims(a.axis, rank)]
            return run(*(_widened(*each, size, rank + 1, axes) for each in zip(a, roles, dims, strict=True)))
    if can_nest:
        return torch.vmap(lambda *values: operation.composed(operation.arguments(values)), tuple(dims))(*a)
    calls = [
        run(*(x if dim is None else x.select(dim, i) for x, dim in zip(a, dims, strict=True))) for i in range(size)
    ]
    return torch.stack(calls) if isinstance(calls[0], Tensor) else tuple(map(torch.stack, zip(*calls, strict=True)))


def _widened(value: Any, role: Role, dim: int | None, size: int, rank: int, axes: list[int]) -> Any:
    """The argument of one row operation over the whole batch."""
    if role in (Role.AXES, Role.AXIS):
        return axes if role is Role.AXES else axes[0]
    if not isinstance(value, Tensor) or role is Role.SHARED:
        return value
    if dim is None:
        is_shared = role is Role.BROADCAST or (role is Role.PER_ROW and value.dim() == 0)
        return value if is_shared else value.expand(size, *value.shape)
    value = value.movedim(dim, 0)
    if role is Role.BROADCAST:
        return value[(slice(None), *[None] * (rank - value.dim()))]
    if role is Role.PER_ROW and value.dim() == 1:
        return value[(slice(None), *[None] * (rank - len(axes) - 1))]
    return value
