"""Any operation on DTensors. Rows stay on the ranks that hold them, and every other sharding is gathered first."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from sumexp._table import Role
from sumexp._torch.formulas import reduced_dims
from sumexp._torch.fully_sharded import gather_parameters
from sumexp._torch.inference import check, empty_results
from sumexp._torch.operation import Arguments, Operation, as_tuple


def mesh_of(operation: Operation, a: Arguments) -> Any:
    """None if there is no DTensor."""
    meshes = [x.device_mesh for x in a if isinstance(x, DTensor)]
    if any(mesh != meshes[0] for mesh in meshes):
        raise ValueError(f"{operation.name}: its DTensors lie on different meshes: {meshes}")
    return meshes[0] if meshes else None


def local_part(value: Any, mesh: Any, wanted: Sequence[Placement], of_gradient: Any = None) -> Any:
    """A plain tensor counts as replicated."""
    if not isinstance(value, Tensor):
        return value
    if not isinstance(value, DTensor):
        if all(each.is_replicate() for each in (of_gradient if value.requires_grad and of_gradient else wanted)):
            return value
        value = DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim)
    return value.redistribute(mesh, wanted).to_local(grad_placements=of_gradient)


def run(operation: Operation, a: Arguments) -> Any:
    a = gather_parameters(operation, a)
    if (mesh := mesh_of(operation, a)) is None:
        return operation(*a)
    check(operation, a)
    rows = _Rows(operation, a, mesh)

    def local(value: Any, role: Role) -> Any:
        wanted = rows.placements(value.shape, role) if isinstance(value, Tensor) else []
        # An operand that all rows share gets a part of its gradient from each rank.
        of_gradient = [
            Partial() if d is not None and p.is_replicate() else p for d, p in zip(rows.split, wanted, strict=False)
        ]
        return local_part(value, mesh, wanted, of_gradient)

    result = operation(*map(local, a, operation.parameters.values()))
    described = (
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if isinstance(x, Tensor) else x
        for x in a
    )
    results = [
        DTensor.from_local(own, mesh, rows.placements(whole.shape), shape=whole.shape, stride=whole.stride())
        for own, whole in zip(as_tuple(result), empty_results(operation, operation.arguments(described)), strict=True)
    ]
    return results[0] if isinstance(result, Tensor) else tuple(results)


class _Rows:
    """How the rows of a call are spread over a mesh."""

    def __init__(self, operation: Operation, a: Arguments, mesh: Any) -> None:
        lead = getattr(a, operation.lead) if operation.lead and operation.batches_as_rows(a) else None
        self.split: list[int | None] = [None] * mesh.ndim  # the dimension that each of the mesh's divides
        if not isinstance(lead, DTensor):
            return
        self.shape, self.axes = lead.shape, reduced_dims(a.axis, lead.dim())
        counts_queries = getattr(a, "causal", False) or getattr(a, "window", None) is not None
        whole = [*self.axes, lead.dim() - 2] if counts_queries else self.axes
        for i, placement in enumerate(lead.placements):
            if type(placement) is Shard and placement.dim % lead.dim() not in whole:
                self.split[i] = placement.dim % lead.dim()

    def placements(self, shape: Sequence[int], role: Role = Role.ARRAY) -> list[Placement]:
        dims = (None if dim is None or role is Role.SHARED else self._own_dim(dim, shape, role) for dim in self.split)
        return [Replicate() if dim is None else Shard(dim) for dim in dims]

    def _own_dim(self, dim: int, shape: Sequence[int], role: Role) -> int | None:
        """Where an array has this dimension of the rows. None if it broadcasts along it."""
        missing = len(self.shape) - len(shape)
        own = dim - (missing if role is Role.BROADCAST or missing == 0 else sum(axis < dim for axis in self.axes))
        return own if 0 <= own < len(shape) and shape[own] == self.shape[dim] else None
