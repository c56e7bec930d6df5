"""Derivatives and operands of mixed types lose no accuracy, and a zero upstream gradient gives zeros."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sumexp
from cases import build, every_case

INF, NAN = math.inf, math.nan


def leaf(values, device, dtype=torch.float32):
    return torch.tensor(values, device=device, dtype=dtype, requires_grad=True)


def gradients(function, *inputs):
    """By the kernels, and by the composed form that forward mode uses."""
    everything = tuple(range(len(inputs)))
    return torch.autograd.grad(function(*inputs), inputs), torch.func.jacfwd(function, everything)(*inputs)


def test_logsumexp_of_large_scores(device):
    x, bias = leaf([1e10, 1e10], device), leaf([0, 0], device)
    for found in gradients(lambda x, bias: sumexp.logsumexp(x, bias=bias), x, bias):
        assert [each.tolist() for each in found] == [[0.5, 0.5]] * 2


SHIFT_BLIND = {
    "softmax": lambda x, t: sumexp.softmax(x, temperature=t)[0],
    "biased": lambda x, t: sumexp.log_softmax(x, temperature=t, bias=torch.zeros_like(x))[0],
    "topk": lambda x, t: sumexp.topk_softmax(x, 2, temperature=t)[0][1],
    "cross_entropy": lambda x, t: sumexp.cross_entropy(x[None], [1], temperature=t, label_smoothing=0.1),
    "entropy": lambda x, t: sumexp.token_logprobs(x[None], [1], temperature=t, return_entropy=True)[1][0],
    "kl": lambda x, t: sumexp.kl_divergence(x, x.flip(0), temperature=t),
}


@pytest.mark.parametrize("name", SHIFT_BLIND)
def test_a_shift_of_the_row_changes_no_derivative(name, device):
    temperature = leaf(0.5 if name == "biased" else 0.7, device)  # with a bias, the score itself is rounded
    near, far = (leaf([shift, shift + 1, shift + 3], device) for shift in (0, 2.0**22))
    function = SHIFT_BLIND[name]
    assert_close(gradients(function, far, temperature), gradients(function, near, temperature), rtol=1e-5, atol=1e-6)
    hessian = torch.func.hessian(function)
    assert_close(hessian(far, temperature), hessian(near, temperature), rtol=1e-5, atol=1e-6)


def test_composed_forms_do_not_overflow(device):
    x = torch.tensor([3e38, -3e38, 1e-9], device=device)
    for temperature in (0.5, 1e-50, 5e37):
        value, _ = torch.func.jvp(lambda x, t=temperature: sumexp.softmax(x, temperature=t), (x,), (x * 0,))
        assert_close(value, sumexp.softmax(x, temperature=temperature))
    close = torch.tensor([1e-9, 1, 2e-9], device=device)
    assert torch.func.jvp(lambda x: sumexp.topk_softmax(x, 3), (close,), (close,), has_aux=True)[2].tolist() == [
        1,
        2,
        0,
    ]


DOMINATED = {
    "cross_entropy": lambda x: sumexp.cross_entropy(x, [0]),
    "rows": lambda x: sumexp.cross_entropy(x, [0], reduction="none")[0],
    "weighted": lambda x: sumexp.cross_entropy(x, [0], class_weight=x.new_tensor([0.3, 1])),
    "probabilities": lambda x: sumexp.cross_entropy(x, x.new_tensor([[0.3, 0]])) / 0.3,
    "token_logprobs": lambda x: -sumexp.token_logprobs(x, [0])[0],
    "with entropy": lambda x: -sumexp.token_logprobs(x, [0], return_entropy=True)[0][0],
    "log_softmax": lambda x: -sumexp.log_softmax(x)[0, 0],
    "kl": lambda x: sumexp.kl_divergence(x.new_tensor([[200, 0]]), x)[0],
    "head": lambda x: sumexp.linear_cross_entropy(x, torch.eye(2).to(x), [0]),
}


@pytest.mark.parametrize("function", DOMINATED.values(), ids=DOMINATED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_gradient_of_a_confident_prediction(function, dtype, device):
    x, tiny = leaf([[40, 0]], device, dtype), 4.248354255291589e-18
    for (found,) in gradients(function, x):
        assert_close(found.to(dtype), x.new_tensor([[-tiny, tiny]]), rtol=1e-5, atol=0)
    (first,) = torch.autograd.grad(function(x), x, create_graph=True)
    assert_close(torch.autograd.grad(first[0, 0], x)[0], x.new_tensor([[tiny, -tiny]]), rtol=1e-5, atol=0)


WIDE_OPERANDS = {
    "bias": (lambda x, wide: sumexp.softmax(x, bias=wide([-1e7, -1e7])), [0.377541, 0.622459]),
    "number": (lambda x, wide: sumexp.softmax(x, bias=-1e9), [0.377541, 0.622459]),
    "huge bias": (lambda x, wide: sumexp.softmax(x * 0, bias=wide([-1e300, -1e300])), [0.5, 0.5]),
    "integers": (lambda x, wide: sumexp.softmax(x, bias=wide([10**9 + 1, 10**9])), [0.622459, 0.377541]),
    "topk": (lambda x, wide: sumexp.topk_softmax(x, 2, bias=wide([-1e7, -1e7]))[0], [0.622459, 0.377541]),
    "temperature": (lambda x, wide: sumexp.softmax(x[None], temperature=wide([1e-50]))[0], [0, 1]),
    "class weights": (lambda x, wide: sumexp.cross_entropy(x[None], [0], class_weight=wide([1e-50, 1.0])), 0.974077),
    "probabilities": (lambda x, wide: sumexp.cross_entropy(x[None], wide([[1e50, 0.0]]), normalizer=1e50), 0.974077),
    "grad": (lambda x, wide: sumexp.softmax_backward(wide([1e9, 1e9 + 1]), x * 0 + 0.5), [-0.25, 0.25]),
}


@pytest.mark.parametrize("name", WIDE_OPERANDS)
def test_no_operand_is_narrowed(name, device):
    function, expected = WIDE_OPERANDS[name]
    x = torch.tensor([0, 0.5], device=device)

    def call(x):
        return function(x, lambda values: torch.as_tensor(np.array(values), device=device))

    for got in (call(x), torch.func.jvp(call, (x,), (x,))[0]):
        assert_close(got, x.new_tensor(expected))
    assert_close(function(np.float32([0, 0.5]), np.array), np.float32(expected))


@pytest.mark.parametrize(("dtype", "wide"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_head_keeps_a_wider_bias(device, dtype, wide, reduction):
    hidden, weight = leaf([[0, 0.5]], device, dtype), leaf([[1, 0], [0, 1]], device, dtype)
    bias = leaf([-1e4 if wide == torch.float32 else -1e9] * 2, device, wide)
    loss = sumexp.linear_cross_entropy(hidden, weight, [0], bias=bias, reduction=reduction).sum()
    assert loss.item() == pytest.approx(0.974077)
    in_hidden, in_bias = torch.autograd.grad(loss, (hidden, bias))
    assert_close((in_hidden[0], in_bias), tuple(x.new_tensor([-0.6224593312, 0.6224593312]) for x in (hidden, bias)))


ROW_FUNCTIONS = {
    "softmax": lambda x, t: sumexp.softmax(x, temperature=t, softcap=9.0),
    "log_softmax": lambda x, t: sumexp.log_softmax(x, temperature=t),
    "logsumexp": lambda x, t: sumexp.logsumexp(x, temperature=t),
    "topk": lambda x, t: sumexp.topk_softmax(x, 1, temperature=t)[0],
    "cross_entropy": lambda x, t: sumexp.cross_entropy(x, [0, 0], reduction="none", temperature=t, z_loss=0.1),
    "smoothed": lambda x, t: sumexp.cross_entropy(x, [0, 0], reduction="none", temperature=t, label_smoothing=0.1),
    "logprobs": lambda x, t: sum(sumexp.token_logprobs(x, [0, 0], temperature=t, return_entropy=True)),
    "p": lambda x, t: sumexp.kl_divergence(x, x.new_tensor([[1, 0], [-INF, 0]]), temperature=t),
    "q": lambda x, t: sumexp.kl_divergence(x.new_tensor([[1, 0], [0, 1]]), x, temperature=t),
}


@pytest.mark.parametrize("function", ROW_FUNCTIONS.values(), ids=ROW_FUNCTIONS)
@pytest.mark.parametrize("row", [[0, 1], [-INF, 0], [-INF, -INF], [INF, 0], [NAN, 0]], ids=str)
def test_a_row_with_no_upstream_gradient_gets_and_gives_none(function, row, device):
    def found(second_row):
        inputs = leaf([[0, 1], second_row], device), leaf(0.7, device)
        return torch.autograd.grad(function(*inputs)[0].flatten()[0], inputs)

    assert not found(row)[0][1].any()
    assert_close(found(row), found([0, 0]))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: sumexp.power(sumexp.maximum(x, 0), 0.5).sum(), [0, 0.25]),
        (lambda x: sumexp.power(sumexp.minimum(-x, 0) * -1, 0.5).sum(), [0, 0.25]),
        (lambda x: sumexp.power(x, 0.5)[1], [0, 0.25]),
        (lambda x: sumexp.power(x.new_tensor([-2, math.e]), x / 4)[1], [0, math.e / 4]),
        (lambda x: sumexp.divide(1, x + 1)[1], [0, -0.04]),
        (lambda x: sumexp.divide(x, x.new_tensor([0, 2]))[1], [0, 0.5]),
        (lambda x: sumexp.multiply(x, x.new_tensor([INF, 2]))[1], [0, 2]),
    ],
)
def test_the_chain_rule_takes_zero_over_infinity(function, expected, device):
    x = leaf([-1, 4], device)
    assert_close(torch.autograd.grad(function(x), x)[0], x.new_tensor(expected))


@every_case
def test_forward_mode_by_two_backward_passes(name, device):
    """That differentiates a backward pass at an upstream gradient of zero."""
    case = build(name, device)
    got = torch.autograd.functional.jvp(case.function, case.inputs, case.inputs)
    assert_close(got, torch.func.jvp(case.function, case.inputs, case.inputs))


def test_a_reduced_loss_times_zero(device):
    logits = leaf([[NAN, 0], [0, 1]], device)
    (gradient,) = torch.autograd.grad(sumexp.cross_entropy(logits, [0, 0]) * 0, logits, create_graph=True)
    assert not gradient.any()
    assert not torch.autograd.grad(gradient.sum(), logits)[0].any()


def test_a_nan_bias_in_a_row_with_no_upstream_gradient(device):
    bias = leaf([[0, 0], [NAN, 0]], device)
    sumexp.logsumexp(torch.zeros(2, 2, device=device), bias=bias)[0].backward()
    assert bias.grad.tolist() == [[0.5, 0.5], [0, 0]]
