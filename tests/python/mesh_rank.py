"""One rank of test_sharded.py, run with DEVICE RANK RANKS STORE: FSDP2's parameters, and row operations on DTensors."""

import copy
import datetime
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close

import sumexp as sx

DEVICE, RANK, RANKS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def check_two_small_batches(mesh):
    head = torch.nn.Linear(1, 2, bias=False)
    head.weight.data = torch.tensor([[1.0], [-1.0]])
    fully_shard(head, mesh=mesh)
    hidden, target = ([[1.0], [2.0]], [0, 1]) if RANK == 0 else ([[3.0], [4.0]], [1, 0])
    for weight in (head.weight, head.weight.detach().double(), F.normalize(head.weight)):
        loss = sx.linear_cross_entropy(torch.tensor(hidden), weight, torch.tensor(target))
        assert type(loss) is torch.Tensor
        assert loss.item() == pytest.approx(2.0725 if RANK == 0 else 3.0014, abs=1e-4)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(4, 8), torch.nn.Linear(8, 12 if RANKS == 4 else 11)

    def forward(self, x, target, use):
        return use(self.body(x), self.head, target)


USES = [
    lambda h, head, t: sx.linear_cross_entropy(h, head.weight, t, bias=head.bias),
    lambda h, head, t: -sx.linear_token_logprobs(h, (head.weight + head.weight) / 2, t, bias=head.bias).mean(),
]


def through_module(hidden, head, target):
    return F.cross_entropy(head(hidden), target)


def check_training(mesh, model_mesh=None, uses=USES, tolerance=None, **options):
    """Beside FSDP2's own gradients, over two steps of accumulation, with another batch on each rank."""
    torch.manual_seed(0)
    start = Model()

    def train(use):
        model = copy.deepcopy(start)
        if model_mesh is not None:
            parallelize_module(model.head, model_mesh, ColwiseParallel(output_layouts=Replicate()))
        for module in (model.head, model):
            fully_shard(module, mesh=mesh, **options)
        torch.manual_seed(RANK if model_mesh is None else mesh.get_local_rank())
        losses = []
        for _ in range(2):
            loss = model(torch.randn(5, 4), torch.randint(11, (5,)), use)
            loss.backward()
            losses.append(whole(loss).float())
        assert [x.grad.placements for x in model.parameters()] == [x.placements for x in model.parameters()]
        return losses, [whole(each.grad) for each in model.parameters()]

    expected = train(through_module)
    for use in uses:
        assert_close(train(use), expected, rtol=tolerance, atol=tolerance)


ROW_CALLS = [
    lambda x, y, bias, t: sx.softmax(x),
    lambda x, y, bias, t: sx.log_softmax(x, 1, bias=bias, temperature=t[:, :1]),
    lambda x, y, bias, t: sx.softmax(x, bias=bias, temperature=t, causal=True, lengths=3),
    lambda x, y, bias, t: sx.softmin(x, bias=y, mask=torch.arange(4) != 1),
    lambda x, y, bias, t: sx.logsumexp(x, (0, 2)),
    lambda x, y, bias, t: sx.logsumexp(x, 0, keepdims=True),
    lambda x, y, bias, t: sx.topk_softmax(x, 2, temperature=t)[0],
    lambda x, y, bias, t: sx.kl_divergence(x, y, temperature=t),
    lambda x, y, bias, t: sx.softmax_backward(y, x),
    lambda x, y, bias, t: sx.matmul(sx.add(x, bias), y.mT),
]


def check_rows(mesh):
    torch.manual_seed(0)
    inputs = [(torch.rand(shape).double() + 0.5).requires_grad_() for shape in ((5, 3, 4), (5, 3, 4), (3, 4), (5, 3))]

    def value_and_gradients(call, given):
        value = whole(call(*given))
        found = torch.autograd.grad(value.sin().sum(), given, allow_unused=True)
        return value, [whole(each) for each in found]

    for placement in (Shard(0), Shard(1), Shard(2), Replicate()):
        x, y = (
            distribute_tensor(each.detach(), mesh, [p]) for each, p in zip(inputs, (placement, Shard(0)), strict=False)
        )
        for call in ROW_CALLS:
            given = x.requires_grad_(), y.requires_grad_(), *inputs[2:]
            assert_close(value_and_gradients(call, given), value_and_gradients(call, inputs))
        assert sx.softmax(x).placements == (Replicate() if placement == Shard(2) else placement,)
    with pytest.raises(ValueError, match=r"softmax: bias of shape \(2,\) does not broadcast to \(5, 3, 4\)"):
        sx.softmax(x, bias=torch.zeros(2))


def main():
    backend, patience = "nccl" if DEVICE == "cuda" else "gloo", datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{sys.argv[4]}", patience, world_size=RANKS, rank=RANK)
    mesh = init_device_mesh(DEVICE, (RANKS,))
    square = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "model")) if RANKS == 4 else None
    torch.set_default_device(DEVICE)
    if square is not None:
        check_training(square)  # replicated along one dimension
        check_training(square["data"], square["model"])
    else:
        check_two_small_batches(mesh)
        unfused = [lambda h, head, t: sx.cross_entropy(sx.add(sx.matmul(head.weight, h.T).T, head.bias), t)]
        check_training(mesh, uses=USES + unfused)
        check_training(mesh, uses=USES[:1], tolerance=0.03, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        check_rows(mesh)
    dist.barrier()  # no rank closes its connections while another still uses them
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
