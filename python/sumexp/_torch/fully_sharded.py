"""Parameters that FSDP2 shards for data parallelism. A call that is given one outside its module gathers it."""

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from sumexp import _torch_private as private
from sumexp._torch.operation import Arguments, Operation


def gather_parameters(operation: Operation, a: Arguments) -> Arguments:
    """Takes a DTensor on one of FSDP2's meshes for a parameter, or for something made from one.

    That is unless the call's input lies on the same mesh. Then they describe one global batch.
    """
    named = operation.lead or ("hidden" if "hidden" in operation.parameters else None)
    inputs = [getattr(a, named)] if named else [x for x in a if isinstance(x, Tensor) and x.dim() > 0]

    def gathered(x: object) -> object:
        if not isinstance(x, DTensor) or all(getattr(each, "device_mesh", None) == x.device_mesh for each in inputs):
            return x
        alike = [each for each in private.fully_sharded_parameters() if each.parameter.device_mesh == x.device_mesh]
        return _gathered(x, next((each for each in alike if each.parameter is x), alike[0])) if alike else x

    return operation.arguments(map(gathered, a))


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
