"""What a cross-entropy holds until its backward pass, which kernels that takes, and that it is right every time."""

import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sumexp
import sumexp._torch.early_gradient


@pytest.fixture
def kernels(monkeypatch):
    """The kernels that run for an early gradient, each with whether it wrote into a given array."""
    calls, run = [], sumexp._torch.early_gradient.execute

    def recording(name, arguments, out=None, internal=None):
        calls.append((name, out is not None))
        return run(name, arguments, out, internal)

    monkeypatch.setattr(sumexp._torch.early_gradient, "execute", recording)
    return calls


def logits_and_target(device, dtype=torch.float32, shape=(64, 300)):
    logits = torch.randn(shape, device=device).to(dtype).requires_grad_()
    return logits, torch.randint(shape[1], shape[:1], device=device)


def exact_gradient(logits, target):
    wide = logits.detach().double().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(wide, target), wide)[0]


EARLY = ("cross_entropy_with_gradient", False)


@pytest.mark.parametrize(
    ("dtype", "options", "retains", "expected"),
    [
        (torch.bfloat16, {}, False, [EARLY, ("scale_gradient", True)]),
        (torch.float32, {"label_smoothing": 0.1, "grad_scale": 3}, False, [EARLY, ("scale_gradient", True)]),
        (torch.float32, {}, True, [EARLY, ("scale_gradient", False)]),
        (torch.float16, {"grad_scale": 3}, False, [EARLY, ("cross_entropy_backward", True)]),
        (torch.float32, {"softcap": 5.0, "grad_scale": 1}, False, [EARLY, ("cross_entropy_backward", True)]),
        (torch.float16, {}, False, []),
        (torch.float32, {"z_loss": 0.1}, False, []),
        (torch.float32, {"reduction": "none", "grad_scale": 1}, False, []),
    ],
)
def test_which_path_runs(device, kernels, dtype, options, retains, expected):
    logits, target = logits_and_target(device, dtype)
    sumexp.cross_entropy(logits, target, **options).sum().backward(retain_graph=retains)
    assert kernels == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}, {"reduction": "none"}, {"label_smoothing": 0.1}])
def test_it_holds_one_array_of_the_logits_size(device, dtype, options):
    leaf, target = logits_and_target(device, dtype)
    logits = leaf + 1
    storage = weakref.ref(logits.untyped_storage())
    loss = sumexp.cross_entropy(logits, target, **options)
    del logits
    saved = [x.untyped_storage() for x in loss.grad_fn.saved_tensors if x is not None and x.numel() == leaf.numel()]
    assert len({id(each) for each in (*saved, storage()) if each is not None}) == 1
    assert not getattr(loss.grad_fn, "early", None)


@pytest.mark.gpu
def test_six_pending_losses_take_six_arrays():
    leaf, target = logits_and_target("cuda", torch.bfloat16, (1024, 8192))
    before = torch.cuda.memory_allocated()
    losses = [sumexp.cross_entropy(leaf + 1, target) for _ in range(6)]
    assert torch.cuda.memory_allocated() - before < (len(losses) + 0.1) * leaf.nbytes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("named", [None, 1, 0.1, np.float32(4096), 0, -3, 1e-40, math.inf, math.nan])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_any_upstream_gradient_whatever_was_named(device, dtype, named, as_tensor):
    logits, target = logits_and_target(device, dtype, (256, 3000))
    exact, limits = exact_gradient(logits, target), torch.finfo(dtype)
    for upstream in (1, 0.1, 4096, 0, -3):
        scale = torch.tensor([named], device=device) if as_tensor and named is not None else named
        loss = sumexp.cross_entropy(logits, target, grad_scale=scale)
        if isinstance(scale, torch.Tensor):
            scale.fill_(upstream)  # as a loss scaler updates its own
        (gradient,) = torch.autograd.grad(loss * upstream, logits)
        tolerance = {"rtol": max(1.01 * limits.eps, 1e-5), "atol": limits.tiny * limits.eps}
        assert_close(gradient.double(), exact * upstream, **tolerance)


@pytest.mark.parametrize("named", [None, 1, 65536])
def test_float16_under_a_loss_scale(device, named):
    logits, target = logits_and_target(device, torch.float16, (2048, 17000))
    (gradient,) = torch.autograd.grad(sumexp.cross_entropy(logits, target, grad_scale=named) * 65536, logits)
    assert_close(gradient.double(), exact_gradient(logits, target) * 65536, rtol=2**-10, atol=2**-24)


@pytest.mark.parametrize(("dtype", "named"), [(torch.float16, None), (torch.float16, 0.3), (torch.bfloat16, 0.3)])
def test_a_half_is_rounded_once_if_it_is_float16_or_its_scale_is_named(device, dtype, named):
    logits, target = logits_and_target(device, dtype)
    (gradient,) = torch.autograd.grad(sumexp.cross_entropy(logits, target, grad_scale=named) * 0.3, logits)
    assert (gradient != (exact_gradient(logits, target) * 0.3).to(dtype)).double().mean() < 0.002


@pytest.mark.parametrize("options", [{}, {"grad_scale": 2}, {"grad_scale": 2, "softcap": 1e6}])
def test_backward_again_after_the_gradient_was_changed(device, options):
    logits, target = logits_and_target(device)
    before, loss = logits.detach().clone(), sumexp.cross_entropy(logits, target, **options)
    for retains in (True, True, False):
        (2 * loss).backward(retain_graph=retains)
        assert_close(logits.grad, 2 * exact_gradient(logits, target).float())
        logits.grad.zero_()
    assert torch.equal(logits, before)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (3, 11), (9, 1821), (517, 17001)], ids=str)
@pytest.mark.parametrize("retains", [False, True])
def test_every_element_is_scaled(device, dtype, shape, retains):
    logits, target = logits_and_target(device, dtype, shape)
    unit, scaled = (
        torch.autograd.grad(sumexp.cross_entropy(logits, target) * factor, logits, retain_graph=retains)[0]
        for factor in (1, -4)
    )
    assert torch.equal(scaled, unit * -4)


def test_a_recorded_backward_pass_outlives_a_later_one(device):
    logits, target = logits_and_target(device)
    loss, upstream = sumexp.cross_entropy(logits, target), torch.tensor(3.0, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss, logits, upstream, create_graph=True)
    (5 * loss).backward()
    exact = exact_gradient(logits, target).float()
    assert_close(torch.autograd.grad(gradient, upstream, exact)[0], exact.square().sum())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("spread", [0, 1, 10])
@pytest.mark.parametrize("named", [None, 0.3])
def test_second_derivatives_from_the_gradient_alone(device, dtype, spread, named):
    logits, target = logits_and_target(device, dtype, (16, 5000))
    logits, direction = (logits.detach() * spread).requires_grad_(), torch.randn_like(logits)
    target[0] = -100

    def product(loss, x):
        return torch.autograd.grad(torch.autograd.grad(loss, x, create_graph=True), x, direction.to(x.dtype))[0]

    wide = logits.detach().double().requires_grad_()
    exact = product(F.cross_entropy(wide / 0.7, target), wide)
    got = product(sumexp.cross_entropy(logits, target, temperature=0.7, grad_scale=named), logits)
    assert ((got - exact).norm(dim=1) <= max(2 * torch.finfo(dtype).eps, 2e-5) * exact.norm(dim=1)).all()


def test_ignored_rows_stay_zero_under_a_nan_upstream(device):
    logits, target = logits_and_target(device)
    sumexp.cross_entropy(logits, target.fill_(-100)).square().backward()
    assert not logits.grad.any()


def test_threads_train_side_by_side(device):
    logits, target = logits_and_target(device, shape=(140, 30000))
    exact = exact_gradient(logits, target).float()

    def train(scale):
        own = logits.detach().requires_grad_()
        for _ in range(5):
            assert_close(torch.autograd.grad(sumexp.cross_entropy(own, target) * scale, own)[0], exact * scale)
        return scale

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train, (1, 2, 0.1, 3))) == [1, 2, 0.1, 3]


def test_grad_scale_elsewhere(device):
    logits, target = logits_and_target(device)

    def loss(x, grad_scale=4):
        return sumexp.cross_entropy(x, target, grad_scale=grad_scale)

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for gradient in (torch.func.grad(loss)(logits), torch.autograd.grad(compiled(logits), logits)[0]):
        assert_close(gradient, exact_gradient(logits, target).float())
    assert sumexp.cross_entropy([[0.0, 0.0]], [0], grad_scale=4) == pytest.approx(math.log(2))
    with pytest.raises(ValueError, match=r"^cross_entropy: grad_scale must be a scalar, not of shape \(2,\)"):
        loss(logits, torch.ones(2))
    with pytest.raises(TypeError, match=r"^cross_entropy: grad_scale must be a number"):
        loss(logits, "auto")


LOSSES = {
    "gradient": lambda x, weight, target: sumexp.cross_entropy(x, target),
    "both": lambda x, weight, target: sumexp.cross_entropy(x, target, softcap=30.0, grad_scale=1),
    "head": lambda x, weight, target: sumexp.linear_cross_entropy(x, weight, target),
}


@pytest.mark.gpu
@pytest.mark.parametrize("loss_of", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("forward", ["eager", "own graph", "same graph"])
def test_a_captured_backward_pass_replays_any_number_of_times(loss_of, forward):
    stream, first, second = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        x, target = logits_and_target("cuda")
        arguments, upstream = (x, torch.randn(300, 300, device="cuda"), target), torch.ones((), device="cuda")
        (unit,) = torch.autograd.grad(loss_of(*arguments), x)
        if forward == "eager":
            loss = loss_of(*arguments)
            held = loss.grad_fn.saved_tensors  # a graph needs its inputs' memory to stay
        elif forward == "own graph":
            with torch.cuda.graph(first, stream=stream):
                loss = loss_of(*arguments)
        with torch.cuda.graph(second, stream=stream):
            (gradient,) = torch.autograd.grad(loss_of(*arguments) if forward == "same graph" else loss, x, upstream)
        if forward == "own graph":
            first.replay()
        for factor in (3, 3, 0, 1):
            upstream.fill_(factor)
            second.replay()
            assert_close(gradient, unit * factor)
    assert forward != "eager" or held


@pytest.mark.gpu
@pytest.mark.parametrize("loss_of", LOSSES.values(), ids=LOSSES)
def test_a_replayed_forward_pass_leaves_an_eager_gradient_alone(loss_of):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        x, target = logits_and_target("cuda")
        arguments = x, torch.randn(300, 300, device="cuda"), target
        (unit,) = torch.autograd.grad(loss_of(*arguments), x)
        with torch.cuda.graph(graph, stream=stream):
            loss = loss_of(*arguments)
        graph.replay()
        (gradient,) = torch.autograd.grad(3 * loss, x)
        graph.replay()
        assert_close(gradient, 3 * unit)
