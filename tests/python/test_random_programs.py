"""Seeded random small programs, run with and without accelerate(). SUMEXP_TEST_SCALE multiplies their number."""

import contextlib
import functools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from operator_calls import runs_on_sumexp
from sumexp.torch import accelerate

SEEDS = range(round(300 * float(os.environ.get("SUMEXP_TEST_SCALE", "1"))))
ROWS, CLASSES = 6, 5


def draw_loss(draw, device, reductions=("mean", "sum", "none")):
    indices = torch.tensor([draw.choice([-100, *range(CLASSES)]) for _ in range(ROWS - 1)] + [0], device=device)
    probabilities = torch.rand(ROWS, CLASSES, dtype=torch.float64, device=device)
    return functools.partial(
        F.cross_entropy,
        target=draw.choice([indices, indices, probabilities]),
        weight=draw.choice([None, torch.rand(CLASSES, dtype=torch.float64, device=device) + 0.5]),
        reduction=draw.choice(reductions),
        label_smoothing=draw.choice([0.0, 0.0, 0.1]),
    )


def draw_step(draw, device, depth=0):
    """A function from one (ROWS, CLASSES) tensor to another."""
    dim, loss, factor = draw.choice([0, 1, -1]), draw_loss(draw, device), draw.choice([1, 0, -2, 0.3])

    def then_change_input(function):
        def step(x):
            given = x * 1
            result = function(given)
            given.mul_(2).sub_(1)
            return result + given

        return step

    def changed_loss(x):
        value = loss(x)
        value *= factor
        return x + value.sum()

    def hooked(x):
        y = x.softmax(dim)
        if y.requires_grad:
            y.register_hook(lambda grad: None if grad is None else grad.flip(0) * factor)
        return y

    def routed(x):
        weights, experts = F.softmax(x, -1).topk(2)
        weights /= weights.sum(-1, keepdim=True)
        return x.scatter(1, experts, weights)

    def offloaded(inner, x):
        with torch.autograd.graph.save_on_cpu():
            return inner(x)

    def partly_constant(x):
        with torch.no_grad():
            weights = x.log_softmax(dim)
        return x * weights

    steps = [
        lambda x: x.softmax(dim) * 3,
        lambda x: F.log_softmax(x.T, dim).T,
        lambda x: F.softmin(x[:, None].expand(-1, 2, -1), -1).sum(1),
        lambda x: x - x.logsumexp(dim, keepdim=True),
        lambda x: x + torch.cat([x.sum(-1), x.logsumexp(-1)]).abs().sum(),
        lambda x: x.sin() * loss(x).mean(),
        then_change_input(lambda x: x.log_softmax(dim)),
        then_change_input(lambda x: loss(x).sum()),
        changed_loss,
        hooked,
        routed,
        partly_constant,
    ]
    if depth < 2 and draw.random() < 0.3:
        first, second = draw_step(draw, device, depth + 1), draw_step(draw, device, depth + 1)

        def inner(x):
            return second(first(x))

        selective = functools.partial(create_selective_checkpoint_contexts, lambda _, op, *a, **k: "softmax" in str(op))
        steps = [
            functools.partial(checkpoint, inner, use_reentrant=False),
            functools.partial(checkpoint, inner, use_reentrant=True),
            functools.partial(offloaded, inner),
        ]
        if depth == 0:  # nested either way, its errors leave PyTorch's own hooks in disorder
            alone = draw_step(draw, device, depth=2)
            steps.append(functools.partial(checkpoint, alone, use_reentrant=False, context_fn=selective))
    return draw.choice(steps)


def backward_once(loss, x):
    loss.backward()
    return x.grad


def backward_twice(loss, x):
    loss.backward(retain_graph=True)
    x.grad.mul_(3)
    (loss * 0.3).backward()
    return x.grad


def backward_on_a_thread(loss, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(backward_once, loss / 7, x).result()


def gradient_penalty(loss, x):
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    return backward_once(2 * loss + gradient.square().sum(), x)


def third_derivative(loss, x):
    for _ in range(3):
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].asinh().sum()
    return loss.detach()


def batch_of_upstreams(loss, x):
    return torch.autograd.grad(loss, x, loss.new_tensor([1, 0, -2]), is_grads_batched=True)[0]


def hessian_rows(loss, x):
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    return torch.autograd.grad(gradient, x, torch.stack([x.detach(), 0 * x.detach()]), is_grads_batched=True)[0]


ENDINGS = [
    hessian_rows,
    backward_once,
    backward_twice,
    backward_on_a_thread,
    gradient_penalty,
    third_derivative,
    batch_of_upstreams,
]


def draw_program(seed, device):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    start = torch.randn(ROWS, CLASSES, dtype=torch.float64, device=device)
    steps = [draw_step(draw, device) for _ in range(draw.randint(1, 3))]
    loss_of, ending = draw_loss(draw, device, ["mean", "sum"]), draw.choice(ENDINGS)
    ends_inside = draw.random() < 0.5

    def run(context):
        x = start.clone().requires_grad_()
        with context():
            loss = loss_of(functools.reduce(lambda y, step: step(y), steps, x))
        assert runs_on_sumexp(loss) == (context is accelerate)
        with context() if ends_inside else contextlib.nullcontext():
            return loss.detach(), ending(loss, x)

    return run


def programs_that_pytorch_runs(seeds, device):
    """Some draws are errors there, such as a second derivative through a reentrant checkpoint."""
    for seed in seeds:
        run = draw_program(seed, device)
        with contextlib.suppress(RuntimeError):
            expected = run(contextlib.nullcontext)
            yield seed, run, expected


def compare(seed, run, expected):
    assert_close(run(accelerate), expected, rtol=1e-7, atol=1e-7, msg=lambda text: f"seed {seed}: {text}")


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_one_at_a_time(device):
    programs = list(programs_that_pytorch_runs(SEEDS, device))
    assert len(programs) > 0.7 * len(SEEDS)
    for program in programs:
        compare(*program)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_on_four_threads_at_once(device):
    with ThreadPoolExecutor(4) as pool:
        programs = list(programs_that_pytorch_runs(SEEDS[::3], device))
        assert len(list(pool.map(lambda program: compare(*program), programs))) > 0


@pytest.mark.parametrize("seed", SEEDS[:12])
def test_compiled(seed, device):
    draw = random.Random(seed)
    step, loss_of = draw_step(draw, device, depth=2), draw_loss(draw, device)
    x = torch.randn(ROWS, CLASSES, dtype=torch.float64, device=device, requires_grad=True)

    def program(x):
        logits = step(x) * 1
        return loss_of(logits).sum(), logits

    def value_and_gradient(function):
        loss, logits = function(x)
        logits.detach().sub_(1)
        return loss, torch.autograd.grad(loss * 0.3, x)

    torch.compiler.reset()
    with accelerate():
        got = value_and_gradient(torch.compile(program, backend="aot_eager"))
    assert_close(got, value_and_gradient(program))


@pytest.mark.gpu
@pytest.mark.parametrize("together", [False, True])
def test_replayed_from_cuda_graphs(together):
    compared = 0
    for seed in SEEDS[::10]:
        draw = random.Random(seed)
        step, loss_of = draw_step(draw, "cuda", depth=2), draw_loss(draw, "cuda", ["mean", "sum"])
        x = torch.randn(ROWS, CLASSES, dtype=torch.float64, device="cuda", requires_grad=True)
        upstream = x.new_ones(())
        graphs, stream = [torch.cuda.CUDAGraph() for _ in range(1 if together else 2)], torch.cuda.Stream()
        torch.cuda.synchronize()
        with accelerate(), torch.cuda.stream(stream):
            torch.autograd.grad(loss_of(step(x)), x, upstream)
            with torch.cuda.graph(graphs[0], stream=stream):
                loss = loss_of(step(x))
                if together:
                    (gradient,) = torch.autograd.grad(loss, x, upstream)
            if not together:
                with torch.cuda.graph(graphs[1], stream=stream):
                    (gradient,) = torch.autograd.grad(loss, x, upstream, retain_graph=True)
        assert runs_on_sumexp(loss)
        for factor in (1, 3, 0, 1):
            upstream.fill_(factor)
            x.detach().normal_()
            for graph in (*graphs, graphs[-1]):
                graph.replay()
            fresh = x.detach().clone().requires_grad_()
            assert_close(gradient, torch.autograd.grad(loss_of(step(fresh)), fresh, upstream)[0])
            compared += 1
    assert compared > 0
