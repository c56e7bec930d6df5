import functools
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from torch.utils.checkpoint import checkpoint

import sumexp as sx
from arrays import generators, pick


def make_head(device, tokens=(5, 40), width=16, classes=131, dtype=torch.float64):
    hidden = torch.randn(*tokens, width, device=device)
    weight = torch.randn(classes, width, device=device) * 3 / max(width, 1) ** 0.5
    operands = [x.to(dtype).requires_grad_() for x in (hidden, weight, torch.randn(classes, device=device))]
    return operands, torch.randint(classes, tokens, device=device)


def stock(hidden, weight, bias, target):
    logits = F.linear(hidden, weight, bias)
    return F.cross_entropy(logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32)), target.flatten())


def fused(hidden, weight, bias, target, **options):
    return sx.linear_cross_entropy(hidden, weight, target, bias=bias, **options)


def gradient_error(loss, operands, target, scale=1.0):
    """The largest relative error of a gradient, against float64."""
    wide = [x.detach().double().requires_grad_() for x in operands]
    bias = [None] * (3 - len(operands))
    exact = torch.autograd.grad(stock(*wide, *bias, target) * scale, wide)
    found = torch.autograd.grad(loss(*operands, *bias, target) * scale, operands)
    return max(float((got - want).norm() / want.norm()) for got, want in zip(found, exact, strict=True))


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rng=generators)
def test_matches_the_loss_of_whole_logits(device, rng):
    torch.manual_seed(rng.integers(1000))
    tokens = pick(rng, ((), (1,), (0,), (300,), (3, 17), (2, 3, 4)))
    operands, target = make_head(device, tokens, pick(rng, (1, 8, 24)), pick(rng, (1, 7, 64, 131, 300)))
    hidden, weight, bias = (x.detach().requires_grad_(bool(rng.random() < 0.8)) for x in operands)
    bias = pick(rng, (bias, None))
    target[torch.rand(tokens, device=device) < pick(rng, (0, 0.3, 0.3, 1))] = -100
    per_token = torch.rand(tokens, device=device) + 0.5
    options = {"temperature": pick(rng, (1.0, 0.7, per_token)), "softcap": pick(rng, (None, 5.0))}
    if rng.random() < 0.6:
        name, reduction = "cross_entropy", pick(rng, ("mean", "mean", "sum", "none"))
        options |= {"reduction": reduction, "label_smoothing": pick(rng, (0, 0.1)), "z_loss": pick(rng, (0, 0.01))}
        if reduction == "mean":
            options["normalizer"] = pick(rng, (None, None, 7, torch.tensor(9, device=device)))
    else:
        name, options["return_entropy"] = "token_logprobs", bool(rng.random() < 0.5)

    workspace = pick(rng, (20_000, 100_000, 10**9))
    got = getattr(sx, f"linear_{name}")(hidden, weight, target, bias=bias, workspace_bytes=workspace, **options)
    want = getattr(sx, name)(F.linear(hidden, weight, bias), target, **options)
    torch.testing.assert_close(got, want, equal_nan=True)
    if learned := [x for x in (hidden, weight, bias) if x is not None and x.requires_grad]:
        grads = [torch.randn_like(each) for each in (got if isinstance(got, tuple) else (got,))]
        expected = torch.autograd.grad(want, learned, grads)
        for _ in range(2):  # the second finds nothing saved
            torch.testing.assert_close(torch.autograd.grad(got, learned, grads, retain_graph=True), expected)


@pytest.mark.parametrize(
    ("tokens", "classes", "plan"),
    [
        (768, 1001, r"chunks of \d+ tokens, summing the weight gradient$"),
        (4096, 1001, r"chunks of \d+ tokens, summing the weight gradient in float32$"),
        (1024, 20001, r"chunks of \d+ tokens and \d+ classes, summing the weight gradient$"),
        (4096, 1001, r".*, then chunks of \d+ tokens and \d+ classes, summing the weight gradient in float32$"),
    ],
)
def test_bfloat16_gradients_stay_accurate_over_many_chunks(device, tokens, classes, plan):
    operands, target = make_head(device, (tokens,), 64, classes, torch.bfloat16)

    def has_plan(workspace):
        explained = sx.explain(fused, *operands, target, workspace_bytes=workspace)
        return re.search(f"^linear head on .*: {plan}", explained, re.MULTILINE)

    workspace = next(filter(has_plan, (int(200_000 * 1.2**i) for i in range(30))))
    allowed = 1.6 * gradient_error(stock, operands[:2], target)
    for reduction in ("mean", "none"):
        chunked = functools.partial(fused, reduction=reduction, workspace_bytes=workspace)
        assert gradient_error(lambda *a, chunked=chunked: chunked(*a).mean(), operands[:2], target) <= allowed


@pytest.mark.parametrize("workspace", [10**9, 2_000_000, 300_000])
def test_float16_under_loss_scaling(device, workspace):
    operands, target = make_head(device, (4096,), 32, 1001, torch.float16)
    error = gradient_error(lambda *a: fused(*a, workspace_bytes=workspace), operands, target, scale=65536.0)
    assert error <= 1.6 * gradient_error(stock, operands, target, scale=65536.0)


def test_float16_with_every_target_ignored(device):
    operands, target = make_head(device, dtype=torch.float16)
    loss = fused(*operands, target.fill_(-100))
    assert loss.isnan()
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, operands))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    operands, target = make_head(device, (512,), 64, 1001, torch.float32)
    cast = torch.autocast(device, dtype)
    assert cast(fused)(*operands, target).dtype == torch.float32
    ours, theirs = (gradient_error(cast(loss), operands, target, scale=1024.0) for loss in (fused, stock))
    assert 1e-5 < ours <= 1.6 * theirs


@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_tied_weights_and_checkpointing(device, use_reentrant):
    (_, weight, bias), target = make_head(device)

    def gradients(loss):
        weight.grad = bias.grad = None
        arguments = F.embedding(target, weight)[:, :-1].tanh(), weight, bias, target[:, 1:]
        value = loss(*arguments) if use_reentrant is None else checkpoint(loss, *arguments, use_reentrant=use_reentrant)
        (value / 3).backward()
        return weight.grad, bias.grad

    torch.testing.assert_close(gradients(fused), gradients(stock))


def test_a_frozen_weight_costs_no_sum():
    (hidden, weight, _), target = make_head("cpu")
    assert "summing" not in sx.explain(fused, hidden, weight.detach(), None, target)


def test_second_derivatives_and_a_learned_temperature():
    (hidden, weight, _), target = make_head("cpu", (4,), 3, 5)
    inputs = hidden, weight, torch.tensor(0.8, dtype=torch.float64, requires_grad=True)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda h, w, t: fused(h, w, None, target, temperature=t), inputs, fast_mode=True)


@pytest.mark.parametrize(
    "loss",
    [
        fused,
        lambda *arguments: fused(*arguments, reduction="none").square().sum(),
        lambda h, w, b, t: sum(sx.linear_token_logprobs(h, w, t, bias=b, return_entropy=True)).sum(),
    ],
    ids=["mean", "none", "logprobs"],
)
def test_compiles_as_one_graph(device, loss):
    operands, target = make_head(device, dtype=torch.float32)
    values = [f(*operands, target) * 3 for f in (torch.compile(loss, backend="aot_eager", fullgraph=True), loss)]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value, operands) for value in values))


def test_a_weight_that_is_mapped_at_an_odd_address():
    (hidden, weight, _), target = make_head("cpu")
    odd = torch.frombuffer(bytearray(weight.nbytes + 1), dtype=weight.dtype, offset=1).view(weight.shape)
    odd.copy_(weight.detach()).requires_grad_()
    found, expected = (torch.autograd.grad(fused(hidden, each, None, target), (hidden, each)) for each in (odd, weight))
    assert all(map(torch.equal, found, expected))
    assert torch.equal(sx.softmax(weight.detach(), out=odd.detach()), sx.softmax(weight.detach()))


def test_other_kinds_of_array(device):
    operands, target = make_head("cpu")
    arrays = [x.detach().numpy() for x in (*operands, target)]
    expected = stock(*operands, target).item()
    assert isinstance(fused(*arrays), np.float64)
    assert fused(*arrays) == pytest.approx(expected)
    assert fused(*(sx.from_numpy(x).to_device(device) for x in arrays)).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight": np.ones((5, 3))}, ValueError, r"hidden of shape \(2, 4\) needs .* not \(5, 3\)"),
        ({"bias": np.ones(4)}, ValueError, r"bias has shape \(4,\), expected \(5,\)"),
        ({"target": [0, 1, 2]}, ValueError, r"target has shape \(3,\), expected \(2,\)"),
        ({"target": [0.0, 1.0]}, TypeError, "target must be class indices"),
        ({"target": [0, 5]}, IndexError, "target 5"),
        ({"temperature": 0}, ValueError, "temperature must be"),
        ({"normalizer": 2, "reduction": "sum"}, ValueError, "normalizer needs the mean"),
        ({"workspace_bytes": 0}, ValueError, "workspace_bytes must be positive"),
        ({"group": object()}, TypeError, "group needs PyTorch tensors"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match="^linear_cross_entropy: " + message):
        sx.linear_cross_entropy(**{"hidden": np.ones((2, 4)), "weight": np.ones((5, 4)), "target": [0, 1]} | changes)


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_memory_stays_within_the_workspace(reduction):
    (hidden, weight, _), target = make_head("cuda", (32768,), 512, 50257, torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    loss = fused(hidden, weight, None, target, reduction=reduction, workspace_bytes=200_000_000)
    gradients = torch.autograd.grad(loss.sum(), (hidden, weight))
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 200e6 + 40e6
    assert all(gradient.isfinite().all() for gradient in gradients)
