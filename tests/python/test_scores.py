"""Windows, sinks, the losses' masks and several targets a row, against plain PyTorch in float64."""

import functools
import math

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sumexp as sx

WINDOWS = [(2, 0), (0, 0), (None, 1), (3, None), (None, None), (-1, 4), (5, -2), (1, -3), (10**12, 10**12)]


def leaf(*shape, device, dtype=torch.float64):
    return (torch.randn(shape, device=device) * 3).to(dtype).requires_grad_()


def assert_same_with_gradients(got, want, inputs, **tolerances):
    assert_close(got, want, **tolerances)
    grad = torch.randn_like(want).masked_fill(want.isinf(), 0)
    assert_close(torch.autograd.grad(got, inputs, grad), torch.autograd.grad(want, inputs, grad), **tolerances)


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (3, 300), (9, 4)])
def test_a_window_is_its_mask(device, window, queries, keys):
    ahead = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None] - (keys - queries)
    left, right = (math.inf if side is None else side for side in window)
    mask = (-left <= ahead) & (ahead <= right)
    x = leaf(2, queries, keys, device=device).detach().masked_fill(~mask, math.nan).requires_grad_()
    for options in ({}, {"causal": True, "softcap": 4.0, "lengths": keys - 1}):
        for function in (sx.softmax, sx.log_softmax, sx.softmin, sx.logsumexp):
            assert_same_with_gradients(function(x, window=window, **options), function(x, mask=mask, **options), x)
        assert_close(sx.topk_softmax(x, 3, window=window, **options), sx.topk_softmax(x, 3, mask=mask, **options))


@pytest.mark.parametrize("shape", [(), (1, 3, 1), (2, 3, 4)])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_sink_is_one_more_score(device, shape, compiled):
    x, sink = leaf(2, 3, 4, 50, device=device), leaf(*shape, device=device)
    options = {"temperature": 0.7, "softcap": 5.0, "sink": sink}

    def scores(sign):
        return torch.cat([sign * 5 * (x / 5).tanh() / 0.7, sink.expand(2, 3, 4)[..., None]], -1)

    for function, expected in (
        (sx.softmax, scores(1).softmax(-1)[..., :-1]),
        (sx.log_softmax, scores(1).log_softmax(-1)[..., :-1]),
        (sx.softmin, scores(-1).softmax(-1)[..., :-1]),
        (sx.logsumexp, scores(1).logsumexp(-1)),
        (lambda x, **options: sx.topk_softmax(x, 3, **options)[0], scores(1).softmax(-1)[..., :-1].topk(3).values),
    ):
        function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
        assert_same_with_gradients(function(x, **options), expected, (x, sink))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_small_sink_keeps_its_gradient_in_bfloat16(device, compiled):
    x, sink = leaf(8, 512, device=device, dtype=torch.bfloat16), torch.zeros(8, device=device, requires_grad=True)
    grad = torch.rand(8, 512, device=device).bfloat16()
    function = torch.compile(sx.softmax, fullgraph=True, backend="aot_eager") if compiled else sx.softmax
    exact = torch.cat([x.double(), sink.double()[:, None]], -1).softmax(-1)[:, :-1]
    got, want = torch.autograd.grad(function(x, sink=sink), sink, grad), torch.autograd.grad(exact, sink, grad.double())
    assert want[0].abs().max() < 2**-9  # which is lost in a sum of the rounded probabilities
    assert_close(got, want, rtol=0.01, atol=0)


def test_a_learned_sink_does_not_keep_the_scores(device):
    x, sink, saved = leaf(4, 9, device=device), leaf(4, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), lambda _: None):
        sx.softmax(x, sink=sink)
    assert sorted(saved) == [4, 4, 36]


def test_extreme_sinks(device):
    x = torch.zeros(4, 2, device=device, requires_grad=True)
    sink = torch.tensor([-math.inf, math.inf, 0, 0], device=device, requires_grad=True)
    lengths = torch.tensor([2, 2, 0, 1], device=device)
    y = sx.softmax(x, sink=sink, lengths=lengths)
    assert y.tolist() == [[0.5, 0.5], [0, 0], [0, 0], [0.5, 0]]
    assert torch.autograd.grad(y.sum(), sink)[0].tolist() == [0, 0, 0, -0.25]
    assert sx.logsumexp(x, sink=sink, lengths=lengths)[1:3].tolist() == [math.inf, 0]


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, q, t, **mask: sx.cross_entropy(x, t, **mask),
        lambda x, q, t, **mask: sx.cross_entropy(x, t, label_smoothing=0.1, z_loss=0.01, softcap=4.0, **mask),
        lambda x, q, t, **mask: sx.cross_entropy(x, sx.softmax(q, **mask), reduction="none", **mask),
        lambda x, q, t, **mask: torch.stack(sx.token_logprobs(x, t, return_entropy=True, temperature=2.0, **mask)),
        lambda x, q, t, **mask: sx.token_logprobs(x, torch.stack([t, t.flip(0)], 1), **mask),
        lambda x, q, t, **mask: sx.kl_divergence(x, q, softcap=3.0, **mask),
    ],
)
def test_a_mask_takes_classes_out_of_a_loss(device, loss):
    mask = torch.arange(70, device=device) % 7 < 4
    x, q = (leaf(6, 70, device=device).detach().masked_fill(~mask, math.nan).requires_grad_() for _ in range(2))
    target = torch.randint(40, (6,), device=device)
    got = loss(x, q, mask.nonzero()[target, 0], mask=mask)
    assert_same_with_gradients(got, loss(x[:, mask], q[:, mask], target), x)


def test_a_hidden_target(device):
    x, mask = torch.zeros(2, 3, device=device), torch.tensor([[1, 0, 1], [0, 0, 0]], device=device)
    target = torch.ones(2, dtype=torch.int64, device=device)
    logp, entropy = sx.token_logprobs(x, target, mask=mask, return_entropy=True)
    assert logp.tolist() == [-math.inf] * 2
    assert_close(entropy.tolist(), [math.log(2), 0.0], rtol=1e-6, atol=0)
    assert sx.cross_entropy(x, target, mask=mask, reduction="none").tolist() == [math.inf] * 2
    assert sx.kl_divergence(x, x + 1, mask=mask).tolist() == [0, 0]
    for loss in (sx.token_logprobs, sx.cross_entropy):
        call = functools.partial(loss, target=target[:1], mask=mask[:1])
        assert_close(torch.func.jacfwd(call)(x[:1]), torch.func.jacrev(call)(x[:1]))


@pytest.mark.parametrize("target", [[[0.2, 0.3, 0.5]], [2]])
def test_every_mode_agrees_where_a_target_is_hidden(device, target):
    x = leaf(1, 3, device=device).detach()
    loss = functools.partial(sx.cross_entropy, target=torch.tensor(target, device=device), mask=[1, 1, 0])
    assert_close(torch.vmap(loss)(x[None])[0], loss(x))
    expected = torch.autograd.functional.hessian(lambda x: x[:, :2].logsumexp(1).sum(), x)
    expected *= 1 if target == [2] else 0.5
    assert_close([torch.autograd.functional.hessian(loss, x), torch.func.hessian(loss)(x)], [expected] * 2)


def test_a_compiled_window_takes_numpys_integers(device):
    x, call = torch.randn(4, 4, device=device), lambda x, left: sx.softmax(x, window=(left, 0))
    assert_close(torch.compile(call, backend="aot_eager")(x, np.int64(1)), call(x, 1))


def test_a_sink_learns_on_meta_tensors_and_under_compiled_autograd(device):
    x, sink = leaf(2, 3, device="meta"), leaf(2, device="meta")
    assert torch.autograd.grad(sx.softmax(x, sink=sink).sum(), sink)[0].shape == (2,)
    x, sink = leaf(2, 3, device=device), leaf(2, device=device)
    loss = sx.logsumexp(x, sink=sink).sum() + sx.softmax(x, sink=sink)[:, 0].sum()
    expected = torch.autograd.grad(loss, (x, sink), retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_close((x.grad, sink.grad), expected)


def test_a_batch_of_pullbacks_with_one_gradient(device):
    x, temperature = torch.randn(3, 4, 6, device=device), torch.rand(3, 4, device=device) + 0.5

    def pulled(function):
        return torch.vmap(lambda *inputs: torch.func.vjp(function, *inputs)[1](x[0]))(x, temperature)

    assert_close(pulled(lambda x, t: sx.softmax(x, temperature=t)), pulled(lambda x, t: (x / t[:, None]).softmax(-1)))


def test_the_divergence_caps_both_sides(device):
    p, q = leaf(5, 40, device=device), leaf(5, 40, device=device)
    expected = sx.kl_divergence(3 * (p / 3).tanh(), 3 * (q / 3).tanh(), temperature=0.5)
    assert_same_with_gradients(sx.kl_divergence(p, q, temperature=0.5, softcap=3.0), expected, (p, q))


@pytest.mark.parametrize("count", [0, 1, 5, 40])
def test_several_targets_a_row(device, count):
    hidden, weight = leaf(2, 6, 8, device=device), leaf(30, 8, device=device)
    target = torch.randint(-3, 30, (2, 6, count), device=device)
    target[target < 0] = -100

    def expected():
        logs = (F.linear(hidden, weight) / 9).log_softmax(-1)
        return logs.gather(-1, target.clamp(min=0)).masked_fill(target < 0, 0)

    for got in (
        sx.token_logprobs(F.linear(hidden, weight), target, temperature=9.0),
        sx.token_logprobs(F.linear(hidden, weight).mT, target.mT, 1, temperature=9.0).mT,
        sx.linear_token_logprobs(hidden, weight, target, temperature=9.0, workspace_bytes=2000),
    ):
        assert_same_with_gradients(got, expected(), (hidden, weight))


def test_top_k_rounds_only_its_result(device):
    x = leaf(9, 700, device=device, dtype=torch.bfloat16)
    values, indices = sx.topk_softmax(x, 4, log=True, dtype="float32")
    assert_close(values, x.double().log_softmax(-1).gather(-1, indices).float())
    assert torch.autograd.grad(values.sum(), x)[0].dtype == torch.bfloat16


@pytest.mark.parametrize("x", [[[1, 2, 2**40], [3, 0, 1]], *(np.eye(2, 3, dtype=t) for t in ("i1", ">u2", "i8"))])
def test_integers_give_float64_as_in_scipy(x):
    for name in ("softmax", "log_softmax", "logsumexp"):
        expected = getattr(scipy.special, name)(np.asarray(x, np.float64), axis=-1)
        np.testing.assert_allclose(getattr(sx, name)(x), expected, 1e-14, strict=True)
    floats = np.asarray(x, np.float64)
    assert sx.softmax(x, dtype="float32").dtype == np.float32
    assert sx.softmax(x, bias=torch.zeros(3, requires_grad=True)).dtype == torch.float64
    assert sx.topk_softmax(x, 1)[0].dtype == np.float64
    assert sx.cross_entropy(x, [0, 1]) == sx.cross_entropy(floats, [0, 1])
    assert sx.kl_divergence(floats[::-1], x).tolist() == sx.kl_divergence(floats[::-1], floats).tolist()
