"""distillation_loss against 60 digits, and what only Python has. tests/cpp covers layouts and plans."""

import math

import mpmath
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sumexp as sx

BETAS = [0, 1e-4, 0.25, 0.5, 0.999, 1]
every_form = pytest.mark.parametrize("beta", [0, 0.25, 1])


def exact(logits, teacher, beta, temperature=1):
    """The loss of one row, and its gradient."""
    with mpmath.workdps(60):

        def softmax(row):
            weights = [mpmath.exp(mpmath.mpf(x) / temperature) for x in row.tolist()]
            total = mpmath.fsum(weights)
            return np.array([weight / total for weight in weights])

        def logs(a, b):
            return np.array([mpmath.log(x / y) if x else 0 for x, y in zip(a, b, strict=True)])

        p, q, beta = softmax(teacher), softmax(logits), mpmath.mpf(beta)
        if beta == 0:
            loss, gradient = p @ logs(p, q), q - p
        else:
            m, share = (p, 1) if beta == 1 else (p * beta + q * (1 - beta), 1 - beta)
            of_q = logs(q, m)
            loss, gradient = beta * (p @ logs(p, m)) + share * (q @ of_q), q * (of_q - q @ of_q) * share
        return float(loss), torch.tensor((gradient / temperature).astype(float))


def loss_and_gradient(logits, teacher, **options):
    logits = logits.detach().requires_grad_()
    loss = sx.distillation_loss(logits, teacher, **options)
    return loss, torch.autograd.grad(loss.sum(), logits)[0]


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize(
    ("dtype", "distance", "offset"),
    [(torch.float32, 1, 0), (torch.float32, 1e-2, 0), (torch.float32, 1e-5, 0), (torch.float32, 1e-4, -9.3),
     (torch.float64, 0.3, 0), (torch.float64, 1e-12, 5)],
)  # fmt: skip
def test_close_distributions_keep_their_relative_accuracy(beta, dtype, distance, offset, device):
    logits = 2 * torch.randn(300, dtype=dtype)
    teacher = logits + offset + distance * torch.randn_like(logits)
    loss, gradient = loss_and_gradient(logits.to(device), teacher.to(device), beta=beta, temperature=1.5)
    expected, expected_gradient = exact(logits, teacher, beta, 1.5)
    bound = 64 * torch.finfo(dtype).eps
    assert loss.item() == pytest.approx(expected, rel=bound, abs=0)
    assert (gradient.cpu() - expected_gradient).norm() < bound * expected_gradient.norm()


@pytest.mark.parametrize("beta", BETAS)
def test_a_shared_dominant_class_costs_no_accuracy(beta, device):
    logits, teacher = torch.tensor([30.0, 0, 2, -1]), torch.tensor([28.0, 1, 0.01, -20])
    loss, gradient = loss_and_gradient(logits.to(device), teacher.to(device), beta=beta)
    expected, expected_gradient = exact(logits, teacher, beta)
    assert loss.item() == pytest.approx(expected, rel=1e-5, abs=0)
    assert_close(gradient.cpu().double(), expected_gradient, rtol=2e-5, atol=0)


@pytest.mark.parametrize("composed", [False, True])
@pytest.mark.parametrize(
    ("logits", "teacher", "beta"),
    [
        ([0, 0, -200], [0, 2, -200], 0.25),
        ([0, -200, 1], [-200, 0, 1], 0.5),
        ([0, -math.inf, 1, -math.inf], [-math.inf, 0, 2, -math.inf], 0.25),
        ([0, 1, 2, -math.inf], [-math.inf, 0, 2, -math.inf], 0),
        ([-math.inf, 0, 2, -math.inf], [0, 1, 2, -math.inf], 1),
    ],
)
def test_vanishing_probabilities(logits, teacher, beta, composed, device):
    logits, teacher = (torch.tensor(each, dtype=torch.float32, device=device) for each in (logits, teacher))
    loss, gradient = loss_and_gradient(logits, teacher, beta=beta)
    if composed:
        gradient = torch.func.jacfwd(lambda x: sx.distillation_loss(x, teacher, beta=beta))(logits)
    expected, expected_gradient = exact(logits, teacher, beta)
    assert loss.item() == pytest.approx(expected, rel=2e-6)
    assert_close(gradient.cpu(), expected_gradient.float(), rtol=1e-5, atol=1e-30)


def test_lists_and_numpy():
    assert sx.distillation_loss([0, 0, -200], [0, 2, -200], beta=0.25) == pytest.approx(0.0637164, abs=1e-7)
    logits, teacher = np.zeros((2, 2), np.float16), np.log(np.float32([[1, 3], [1, 1]]))
    losses = sx.distillation_loss(logits, teacher, keep=[True, False], reduction="none")
    assert losses.dtype == np.float32
    assert losses.tolist() == pytest.approx([0.25 * math.log(0.5) + 0.75 * math.log(1.5), 0])
    assert sx.distillation_loss_backward(2, logits, teacher, out=logits).tolist() == [[0.25, -0.25], [0, 0]]


@every_form
@pytest.mark.parametrize("width", [5, 3000])
def test_rows_that_are_not_kept_have_no_effect(beta, width, device):
    logits, teacher = torch.randn(2, 6, width, device=device)
    keep = torch.tensor([1, 0, 0, 1, 1, 0], device=device).bool()
    expected, expected_gradient = loss_and_gradient(logits[keep], teacher[keep], beta=beta)
    logits[1], teacher[2], logits[5] = math.nan, math.inf, -math.inf
    for given in (keep, keep * 256):
        loss, gradient = loss_and_gradient(logits, teacher, beta=beta, keep=given)
        assert_close((loss, gradient[keep]), (expected, expected_gradient))
        assert not gradient[~keep].any()
    loss, gradient = loss_and_gradient(logits, teacher, beta=beta, keep=keep & False)
    assert loss.isnan()
    assert not gradient.any()
    assert sx.distillation_loss(logits, teacher, beta=beta, keep=keep & False, normalizer=0) == 0


@every_form
def test_the_teacher_gets_no_gradient(beta, device):
    logits, teacher = (torch.randn(3, 7, device=device, requires_grad=True) for _ in range(2))
    assert not sx.distillation_loss(logits.detach(), teacher, beta=beta).requires_grad
    compiled = torch.compile(sx.distillation_loss, fullgraph=True, backend="aot_eager")
    for function in (sx.distillation_loss, compiled):
        function(logits, teacher, beta=beta).backward()
        assert teacher.grad is None
    assert_close(logits.grad, 2 * loss_and_gradient(logits, teacher, beta=beta)[1])


@every_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_any_upstream_gradient_and_repeated_backward_passes(beta, dtype, device):
    logits, teacher = torch.randn(2, 4, 900, device=device).to(dtype)
    expected = loss_and_gradient(logits.double(), teacher.double(), beta=beta)[1]
    loss = sx.distillation_loss(logits.requires_grad_(), teacher, beta=beta)
    for scale in (3000.0, 1024.0, 0.0):
        (gradient,) = torch.autograd.grad(loss * scale, logits, retain_graph=True)
        assert_close(gradient, (expected * scale).to(dtype))


def test_a_call_can_be_explained(device):
    logits = torch.zeros(4, 9, device=device)
    plans = [sx.explain("distillation_loss", logits, logits, beta=beta).count(device) for beta in (0, 0.5)]
    assert plans[1] == plans[0] + 1


def test_beta_may_change_between_compiled_calls(device):
    logits, teacher = torch.randn(2, 3, 7, device=device)
    temperature = torch.tensor(1.5, device=device, requires_grad=True)

    def step(beta):
        return sx.distillation_loss(logits, teacher, beta=beta, temperature=temperature)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for beta in (0.2, 0.7, 0.0, 1.0):
        found, expected = ((loss, *torch.autograd.grad(loss, temperature)) for loss in (compiled(beta), step(beta)))
        assert_close(found, expected)


X = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("teacher", "options", "error", "message"),
    [
        (X.T, {}, ValueError, r"teacher_logits has shape \(3, 2\)"),
        (X > 0, {}, TypeError, "teacher_logits"),
        *((X, {"beta": bad}, ValueError, "beta must be from 0 to 1") for bad in (-0.1, 1.5, math.nan)),
        (X, {"beta": "half"}, TypeError, "beta"),
        (X, {"keep": [True] * 3}, ValueError, r"keep has shape \(3,\)"),
        (X, {"keep": [1.0, 0.0]}, TypeError, "keep must be bool"),
        (X, {"teacher_softcap": 0}, ValueError, "teacher_softcap must be finite and positive"),
        (X, {"temperature": -1}, ValueError, "temperature"),
        (X, {"reduction": "sum", "normalizer": 2}, ValueError, "normalizer needs the mean"),
        (X, {"axis": 2}, IndexError, "axis"),
    ],
)
def test_bad_input(teacher, options, error, message):
    with pytest.raises(error, match=f"^distillation_loss: .*{message}"):
        sx.distillation_loss(X, teacher, **options)
