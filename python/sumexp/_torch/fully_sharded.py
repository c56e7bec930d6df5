"""Parameters that FSDP2 shards for data parallelism. A call that is given one outside its module gathers it."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from sumexp import _torch_private as private
from sumexp._torch.operation import Arguments, Operation


def gather_parameters(operation: Operation, a: Arguments) -> Arguments:
    """Where other DTensors span the same mesh, they describe one global batch, and nothing needs doing."""
    managed = {i: found for i, x in enumerate(a) if isinstance(x, DTensor) and (found := _managed_source(x))}
    meshes = [x.device_mesh for i, x in enumerate(a) if isinstance(x, DTensor) and i not in managed]
    return operation.arguments(
        _gathered(x, managed[i]) if i in managed and x.device_mesh not in meshes else x for i, x in enumerate(a)
    )


def _managed_source(tensor: Tensor) -> private.FullyShardedParameter | None:
    """The parameter that this is, or that it was cast, scaled or transposed from."""
    node: Any = tensor.grad_fn
    while node is not None and len(inputs := [each for each, _ in node.next_functions if each is not None]) == 1:
        node = inputs[0]
    source = getattr(node, "variable", tensor)
    return next((each for each in private.fully_sharded_parameters() if each.parameter is source), None)


def _gathered(tensor: DTensor, source: private.FullyShardedParameter) -> Tensor:
    """As the module's forward pass would see it. Its gradient is averaged over the ranks' batches, and scattered."""
    mesh, data_dims = tensor.device_mesh, source.mesh.ndim
    model_placements = list(tensor.placements[data_dims:])
    whole = tensor.redistribute(mesh, [Replicate()] * data_dims + model_placements)
    local: Tensor = whole.to_local(grad_placements=[Partial()] * data_dims + model_placements)
    if local.requires_grad:
        divisor = source.gradient_divisor or source.mesh.size()
        local.register_hook(lambda grad: grad / divisor)
    if tensor is source.parameter and tensor.is_floating_point():
        local = local.to(source.dtype or local.dtype)
    if not model_placements:
        return local
    model_mesh = mesh[(mesh.mesh_dim_names or ())[data_dims:]]
    return DTensor.from_local(local, model_mesh, model_placements, shape=tensor.shape, stride=tensor.stride())
