"""The edge cases of docs/numerics.md."""

import math

import pytest
import torch
from torch.testing import assert_close

import sumexp

INF, NAN = math.inf, math.nan


@pytest.fixture
def array(device):
    return lambda values, **options: torch.tensor(values, device=device, **options)


def check(got, expected, rtol=2e-6):
    expected = torch.as_tensor(expected, dtype=torch.float64).expand(got.shape)
    assert_close(got.detach().cpu().double(), expected, rtol=rtol, atol=0, equal_nan=True)


def gradient(result, x, upstream=None):
    return torch.autograd.grad(result, x, torch.ones_like(result) if upstream is None else upstream)[0]


def test_log_softmax_keeps_its_relative_accuracy_near_zero(array):
    check(sumexp.log_softmax(array([20.0, 0])), [-math.log1p(math.exp(-20)), -20], rtol=1e-5)
    check(sumexp.cross_entropy(array([[20.0, 0]]), array([0])), math.log1p(math.exp(-20)), rtol=1e-5)


def test_cross_entropy_of_large_equal_logits(array):
    logits = array([[1e8, 1e8]], requires_grad=True)
    loss = sumexp.cross_entropy(logits, array([0]))
    check(loss, math.log(2))
    check(gradient(loss, logits), [[-0.5, 0.5]])


@pytest.mark.parametrize(("x", "temperature"), [([1e10, 0], 1), ([1e10, 0], 0.7), ([3e38, -3e38], 0.5)])
def test_the_maximum_is_subtracted_before_scaling(array, x, temperature):
    assert sumexp.softmax(array(x), temperature=temperature).tolist() == [1, 0]


def test_a_float16_row_whose_sum_overflows_float16(device):
    check(sumexp.log_softmax(torch.zeros(70_000, dtype=torch.float16, device=device)), -11.15625, rtol=0)


def test_a_column_on_which_a_running_sum_stalls(device):
    check(torch.stack(sumexp.log_softmax(torch.zeros(2**25, 2, device=device), 0).aminmax()), -25 * math.log(2))


def test_a_long_run_of_minus_infinity(device):
    x = torch.randn(100_000, device=device)
    x[:90_000] = -INF
    check(sumexp.softmax(x), x.double().softmax(0).cpu(), rtol=1e-5)


@pytest.mark.parametrize("spoilt", [[0, NAN], [0, INF], [-INF, -INF]])
def test_nan_stays_in_its_row(array, spoilt):
    check(sumexp.softmax(array([[0.0, 0], spoilt, [1, 1]])), [[0.5], [NAN], [0.5]])


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ([1, 2], {"mask": [0, 0]}),
        ([1, 2], {"lengths": 0}),
        ([1, 2], {"bias": [-INF, -INF]}),
        ([-INF, -INF], {"causal": True}),
        ([-INF, 2], {"mask": [1, 0]}),
    ],
)
def test_a_row_with_nothing_visible(array, row, options):
    x = array([row], dtype=torch.float32, requires_grad=True)
    options = {name: array(value) if isinstance(value, list) else value for name, value in options.items()}
    for function, expected in ((sumexp.softmax, 0), (sumexp.log_softmax, -INF), (sumexp.logsumexp, -INF)):
        result = function(x, **options)
        check(result, expected)
        check(gradient(result, x), 0)


@pytest.mark.parametrize("poison", [NAN, INF, -INF])
@pytest.mark.parametrize("options", [{"mask": [1, 1, 0]}, {"bias": [0, 0, -INF]}, {"lengths": 2}])
def test_hidden_places_have_no_effect(array, poison, options):
    x = array([0, 0, poison], requires_grad=True)
    options = {name: array(value) for name, value in options.items()}
    y, logs = sumexp.softmax(x, **options), sumexp.log_softmax(x, **options)
    check(y, [0.5, 0.5, 0])
    check(logs, [-math.log(2), -math.log(2), -INF])
    check(gradient(y, x, array([1, 0, poison])), [0.25, -0.25, 0])
    check(gradient(logs, x, array([1, 0, poison])), [0.5, -0.5, 0])


def test_infinities_bypass_the_cap(array):
    check(sumexp.softmax(array([-INF, 1.0]), softcap=1.0), [0, 1])


def test_lengths_are_clamped(array):
    check(sumexp.softmax(array([[0.0, 0], [0, 0]]), lengths=array([7, -1])), [[0.5], [0]])
    check(sumexp.softmax(array([0.0, 0]), lengths=7), 0.5)
    check(sumexp.softmax(array([0.0, 0]), lengths=-1), 0)


def test_logsumexp_of_empty_and_infinite_rows(array):
    x = array([[-INF, -INF], [INF, 0]], requires_grad=True)
    check(sumexp.logsumexp(x), [-INF, INF])
    check(sumexp.logsumexp(x[:, :0]), [-INF, -INF])
    check(gradient(sumexp.logsumexp(x[:1]), x), 0)


def test_a_zero_probability_meets_minus_infinity(array):
    logits = array([[0, 0, -INF]])
    check(sumexp.token_logprobs(logits, array([0]), return_entropy=True)[1], math.log(2))
    check(sumexp.kl_divergence(logits, array([[0.0, 0, 0]])), math.log(1.5))
    check(sumexp.kl_divergence(logits, logits), 0)
    check(sumexp.cross_entropy(logits, array([[0.5, 0.5, 0]])), math.log(2))


def test_label_smoothing_over_minus_infinity(array):
    check(sumexp.cross_entropy(array([[0, -INF]]), array([0]), label_smoothing=0.1), INF)


def test_an_ignored_row_that_holds_nan(array):
    logits, target = array([[NAN, 1], [0, 0]], requires_grad=True), array([-100, 1])
    logp, entropy = sumexp.token_logprobs(logits, target, return_entropy=True)
    check(sumexp.cross_entropy(logits, target, reduction="none"), [0, math.log(2)])
    check(entropy, [0, math.log(2)])
    check(gradient(sumexp.cross_entropy(logits, target), logits), [[0, 0], [0.5, -0.5]])
    check(gradient(logp + entropy, logits), [[0, 0], [-0.5, 0.5]])


def test_empty_and_zero_dimensional_arrays(array, device):
    for shape in ((0,), (0, 3), (3, 0)):
        assert sumexp.softmax(torch.zeros(shape, device=device)).shape == shape
    assert sumexp.softmax(array(5.0)).tolist() == 1


@pytest.mark.parametrize(
    ("options", "expected"), [({}, NAN), ({"reduction": "sum"}, 0), ({"normalizer": 8}, 0), ({"normalizer": 0}, 0)]
)
def test_every_target_ignored(array, options, expected):
    logits = array([[1.0, 2]], requires_grad=True)
    loss = sumexp.cross_entropy(logits, array([-100]), **options)
    check(loss, expected)
    check(gradient(loss, logits), 0)


def test_topk_with_ties_hidden_places_and_nan(array):
    values, indices = sumexp.topk_softmax(array([0.0, 9, 0, 0, 0]), 5, mask=array([1, 0, 1, 1, 1]))
    assert indices.tolist() == [0, 2, 3, 4, 1]
    check(values, [0.25, 0.25, 0.25, 0.25, 0])
    assert sorted(sumexp.topk_softmax(array([NAN, 1, NAN, 2]), 4)[1].tolist()) == [0, 1, 2, 3]


def test_a_small_view_that_reaches_far(device):
    storage = torch.empty(2**32 + 8, dtype=torch.float16, device=device)  # on the CPU, untouched pages cost nothing
    x = storage.as_strided((3, 4), (2**31, 1)).copy_(torch.randn(3, 4))
    for axis in (0, 1):
        check(sumexp.softmax(x, axis), x.double().softmax(axis).cpu(), rtol=2**-10)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**31 + 5, dtype=torch.bfloat16, device="cuda")
    x[-1] = 30
    rest = (2**31 + 4) * math.exp(-30)
    check(sumexp.log_softmax(x)[-2:], [-30, -math.log1p(rest)], rtol=2**-7)
    assert sumexp.topk_softmax(x, 1)[1].item() == 2**31 + 4


@pytest.mark.parametrize("forward", ["softmax", "log_softmax", "softmin"])
def test_a_grad_laid_out_unlike_y(device, forward):
    y, backward = getattr(sumexp, forward)(torch.randn(37, 70, device=device)), getattr(sumexp, f"{forward}_backward")
    for grad in (torch.randn(70, device=device).expand(37, 70), torch.randn(70, 37, device=device).T):
        assert_close(backward(grad, y), backward(grad.contiguous(), y))
