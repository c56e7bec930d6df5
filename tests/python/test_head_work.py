"""A head does only the work that is needed, on logits that are never rounded to a half."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings

import sumexp as sx
from arrays import generators, pick
from sumexp._testing import forced_plan

HALVES = (torch.bfloat16, torch.float16)


def leaf(values, device, dtype=torch.float32):
    return torch.tensor(values, device=device, dtype=dtype, requires_grad=True)


def error(found, exact):
    """Infinite for NaN, which `max` would pass over."""
    return float(((found.detach().double() - exact).norm() / exact.norm().clamp(min=1e-30)).nan_to_num(math.inf))


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def draw_loss(rng, tokens, classes, device):
    target = torch.randint(classes, (tokens,), device=device)
    options = {"softcap": pick(rng, (None, None, 5.0))}
    if rng.random() < 0.5:
        name = "cross_entropy"
        options["reduction"] = pick(rng, ("mean", "sum", "none"))
        options |= {"label_smoothing": pick(rng, (0, 0, 0.1)), "z_loss": pick(rng, (0, 0.01))}
    else:
        name, options["return_entropy"] = "token_logprobs", bool(rng.random() < 0.5)
        if rng.random() < 0.2:
            target = torch.randint(classes, (tokens, 3), device=device)
    is_ignored = torch.rand(tokens, device=device) < pick(rng, (0, 0.3, 0.9))
    is_ignored[0] = False
    target[is_ignored] = -100
    return name, target, is_ignored, options


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rng=generators)
def test_halves_match_float64(device, rng):
    torch.manual_seed(rng.integers(1000))
    dtype = pick(rng, (torch.bfloat16, *HALVES))
    more = (1500,) if device == "cuda" else ()
    tokens, width = pick(rng, (5, 130, 300, *more)), pick(rng, (8, 20, 64, 200))
    classes = pick(rng, (7, 192, 385, 1001, *(10 * each + 3 for each in more)))
    name, target, is_ignored, options = draw_loss(rng, tokens, classes, device)
    given = {
        "hidden": torch.randn(tokens, width, device=device).to(dtype),
        "weight": (torch.randn(classes, width, device=device) * 2 / width**0.5).to(dtype),
        "bias": pick(rng, (None, None, torch.randn(classes, device=device).to(pick(rng, (dtype, torch.float32))))),
        "temperature": pick(rng, (1.0, 1.7, *(torch.rand(shape, device=device) + 0.5 for shape in ((), (tokens,))))),
    }
    learned = [key for key, x in given.items() if isinstance(x, torch.Tensor) and rng.random() < 0.7]
    wide = {key: x.double() if isinstance(x, torch.Tensor) else x for key, x in given.items()}
    given["hidden"][is_ignored] = math.nan
    for key in learned:
        given[key].requires_grad_(), wide[key].requires_grad_()

    logits = F.linear(wide["hidden"], wide["weight"], wide["bias"])
    want = as_tuple(getattr(sx, name)(logits, target, temperature=wide["temperature"], **options))
    used = pick(rng, (slice(None), slice(1), slice(-1, None)))
    grads = [torch.rand_like(each) + (64 if each.dim() == 0 else 1) for each in want[used]]
    workspace = pick(rng, (10**9, 10**9, max(tokens * classes, 100_000), max(tokens * classes // 5, 100_000)))
    with forced_plan(as_large=bool(rng.random() < 0.6), portable=bool(rng.random() < 0.15)):
        got = as_tuple(getattr(sx, f"linear_{name}")(target=target, workspace_bytes=workspace, **given, **options))
        torch.testing.assert_close([each.double() for each in got], list(want), rtol=2e-5, atol=2e-5)
        expected = torch.autograd.grad(want[used], [wide[key] for key in learned], grads) if learned else ()
        for _ in range(2 if learned else 0):  # the second finds nothing saved
            narrow = [grad.float() for grad in grads]
            found = torch.autograd.grad(got[used], [given[key] for key in learned], narrow, retain_graph=True)
            for key, each, exact in zip(learned, found, expected, strict=True):
                assert error(each, exact) < (1e-3 if key == "temperature" else 7e-3), key


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize("as_large", [False, True])
def test_what_an_ignored_token_holds_has_no_effect(device, dtype, width, as_large):
    hidden, weight = leaf([[1] * width, [math.nan] * width], device, dtype), leaf([[0] * width] * 2, device, dtype)
    temperature, target = leaf([1, 0], device), torch.tensor([0, -100], device=device)
    with forced_plan(as_large=as_large):
        loss = sx.linear_cross_entropy(hidden, weight, target, temperature=temperature)
        loss.backward()
    assert loss.item() == pytest.approx(math.log(2))
    assert weight.grad[:, 0].tolist() == [-0.5, 0.5]
    assert not hidden.grad.any()
    assert temperature.grad.tolist() == pytest.approx([0, 0], abs=1e-7)


@pytest.mark.parametrize("padding", [0, 6])
def test_logits_are_not_rounded_to_a_half(device, padding):
    def logp(hidden, weight, target, dtype, **options):
        hidden, weight = (F.pad(torch.tensor(x, device=device, dtype=dtype), (0, padding)) for x in (hidden, weight))
        return sx.linear_token_logprobs(hidden, weight, torch.tensor([target], device=device), **options).item()

    assert logp([[1, 1]], [[32, 0.125], [32, 0]], 0, torch.bfloat16) == pytest.approx(-0.632599, abs=1e-6)
    assert logp([[256, 256]], [[128, 128], [0, 0]], 1, torch.float16, softcap=30) == pytest.approx(-30)


@pytest.mark.parametrize("lead", [0, 45, 60, 200, math.inf])
@pytest.mark.parametrize("upstream", [1e-30, 1, 1e25])
def test_a_peak_far_above_the_first_classes(device, lead, upstream):
    """The fused matmul stores exponentials under the peak of the first classes."""
    hidden, weight = (torch.randn(size, 32, device=device).bfloat16().requires_grad_() for size in (600, 1000))
    bias = torch.zeros(1000, device=device, dtype=torch.bfloat16)
    bias[:300] = -lead
    target = torch.randint(300, 1000, (600,), device=device)
    grad = torch.full((600,), upstream, device=device)
    wide = [x.detach().double().requires_grad_() for x in (hidden, weight)]
    exact = F.cross_entropy(F.linear(*wide, bias.double()), target, reduction="none")
    found = sx.linear_cross_entropy(hidden, weight, target, bias=bias, reduction="none")
    pairs = torch.autograd.grad(found, (hidden, weight), grad), torch.autograd.grad(exact, wide, grad.double())
    assert max(error(each.double() / upstream, want / upstream) for each, want in zip(*pairs, strict=True)) < 4e-3


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(("is_frozen", "workspace"), [(True, 200_000), (False, 10**9)])
def test_the_backward_pass_does_not_compute_the_logits_again(device, dtype, is_frozen, workspace):
    hidden, weight = (torch.randn(size, 16, device=device).to(dtype) for size in (300, 1001))
    learned = [x.requires_grad_() for x in ((hidden,) if is_frozen else (hidden, weight))]
    target, grad = torch.randint(1001, (300,), device=device), torch.randn(300, device=device)

    def gradients(spoils_bias):
        bias = torch.zeros(1001, device=device, dtype=dtype)
        logp, _ = sx.linear_token_logprobs(
            hidden, weight, target, bias=bias, return_entropy=True, workspace_bytes=workspace
        )
        if spoils_bias:
            bias.data.fill_(math.nan)
        return torch.autograd.grad(logp, learned, grad)

    assert all(map(torch.equal, gradients(True), gradients(False)))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("scale", [14.3, 100.0, 2000.0])
def test_a_learned_scale_as_in_clip(device, dtype, scale):
    images, texts = (F.normalize(torch.randn(256, 32, device=device), dim=1).to(dtype) for _ in range(2))
    given = [images.requires_grad_(), texts.requires_grad_(), leaf(math.log(scale), device)]
    wide, target = [x.detach().double().requires_grad_() for x in given], torch.arange(256, device=device)
    found = sx.linear_cross_entropy(images, texts, target, temperature=(-given[2]).exp())
    exact = F.cross_entropy(wide[0] @ wide[1].T * wide[2].exp(), target)
    assert max(map(error, torch.autograd.grad(found, given), torch.autograd.grad(exact, wide))) < 4e-3


@pytest.mark.parametrize("learned", [("hidden",), ("hidden", "temperature"), ("temperature",), ("hidden", "weight")])
@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_token_logprobs"])
def test_compiles_with_ignored_tokens(device, name, learned):
    shapes = {"hidden": (3, 20, 16), "weight": (131, 16), "temperature": (3, 1)}
    given = {
        key: (torch.rand(shape, device=device) + 0.5).requires_grad_(key in learned) for key, shape in shapes.items()
    }
    target = torch.randint(131, (3, 20), device=device).masked_fill(torch.rand(3, 20, device=device) < 0.5, -100)

    def loss(**given):
        return getattr(sx, name)(target=target, **given).square().sum()

    torch.compiler.reset()
    values = [f(**given) for f in (torch.compile(loss, backend="aot_eager", fullgraph=True), loss)]
    torch.testing.assert_close(*values)
    found = [torch.autograd.grad(value, [given[key] for key in learned]) for value in values]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_graph_serves_any_ignored_tokens(reduction):
    clean, weight = (
        torch.randn(2048, 512, device="cuda").bfloat16(),
        torch.randn(9001, 512, device="cuda").bfloat16() / 8,
    )
    hidden, target = clean.clone().requires_grad_(), torch.randint(9001, (2048,), device="cuda")

    def step():
        loss = sx.linear_cross_entropy(hidden, weight.requires_grad_(), target, reduction=reduction).sum()
        return loss.detach(), *torch.autograd.grad(loss, (hidden, weight))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        for share in (0.7, 0, 0.99):
            is_ignored = torch.rand(2048, device="cuda") < share
            target.random_(9001).masked_fill_(is_ignored, -100)
            hidden.data.copy_(clean.masked_fill(is_ignored[:, None], math.nan))
            graph.replay()
            assert max(error(each, eager.double()) for each, eager in zip(captured, step(), strict=True)) < 3e-3


@pytest.mark.gpu
def test_kept_logits_and_the_gradient_of_an_entropy_share_the_workspace():
    hidden, weight = (torch.randn(size, 64, device="cuda").bfloat16().requires_grad_() for size in (1792, 50257))
    target = torch.randint(50257, (1792,), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    results = sx.linear_token_logprobs(hidden, weight, target, return_entropy=True, workspace_bytes=200_000_000)
    sum(results).sum().backward()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 200e6 + 40e6


@pytest.mark.gpu
def test_a_forward_call_stores_no_logits():
    hidden, weight = torch.randn(4096, 256, device="cuda").bfloat16(), torch.randn(50257, 256, device="cuda").bfloat16()
    target = torch.randint(50257, (4096,), device="cuda")
    if "fused" not in sx.explain(sx.linear_token_logprobs, hidden, weight, target):
        pytest.skip("needs sm_90")
    torch.cuda.reset_peak_memory_stats()
    sx.linear_token_logprobs(hidden, weight, target, return_entropy=True)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 4096 * 50257 / 20
