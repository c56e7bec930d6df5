"""One rank of test_sharded.py, run with DEVICE RANK RANKS STORE. It compares with the unsharded float64 result."""

import datetime
import itertools
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import sumexp as sx
from sumexp._testing import forced_plan

DEVICE, RANK, RANKS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
CLASSES = 203
CUTS = {
    1: [(0, CLASSES)],
    2: [(0, 130, CLASSES), (0, 0, CLASSES)],
    3: [(0, 7, 150, CLASSES), (0, 90, CLASSES, CLASSES)],
}
LOSSES = [
    ("cross_entropy", {}),
    ("cross_entropy", {"reduction": "none", "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 6.0}),
    ("cross_entropy", {"normalizer": 5, "temperature": 0.7}),
    ("token_logprobs", {}),
    ("token_logprobs", {"return_entropy": True, "temperature": 1.3}),
]


def leaf(tensor):
    return tensor.detach().clone().requires_grad_()


def make_head():
    hidden, weight, bias = (leaf(torch.randn(shape).double()) for shape in ((3, 20, 8), (CLASSES, 8), (CLASSES,)))
    return hidden, weight, bias, torch.randint(CLASSES, (3, 20)).masked_fill(torch.rand(3, 20) < 0.2, -100)


def values_and_gradients(result, inputs):
    results = result if isinstance(result, tuple) else (result,)
    return results, torch.autograd.grad(sum(each.sin().sum() for each in results), inputs)


def check_group(own, name, options):
    hidden, weight, bias, target = make_head()
    logits = F.linear(hidden, weight, bias)
    values, gradients = values_and_gradients(
        getattr(sx, name)(logits, target, **options), (logits, hidden, weight, bias)
    )

    mine = leaf(logits[..., own])
    found = values_and_gradients(getattr(sx, name)(mine, target, group=dist.group.WORLD, **options), mine)
    torch.testing.assert_close(found, (values, (gradients[0][..., own],)))

    for workspace in (10**9, 20_000):
        mine = hidden, leaf(weight[own]), leaf(bias[own])
        result = getattr(sx, f"linear_{name}")(
            *mine[:2], target, bias=mine[2], group=dist.group.WORLD, workspace_bytes=workspace, **options
        )
        expected = values, (gradients[1], gradients[2][own], gradients[3][own])
        torch.testing.assert_close(values_and_gradients(result, mine), expected)


def check_masks_and_several_targets(own):
    hidden, weight, _, target = make_head()
    logits, several = leaf(F.linear(hidden, weight)), torch.stack([target, target.flip(1), target], -1)
    mask = (torch.rand(20, CLASSES) < 0.5).scatter(1, target.T.clamp(min=0), True)
    for loss, given, options in (
        (sx.cross_entropy, target, {"label_smoothing": 0.1}),
        (sx.token_logprobs, several[..., ::2], {"return_entropy": True}),
    ):
        values, (gradient,) = values_and_gradients(loss(logits, given, mask=mask, **options), logits)
        mine = leaf(logits[..., own])
        found = loss(mine, given, mask=mask[:, own], group=dist.group.WORLD, **options)
        torch.testing.assert_close(values_and_gradients(found, mine), (values, (gradient[..., own],)))

    values, gradients = values_and_gradients(sx.linear_token_logprobs(hidden, weight, several), (hidden, weight))
    mine = hidden, leaf(weight[own])
    found = sx.linear_token_logprobs(*mine, several, group=dist.group.WORLD, workspace_bytes=20_000)
    torch.testing.assert_close(values_and_gradients(found, mine), (values, (gradients[0], gradients[1][own])))


def check_against_pytorch(own):
    logits, weights = torch.randn(4, CLASSES, 5).double(), torch.rand(CLASSES).double()
    indices, probabilities = torch.randint(CLASSES, (4, 5)), torch.randn_like(logits).softmax(1)
    for target, mine in ((indices, indices), (probabilities, probabilities[:, own])):
        found = sx.cross_entropy(logits[:, own], mine, 1, class_weight=weights, group=dist.group.WORLD)
        torch.testing.assert_close(found, F.cross_entropy(logits, target, weights))


def check_heads_in_bfloat16(own):
    """On the fused kernels where there are any, in every kind of plan."""
    hidden, weight, teacher = (leaf((torch.randn(size, 16) / 2).bfloat16()) for size in (600, CLASSES, CLASSES))
    target, temperature = torch.randint(CLASSES, (600,)), leaf(torch.tensor(0.7))
    target[100:250] = -100
    calls = [
        lambda h, w, _, t, **more: sx.linear_cross_entropy(h, w, target, temperature=t, **more),
        lambda h, w, _, t, **more: sx.linear_token_logprobs(h, w, target, temperature=t, return_entropy=True, **more),
        *(
            lambda h, w, v, t, beta=beta, **more: (
                t * sx.linear_distillation_loss(h, w, h.flip(0), v, beta=beta, keep=target >= 0, **more)
            )
            for beta in (0, 0.4, 1)
        ),
    ]
    for call, workspace in itertools.product(calls, (10**9, 100_000, 20_000)):
        wide = leaf(hidden.double()), leaf(weight.double()), temperature
        values, exact = values_and_gradients(call(*wide[:2], teacher.double(), temperature), wide)
        mine = hidden, leaf(weight[own]), temperature
        with forced_plan(as_large=True):
            result = call(*mine[:2], teacher[own], temperature, group=dist.group.WORLD, workspace_bytes=workspace)
            found, gradients = values_and_gradients(result, mine)
        torch.testing.assert_close(found, values, check_dtype=False, rtol=2e-4, atol=1e-5)
        for got, want, whole in zip(gradients, (exact[0], exact[1][own], exact[2]), exact, strict=True):
            assert (got - want).norm() < 0.01 * whole.norm()


def check_a_teachers_head_on_a_mesh(mesh):
    (hidden, weight, bias, _), (*teacher, teacher_bias, _) = make_head(), make_head()

    def loss(place):
        mine = hidden, place(weight.detach()).requires_grad_()
        biases = {"bias": place(bias.detach()), "teacher_bias": place(teacher_bias)}
        result = sx.linear_distillation_loss(*mine, teacher[0], place(teacher[1]), beta=0.5, **biases)
        return [x.full_tensor() if isinstance(x, DTensor) else x for x in (result, *torch.autograd.grad(result, mine))]

    torch.testing.assert_close(loss(lambda x: distribute_tensor(x.detach(), mesh, [Shard(0)])), loss(torch.clone))


def check_bad_input(own):
    hidden, weight, _, target = make_head()
    target[-1, -1] = CLASSES
    shared = {"group": dist.group.WORLD, "reduction": "none"}
    for call in (
        lambda: sx.cross_entropy(F.linear(hidden, weight[own]), target, **shared),
        lambda: sx.linear_cross_entropy(hidden, weight[own], target, workspace_bytes=20_000, **shared),
    ):
        if DEVICE == "cuda":
            assert call().isnan().nonzero().tolist() == [[2, 19]]
            continue
        with pytest.raises(IndexError, match=f"target {CLASSES}"):
            call()
    if RANKS > 1:
        with pytest.raises(ValueError, match="must have the same rows"):
            sx.cross_entropy(torch.zeros(RANK + 1, 4), torch.zeros(RANK + 1, dtype=torch.long), **shared)
        with pytest.raises(ValueError, match="must have the same targets"):
            sx.linear_cross_entropy(hidden, weight[own], torch.full_like(target, RANK), **shared)
        target[-1, -1], target[0, :2] = 0, torch.tensor([-100, 5])
        with pytest.raises(ValueError, match="must have the same targets"):
            sx.linear_cross_entropy(hidden, weight[own], target.roll(RANK), **shared)
        with pytest.raises(ValueError, match="must have the same hidden states of the teacher"):
            sx.linear_distillation_loss(hidden, weight[own], hidden + RANK, weight[own], **shared)
        mine = hidden.detach().clone()
        mine[0, 0] = RANK  # an ignored token's state does not matter, and nor does rounding
        sx.linear_cross_entropy(mine * (1 + RANK * 1e-9), weight[own], target, **shared)
        mine[0, 1] = mine[0, 1].roll(RANK)
        for states in (mine, mine.bfloat16().index_fill(-1, torch.tensor(0), 3000)):
            with pytest.raises(ValueError, match="must have the same hidden states"):
                sx.linear_cross_entropy(states, weight[own], target, **shared)


def check_dtensor(mesh, name, options):
    hidden, weight, bias, target = make_head()
    logits = F.linear(hidden, weight, bias)
    values, gradients = values_and_gradients(
        getattr(sx, name)(logits, target, **options), (logits, hidden, weight, bias)
    )

    def spread(tensor, placement):
        return distribute_tensor(tensor.detach(), mesh, [placement]).requires_grad_()

    def whole(found):
        assert all(isinstance(each, DTensor) for each in found[0])
        return tuple(tuple(x.full_tensor() if isinstance(x, DTensor) else x for x in part) for part in found)

    for placement in (Shard(2), Shard(0)):
        mine = spread(logits, placement)
        found = values_and_gradients(getattr(sx, name)(mine, target, **options), mine)
        torch.testing.assert_close(whole(found), (values, gradients[:1]))
    if RANKS > 1:
        with pytest.raises(ValueError, match="must have the same targets"):
            getattr(sx, f"linear_{name}")(hidden, spread(weight, Shard(0)), torch.full_like(target, RANK))
        with pytest.raises(ValueError, match="must have the same targets"):
            getattr(sx, name)(spread(logits, Shard(2)), target.roll(RANK))
    for shared in (hidden, spread(hidden, Replicate())):
        mine = shared, spread(weight, Shard(0)), spread(bias, Shard(0))
        result = getattr(sx, f"linear_{name}")(*mine[:2], target, bias=mine[2], **options)
        torch.testing.assert_close(whole(values_and_gradients(result, mine)), (values, gradients[1:]))


def check_distillation(cut, group):
    """`cut` gives this rank's part of a tensor, and `group` goes with it."""
    logits, teacher = leaf(torch.randn(3, CLASSES, 20).double()), torch.randn(3, CLASSES, 20).double()
    keep = torch.rand(3, 20) < 0.7
    teacher[:, 5], teacher.mT[~keep] = -torch.inf, torch.nan
    for options in (
        {"keep": keep, "temperature": 2.0},
        {"keep": keep, "beta": 0.3, "reduction": "none", "softcap": 3.0},
        {"keep": keep, "beta": 0.9, "normalizer": 7},
        {"beta": 1, "teacher_softcap": 2.0},
    ):
        given = teacher if "keep" in options else teacher.nan_to_num()
        (value,), (gradient,) = values_and_gradients(sx.distillation_loss(logits, given, 1, **options), logits)
        mine = leaf(cut(logits.detach()))
        (found,), (own,) = values_and_gradients(sx.distillation_loss(mine, cut(given), 1, group=group, **options), mine)
        expected = cut(gradient)
        if group is None:
            found, own, expected = found.full_tensor(), own.full_tensor(), gradient
        torch.testing.assert_close((found, own), (value, expected))
    if RANKS > 1:
        with pytest.raises(ValueError, match="must have the same keep"):
            sx.distillation_loss(cut(teacher), cut(teacher), 1, keep=keep.roll(RANK), group=group)


def check_meshes():
    torch.set_default_device("cpu")
    mesh = init_device_mesh(DEVICE, (RANKS,))
    torch.set_default_device(DEVICE)
    for loss in LOSSES[::2]:
        check_dtensor(mesh, *loss)
    for placement in (Shard(1), Shard(2)):
        check_distillation(lambda x, placement=placement: distribute_tensor(x, mesh, [placement]), None)
    check_a_teachers_head_on_a_mesh(mesh)


def main():
    shares_a_gpu = DEVICE == "cuda" and RANKS > 1  # which NCCL does not allow, and a DTensor needs NCCL there
    backend, patience = "nccl" if DEVICE == "cuda" and not shares_a_gpu else "gloo", datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{sys.argv[4]}", patience, world_size=RANKS, rank=RANK)
    torch.set_default_device(DEVICE)
    torch.manual_seed(0)
    for cuts in CUTS[RANKS]:
        own = slice(*list(itertools.pairwise(cuts))[RANK])
        check_bad_input(own)
        for loss in LOSSES:
            check_group(own, *loss)
        check_against_pytorch(own)
        check_masks_and_several_targets(own)
        check_heads_in_bfloat16(own)
        check_distillation(lambda x, own=own: x[:, own], dist.group.WORLD)
    if not shares_a_gpu:
        check_meshes()
    dist.barrier()  # no rank closes its connections while another still uses them
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
