"""The losses over a vocabulary that is sharded across a torch.distributed group."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor, Replicate, Shard

from sumexp import _core
from sumexp._torch import autograd, routing
from sumexp._torch.batches import check_batches, gather
from sumexp._torch.distillation import DISTILLATION
from sumexp._torch.formulas import reduced_dims
from sumexp._torch.fully_sharded import gather_parameters
from sumexp._torch.inference import check
from sumexp._torch.linear_head import LinearLoss
from sumexp._torch.meshes import local_part, mesh_of
from sumexp._torch.operation import PLAIN_TYPES, Arguments, Operation, as_tuple


@dataclass(frozen=True)
class Vocabulary:
    """Where this rank's slice lies. The binding reads these fields too."""

    group: Any
    first: int
    size: int
    widest: int

    def gather(self, states: Tensor) -> Tensor:
        return gather(states, self.group)


class _ShardedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, vocabulary: Vocabulary, needed: Collection[str], *values: Any) -> Any:
        a = operation.arguments(values)
        ctx.operation, ctx.vocabulary = operation, vocabulary
        if isinstance(operation, LinearLoss):
            result = operation.forward(ctx, a, needed, vocabulary)
        elif operation is DISTILLATION:
            ctx.shard = {"state": _core.execute("distillation_loss_state", a, None, {"shard": vocabulary})[0]}
            result, _ = _core.execute(operation.name, a, None, ctx.shard)
        else:
            place = vocabulary.first, vocabulary.size
            state, _ = _core.execute(f"{operation.name}_state", a, None, {"shard": (*place, None)})
            ctx.shard = {"shard": (*place, vocabulary.gather(state))}
            result, _ = _core.execute(operation.name, a, None, ctx.shard)
        autograd.save(ctx, operation, a, result, needed)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        operation, grads = ctx.operation, autograd.given_grads(upstream)
        a, _, needed = autograd.restore(ctx, operation)
        if not grads:
            found = {}
        elif isinstance(operation, LinearLoss):
            found = operation.finish(ctx, a, grads, needed, ctx.vocabulary)
            if "hidden" in found:
                dist.all_reduce(found["hidden"], group=ctx.vocabulary.group)
        else:
            arguments = operation.backward_arguments(a, grads)
            found = {"logits": _core.execute(operation.backward_operation.name, arguments, None, ctx.shard)[0]}
        return None, None, None, *map(found.get, operation.parameters)


def _class_dims(operation: Operation, a: Arguments) -> dict[str, int]:
    """The arguments that are sharded, each with its dimension of classes. The first one leads."""
    if isinstance(operation, LinearLoss):
        return dict.fromkeys(("weight", "bias", "teacher_weight", "teacher_bias"), 0)
    dims = reduced_dims(a.axis, a.logits.dim())
    if len(dims) != 1 or (type(a.axis) is int and a.axis not in (dims[0], dims[0] - a.logits.dim())):
        check(operation, a)  # which names the fault
    found = {"logits": dims[0]}
    if operation is DISTILLATION:
        return found | {"teacher_logits": dims[0]}
    if isinstance(a.target, Tensor) and a.target.is_floating_point():
        found["target"] = dims[0]
    if isinstance(a.mask, Tensor) and (dim := dims[0] - a.logits.dim() + a.mask.dim()) >= 0 and a.mask.shape[dim] != 1:
        found["mask"] = dim
    return found


def _run(operation: Operation, a: Arguments, vocabulary: Vocabulary) -> Any:
    learned = zip(operation.parameters, a, strict=True)
    needed = [name for name, x in learned if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()]
    if others := [name for name in needed if name not in operation.definition.differentiates]:
        raise NotImplementedError(f"{operation.name}: over a sharded vocabulary, {others[0]} cannot have a gradient")
    return _ShardedLoss.apply(operation, vocabulary, needed, *a)  # type: ignore[no-untyped-call]


def _run_on_mesh(operation: Operation, a: Arguments, dims: dict[str, int], mesh: Any) -> Any:
    """Keeps the vocabulary sharded along one dimension of the mesh, and replicates everything else."""
    lead, lead_dim = next((getattr(a, name), dim) for name, dim in dims.items())
    placements = lead.placements if isinstance(lead, DTensor) else ()
    along = next((i for i, p in enumerate(placements) if type(p) is Shard and p.dim % lead.dim() == lead_dim), None)
    replicated = [Replicate()] * mesh.ndim

    def local(name: str, value: Any) -> Any:
        wanted = [Shard(dims[name]) if name in dims and i == along else Replicate() for i in range(mesh.ndim)]
        return local_part(value, mesh, wanted)

    own = operation.arguments(map(local, operation.parameters, a))
    if any(type(getattr(a, name, None)) in PLAIN_TYPES for name in ("target", "keep", "hidden", "teacher_hidden")):
        for group in mesh.get_all_groups():  # nothing says that a plain tensor is replicated
            check_batches(operation.name, group, own)
    if along is None:
        result = operation(*own)
    else:
        size = lead.shape[lead_dim]
        widest = -(-size // mesh.size(along))  # as torch.chunk cuts
        vocabulary = Vocabulary(mesh.get_group(along), min(mesh.get_local_rank(along) * widest, size), size, widest)
        result = _run(operation, own, vocabulary)
    results: Sequence[Tensor] = [DTensor.from_local(each, mesh, replicated) for each in as_tuple(result)]
    return results[0] if isinstance(result, Tensor) else tuple(results)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run(name: str, arguments: tuple[Any, ...], out: Any, group: Any) -> Any:
    if not isinstance(arguments[0], Tensor):
        raise TypeError(f"{name}: group needs PyTorch tensors, not a {type(arguments[0]).__name__}")
    return routing.dispatch(name, arguments, out, functools.partial(_run_sharded, group))


def _run_sharded(group: Any, operation: Operation, a: Arguments) -> Any:
    name, a = operation.name, gather_parameters(operation, a)
    dims = _class_dims(operation, a)
    if (mesh := mesh_of(operation, a)) is not None:
        if group is not None:
            raise ValueError(f"{name}: a DTensor brings its own group, so group must be None")
        return _run_on_mesh(operation, a, dims, mesh)
    if group is None:
        return operation(*a)
    lead, dim = next((getattr(a, name), dim) for name, dim in dims.items())
    sizes = check_batches(name, group, a, lead.shape[dim])
    return _run(operation, a, Vocabulary(group, sum(sizes[: dist.get_rank(group)]), sum(sizes), max(sizes)))
