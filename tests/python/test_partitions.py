"""GPU calls in green contexts, which have only some of the multiprocessors and take only smaller clusters."""

import contextlib
import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sumexp
from sumexp import _core

driver = pytest.importorskip("cuda.bindings.driver")
pytestmark = pytest.mark.gpu

# Multiprocessors, and whether they are taken with no regard for clusters.
SHARES = [(8, False), (16, False), (64, False), (2, True), (16, True)]
SHAPES = [(512, 50257), (4000, 10), (3, 20_000), (40, 100_003), (6, 400_000), (2, 1_500_000), (8192, 520)]
every_share = pytest.mark.parametrize("share", SHARES, ids=str)


def checked(answer):
    status, *values = answer
    assert status == driver.CUresult.CUDA_SUCCESS
    return values[0] if len(values) == 1 else values


def new_green_context(multiprocessors, is_scattered):
    torch.zeros(1, device="cuda")
    whole = checked(driver.cuDeviceGetDevResource(0, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    if multiprocessors > whole.sm.smCount:
        pytest.skip("needs a larger GPU")
    groups, _, _ = checked(driver.cuDevSmResourceSplitByCount(1, whole, int(is_scattered), multiprocessors))
    description = checked(driver.cuDevResourceGenerateDesc(groups, 1))
    return checked(driver.cuGreenCtxCreate(description, 0, driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM))


green_context = functools.cache(new_green_context)


@functools.cache
def stream_of(share):
    stream = driver.cuGreenCtxStreamCreate(green_context(*share), driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
    return torch.cuda.ExternalStream(int(checked(stream)))


@contextlib.contextmanager
def made_current(green):
    torch.cuda.synchronize()
    checked(driver.cuCtxPushCurrent(checked(driver.cuCtxFromGreenCtx(green))))
    try:
        with torch.autograd.set_multithreading_enabled(False):  # autograd's own threads have the whole GPU
            yield
    finally:
        checked(driver.cuCtxPopCurrent())
        torch.cuda.synchronize()


@contextlib.contextmanager
def on_stream(share):
    torch.cuda.synchronize()
    with torch.cuda.stream(stream_of(share)):
        yield
    stream_of(share).synchronize()  # waiting for the device leaves out a graph that runs in a green context


def in_context(share):
    return made_current(green_context(*share))


def inputs(shape):
    return torch.randn(shape, device="cuda"), torch.randint(shape[1], shape[:1], device="cuda")


def ours(x, target):
    leaf = x.detach().requires_grad_()
    loss = sumexp.cross_entropy(leaf, target)
    return [
        *(loss.detach(), torch.autograd.grad(3 * loss, leaf)[0]),
        *(sumexp.softmax(x), sumexp.softmax(x, 0), sumexp.logsumexp(x), sumexp.kl_divergence(x, -x)),
        *(sumexp.topk_softmax(x, 3)[0], sumexp.add(x.T, x[:, 0])),
        *(sumexp.matmul(x[:1, :64], x[:, :64].T), sumexp.matmul(x[:, :512], x[:512, :512].T)),
    ]


def check(results, x, target):
    x = x.double()
    leaf = x.detach().requires_grad_()
    loss = F.cross_entropy(leaf, target)
    divergence = (x.softmax(-1) * (x.log_softmax(-1) - (-x).log_softmax(-1))).sum(-1)
    exact = [
        *(loss.detach(), torch.autograd.grad(3 * loss, leaf)[0]),
        *(x.softmax(-1), x.softmax(0), x.logsumexp(-1), divergence),
        *(x.softmax(-1).topk(3).values, x.T + x[:, 0]),
    ]
    assert_close([each.double() for each in results[:-2]], exact, rtol=1e-4, atol=1e-9)
    products = [x[:1, :64] @ x[:, :64].T, x[:, :512] @ x[:512, :512].T]
    assert_close([each.double() for each in results[-2:]], products, rtol=1e-4, atol=1e-3)


@every_share
@pytest.mark.parametrize("entered", [in_context, on_stream])
def test_a_thread_goes_back_and_forth_between_the_gpu_and_a_share(entered, share):
    def in_share(x, target):
        torch.cuda.set_device(0)
        with entered(share):
            return ours(x, target)

    for shape in SHAPES:
        x, target = inputs(shape)
        before, inside, after = ours(x, target), in_share(x, target), ours(x, target)
        check(inside, x, target)
        assert all(map(torch.equal, before, after))
        with ThreadPoolExecutor(1) as without_history:
            assert all(map(torch.equal, inside, without_history.submit(in_share, x, target).result()))


@every_share
@pytest.mark.parametrize("is_current", [False, True])
def test_graph_capture(share, is_current):
    for shape in SHAPES:
        x, target = inputs(shape)
        graph = torch.cuda.CUDAGraph()
        with in_context(share) if is_current else contextlib.nullcontext(), on_stream(share):
            with torch.cuda.graph(graph, stream=stream_of(share)):
                results = ours(x, target)
            x.normal_()
            graph.replay()
        check(results, x, target)


@pytest.mark.parametrize("entered", [in_context, on_stream])
def test_the_plan_is_for_the_share(entered):
    x = torch.zeros(50, 2000, device="cuda")
    with entered((8, False)):
        assert "lanes kernel" in sumexp.explain(sumexp.softmax, x)
    assert "direct kernel" in sumexp.explain(sumexp.softmax, x)


def test_calls_after_a_green_context_is_gone():
    x, target = inputs(SHAPES[0])
    for share in reversed(SHARES):  # a new context may get the handle of the one before
        green = new_green_context(*share)
        with made_current(green):
            results = ours(x, target)
        checked(driver.cuGreenCtxDestroy(green))
        check(results, x, target)
        check(ours(x, target), x, target)


def test_releasing_memory_in_a_share_waits_for_the_whole_gpu():
    sumexp.zeros((8,), device="cuda")
    with in_context((8, False)):
        with torch.cuda.stream(stream_of((16, False))):
            torch.cuda._sleep(200_000_000)
        _core.release_gpu_cache()
        assert stream_of((16, False)).query()


@pytest.mark.parametrize("scope", ["green.set_context()", "torch.cuda.set_stream(green.Stream())"])
def test_pytorchs_green_context_from_the_very_first_call(scope):
    program = f"""
import torch, sumexp
x = torch.randn(512, 50257, device="cuda")
exact = x.softmax(-1)
green = torch.cuda.green_contexts.GreenContext.create(16, 0)
torch.cuda.synchronize()
{scope}
print(torch.allclose(sumexp.softmax(x), exact, atol=0, rtol=1e-4))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "True"
