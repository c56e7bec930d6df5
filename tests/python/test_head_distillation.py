import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings

import sumexp as sx
from arrays import generators, pick
from sumexp._testing import forced_plan
from test_head_work import error

BETAS = (0, 0.25, 1)


def make_heads(device, tokens, classes, dtype, widths=(16, 24)):
    heads = {}
    for prefix, width in zip(("", "teacher_"), widths, strict=True):
        heads[f"{prefix}hidden"] = torch.randn(*tokens, width, device=device).to(dtype)
        heads[f"{prefix}weight"] = (torch.randn(classes, width, device=device) * 2 / width**0.5).to(dtype)
    return heads


def on_logits(hidden, weight, teacher_hidden, teacher_weight, bias=None, teacher_bias=None, **options):
    logits = F.linear(hidden, weight, bias), F.linear(teacher_hidden, teacher_weight, teacher_bias)
    return sx.distillation_loss(*logits, **options)


def widened(given):
    return {key: x.detach().double().clone().requires_grad_(x.requires_grad) for key, x in given.items()}


@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rng=generators)
def test_matches_the_loss_of_whole_logits(device, rng):
    torch.manual_seed(rng.integers(1000))
    dtype = pick(rng, (torch.bfloat16, torch.bfloat16, torch.float16, torch.float32, torch.float64))
    is_gpu = device == "cuda"
    tokens = pick(rng, ((5,), (2, 65), (300,), *[(1500,)] * is_gpu))
    classes = pick(rng, (7, 192, 385, 1001, *[9001] * is_gpu))
    given = make_heads(device, tokens, classes, dtype, [pick(rng, (8, 64, 200, 72, 20)) for _ in range(2)])
    for name in ("bias", "teacher_bias"):
        if rng.random() < 0.4:
            given[name] = torch.randn(classes, device=device).to(dtype)
    if rng.random() < 0.5:
        given["temperature"] = torch.rand(pick(rng, ((), tokens)), device=device) + 0.5
    learned = [name for name in ("hidden", "weight", "bias", "temperature") if name in given and rng.random() < 0.7]
    for name in learned:
        given[name].requires_grad_()
    options = {
        "beta": pick(rng, BETAS),
        "softcap": pick(rng, (None, None, 5.0)),
        "teacher_softcap": pick(rng, (None, None, 7.0)),
        "keep": pick(rng, (None, torch.rand(tokens, device=device) < 0.4)),
        "reduction": pick(rng, ("mean", "sum", "none")),
    }
    if "temperature" not in given:
        options["temperature"] = pick(rng, (1.0, 2.0))
    wide = widened(given)
    if options["keep"] is not None:
        options["keep"].view(-1)[0] = True
        for name in ("hidden", "teacher_hidden"):
            given[name].data[~options["keep"]] = math.nan

    want = on_logits(**wide, **options)
    grad = torch.rand_like(want) + (64 if want.dim() == 0 else 1)
    size = math.prod(tokens) * classes
    workspace = pick(rng, (10**9, 10**9, max(2 * size, 100_000), max(size // 3, 100_000)))
    with forced_plan(as_large=bool(rng.random() < 0.6), portable=bool(rng.random() < 0.15)):
        got = sx.linear_distillation_loss(**given, **options, workspace_bytes=workspace)
        is_rounded = is_gpu and dtype.itemsize == 2 and 0 < options["beta"] < 1
        assert error(got, want.detach()) < (3e-4 if is_rounded else 1e-5)
        expected = torch.autograd.grad(want, [wide[name] for name in learned], grad) if learned else ()
        for _ in range(2 if learned else 0):  # the second finds nothing saved
            found = torch.autograd.grad(got, [given[name] for name in learned], grad.to(got), retain_graph=True)
            assert max(map(error, found, expected)) < (7e-3 if dtype.itemsize == 2 else 2e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_class_that_both_find_impossible(device, dtype):
    hidden = F.pad(torch.ones(1, 1, device=device, dtype=dtype), (0, 7)).requires_grad_()
    weights = (F.pad(hidden.new_tensor([[0], [lead], [-200]]), (0, 7)) for lead in (0, 2))
    loss = sx.linear_distillation_loss(hidden, next(weights), hidden, next(weights), beta=0.25)
    assert loss.item() == pytest.approx(0.0637164, abs=1e-6)
    assert torch.autograd.grad(loss, hidden)[0].isfinite().all()


def test_a_float16_reverse_kl_with_a_steep_gradient(device):
    hidden = torch.zeros(4096, 8, device=device, dtype=torch.float16, requires_grad=True)
    weight = torch.eye(2, 8).to(hidden)
    loss = sx.linear_distillation_loss(
        hidden, weight, hidden, weight, teacher_bias=weight.new_tensor([0, -1e4]), beta=1
    )
    assert torch.autograd.grad(loss, hidden)[0][0, :2].tolist() == pytest.approx([-0.6104, 0.6104], abs=1e-3)


@pytest.mark.parametrize("beta", BETAS)
def test_nearly_equal_heads_keep_their_relative_accuracy(device, beta):
    given = make_heads(device, (200,), 1001, torch.bfloat16)
    given |= {"teacher_hidden": given["hidden"], "teacher_weight": given["weight"].clone()}
    given["teacher_bias"] = torch.randn(1001, device=device) * 1e-3
    wide = widened(given | {"weight": given["weight"].requires_grad_()})
    found, exact = sx.linear_distillation_loss(**given, beta=beta), on_logits(**wide, beta=beta)
    assert found.item() == pytest.approx(exact.item(), rel=1e-3)
    assert error(torch.autograd.grad(found, given["weight"])[0], torch.autograd.grad(exact, wide["weight"])[0]) < 5e-3


@pytest.mark.parametrize("beta", BETAS)
def test_banned_classes(device, beta):
    given = make_heads(device, (40,), 600, torch.bfloat16)
    given["bias"] = given["teacher_bias"] = torch.zeros(600, device=device).masked_fill(
        torch.arange(600, device=device) < 400, -math.inf
    )
    wide = widened(given | {"hidden": given["hidden"].requires_grad_()})
    found, exact = sx.linear_distillation_loss(**given, beta=beta), on_logits(**wide, beta=beta)
    assert found.item() == pytest.approx(exact.item(), rel=3e-4)
    assert error(torch.autograd.grad(found, given["hidden"])[0], torch.autograd.grad(exact, wide["hidden"])[0]) < 5e-3


@pytest.mark.parametrize("beta", BETAS)
def test_second_derivatives_a_learned_temperature_and_a_teacher_without_gradient(beta):
    given = {key: x.requires_grad_() for key, x in make_heads("cpu", (4,), 5, torch.float64, (3, 2)).items()}
    keep, temperature = torch.tensor([True, False, True, True]), torch.tensor(0.8).double().requires_grad_()

    def loss(hidden, weight, temperature):
        options = {"hidden": hidden, "weight": weight, "temperature": temperature}
        return sx.linear_distillation_loss(**given | options, beta=beta, keep=keep)

    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(loss, (given["hidden"], given["weight"], temperature), fast_mode=True)
    loss(given["hidden"], given["weight"], 1.0).backward()
    assert given["teacher_hidden"].grad is given["teacher_weight"].grad is None


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_compiles_as_one_graph(device, reduction, dtype):
    given, keep = make_heads(device, (3, 20), 131, torch.float32), torch.rand(3, 20, device=device) < 0.5
    learned = [given[name].requires_grad_() for name in ("hidden", "weight")]

    def loss(**given):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            return sx.linear_distillation_loss(**given, beta=0.5, keep=keep, reduction=reduction).sum() * 3

    torch.compiler.reset()
    values = [f(**given) for f in (torch.compile(loss, backend="aot_eager", fullgraph=True), loss)]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value, learned) for value in values))


def test_numpy_arrays():
    given = make_heads("cpu", (6,), 9, torch.float64)
    arrays, loss = (
        {key: x.numpy() for key, x in given.items()},
        on_logits(**given | {"weight": given["weight"].clone()}),
    )
    assert sx.linear_distillation_loss(**arrays) == pytest.approx(loss.item())
    (expected,) = torch.autograd.grad(
        2 * on_logits(**given | {"weight": given["weight"].requires_grad_()}), given["weight"]
    )
    np.testing.assert_allclose(sx.linear_distillation_loss_backward(2.0, **arrays)[1], expected, atol=1e-12)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"teacher_weight": np.ones((5, 4))}, ValueError, r"teacher_hidden of shape \(2, 3\) needs a teacher_weight"),
        ({"teacher_weight": np.ones((6, 3))}, ValueError, r"the teacher needs .* \(2, 6\) and the student's \(2, 5\)"),
        ({"teacher_hidden": np.ones((1, 3))}, ValueError, "the teacher needs the student's tokens"),
        ({"teacher_bias": np.ones(4)}, ValueError, r"teacher_bias has shape \(4,\)"),
        ({"teacher_hidden": np.ones((2, 3), int)}, TypeError, "teacher_hidden must be floating"),
        ({"beta": 1.5}, ValueError, "beta must be from 0 to 1"),
        ({"keep": [True]}, ValueError, r"keep has shape \(1,\)"),
        ({"keep": [0.5, 1]}, TypeError, "keep must be bool"),
    ],
)
def test_bad_input(changes, kind, message):
    shapes = {"hidden": (2, 4), "weight": (5, 4), "teacher_hidden": (2, 3), "teacher_weight": (5, 3)}
    with pytest.raises(kind, match="^linear_distillation_loss: " + message):
        sx.linear_distillation_loss(**{key: np.ones(shape) for key, shape in shapes.items()} | changes)
