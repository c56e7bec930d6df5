"""GPU calls beside other work: streams, threads, CUDA graphs and memory."""

import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sumexp
from cases import build, every_case
from sumexp._testing import STRATEGIES, forced_plan

pytestmark = pytest.mark.gpu

SHAPES = [(4000, 10), (300, 5000), (2, 600_000)]


def step(x, target):
    x = x.detach().requires_grad_()
    loss = sumexp.cross_entropy(sumexp.log_softmax(x), target)
    return loss, torch.autograd.grad(loss, x)[0], sumexp.softmax(x.detach(), 0), sumexp.topk_softmax(x.detach(), 3)[0]


def check_step(results, x, target):
    x = x.double().requires_grad_()
    loss = F.cross_entropy(x, target)
    exact = loss, torch.autograd.grad(loss, x)[0], x.softmax(0), x.softmax(-1).topk(3).values
    assert_close([each.double() for each in results], exact, rtol=1e-4, atol=1e-9)


def inputs(shape):
    return torch.randn(shape, device="cuda"), torch.randint(shape[1], shape[:1], device="cuda")


def test_eight_threads_on_eight_busy_streams():
    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(5):
                source, target = inputs(SHAPES[index % 3])
                torch.cuda._sleep(2_000_000)  # a kernel on any other stream would read x too early
                x = source * 2
                check_step(step(x, target), x, target)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize("shape", SHAPES)
def test_graph_replay_with_new_data(shape):
    x, target = inputs(shape)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(x, target)
    for _ in range(2):
        x.normal_()
        target.random_(shape[1])
        graph.replay()
        check_step(results, x, target)


def test_capture_as_the_very_first_call():
    program = """
import torch, sumexp
x, graph = torch.zeros(3, 300_000, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = sumexp.softmax(x)
x.normal_()
graph.replay()
print(torch.allclose(y, x.softmax(-1), atol=0, rtol=1e-4))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "True"


@every_case
def test_no_call_waits_for_the_host(name):
    case = build(name, "cuda", torch.float32)
    tensors = case.requiring_grad()
    torch.cuda.set_sync_debug_mode("error")
    try:
        gradients = torch.autograd.grad(case.function(*tensors).sum(), tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("portable", [False, True])
def test_each_plan_gives_the_same_bits_100_times(strategy, portable):
    x, target = inputs((37, 20_001))
    with forced_plan(strategy, portable=portable):
        first = step(x, target)
        check_step(first, x, target)
        for _ in range(100):
            assert all(map(torch.equal, step(x, target), first))


def test_memory_comes_from_pytorch_and_is_little_more_than_the_result():
    x, target = inputs((512, 32_000))
    for call in (lambda: sumexp.softmax(x, 0), lambda: sumexp.cross_entropy(x.requires_grad_(), target).backward()):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        assert x.nbytes <= torch.cuda.max_memory_allocated() - before < 1.01 * x.nbytes + 4e6


def test_recovery_after_running_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError):
        sumexp.softmax(torch.zeros(1, device="cuda").expand(2**20, 2**20))
    assert sumexp.softmax(torch.zeros(2, device="cuda")).tolist() == [0.5, 0.5]


def test_100_000_calls_do_not_grow_memory():
    x = torch.randn(2, 100_000, device="cuda")

    def in_use_after(calls):
        for _ in range(calls):
            sumexp.softmax(x)
        torch.cuda.synchronize()
        with open("/proc/self/statm") as pages:
            return int(pages.read().split()[1]) * resource.getpagesize(), torch.cuda.memory_allocated()

    (host, device), (later_host, later_device) = in_use_after(5000), in_use_after(100_000)
    assert later_host - host < 1 << 20
    assert later_device == device
