"""Transforms and compilers take the calls that eager mode takes, refuse the others alike, and lose no derivative."""

import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close

import sumexp
from operator_calls import OperatorCalls

TARGET, WEIGHT = torch.tensor([2, 0]), torch.linspace(-1, 1, 24).view(4, 6)
BAD_OPTIONS = {
    "float mask": lambda x: sumexp.softmax(x, mask=x.new_tensor([0, -math.inf, 0] * 2)),
    "bool bias": lambda x: sumexp.logsumexp(x, bias=x > 0),
    "wide bias": lambda x: sumexp.softmax(x, bias=x.new_zeros(3, 2, 6)),
    "temperature": lambda x: sumexp.log_softmax(x, temperature=-1),
    "temperature's shape": lambda x: sumexp.softmax(x, temperature=x.new_ones(2, 1)),
    "softcap": lambda x: sumexp.softmin(x, softcap=0.0),
    "causal": lambda x: sumexp.softmax(x[0], causal=True),
    "lengths": lambda x: sumexp.softmax(x, lengths=1.5),
    "axis": lambda x: sumexp.softmax(x, 2),
    "repeated axis": lambda x: sumexp.logsumexp(x, (1, -1)),
    "dtype": lambda x: sumexp.softmax(x, dtype="int32"),
    "k": lambda x: sumexp.topk_softmax(x, 7)[0],
    "reduction": lambda x: sumexp.cross_entropy(x, TARGET.to(x.device), reduction="avg"),
    "smoothing": lambda x: sumexp.cross_entropy(x, TARGET.to(x.device), label_smoothing=2.0),
    "normalizer": lambda x: sumexp.cross_entropy(x, TARGET.to(x.device), normalizer=-1),
    "target's shape": lambda x: sumexp.cross_entropy(x, TARGET[:1].to(x.device)),
    "class weights": lambda x: sumexp.cross_entropy(x, TARGET.to(x.device), class_weight=x.new_ones(7)),
    "q's shape": lambda x: sumexp.kl_divergence(x, x[:1]),
    "head": lambda x: sumexp.linear_cross_entropy(x, WEIGHT.to(x.device), TARGET.to(x.device), temperature=0.0),
    "backward": lambda x: sumexp.softmax_backward(x, x, softcap=2.0),
    "window": lambda x: sumexp.softmax(x, window=3),
    "window's side": lambda x: sumexp.softmax(x, window=(1.5, None)),
    "window's axis": lambda x: sumexp.softmax(x, 0, window=(1, 1)),
    "sink": lambda x: sumexp.logsumexp(x, sink=x),
    "loss's mask": lambda x: sumexp.kl_divergence(x, x, mask=x),
    "several targets": lambda x: sumexp.token_logprobs(x, TARGET[None].to(x.device)),
    "flag": lambda x: sumexp.softmax(x, causal="yes"),
    "sum_to": lambda x: sumexp.sum_to(x, (3, 1)),
    "add": lambda x: sumexp.add(x, x.T),
    "matmul": lambda x: sumexp.matmul(x, x),
}
BAD_VALUES = {
    "target": lambda x: sumexp.cross_entropy(x, torch.tensor([2, 6], device=x.device)),
    "negative target": lambda x: sumexp.token_logprobs(x, torch.tensor([-100, -1], device=x.device)),
    "head's target": lambda x: sumexp.linear_cross_entropy(x, WEIGHT.to(x.device), TARGET.to(x.device) * 2),
    "temperature": lambda x: sumexp.softmax(x, temperature=x.new_tensor([1, -1])),
}


def with_dual(call, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(call(forward_ad.make_dual(x, x))).primal


TRANSFORMS = {
    "jvp": lambda call, x: torch.func.jvp(call, (x,), (x,))[0],
    "dual": with_dual,
    "vmap": lambda call, x: torch.vmap(call)(x.expand(3, *x.shape))[1],
    "vjp": lambda call, x: torch.func.vjp(call, x)[0],
    "vmap of jvp": lambda call, x: torch.vmap(lambda x: torch.func.jvp(call, (x,), (x,))[0])(x[None])[0],
}
every_transform = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


def assert_same_error(plain, other):
    with pytest.raises((ValueError, TypeError, IndexError)) as expected:
        plain()
    with pytest.raises(expected.type) as got:
        other()
    assert str(got.value) == str(expected.value)


@every_transform
@pytest.mark.parametrize("call", BAD_OPTIONS.values(), ids=BAD_OPTIONS)
def test_bad_options(transform, call, device):
    x = torch.zeros(2, 6, device=device)
    assert_same_error(lambda: call(x), lambda: transform(call, x))


@pytest.mark.parametrize("call", [*BAD_OPTIONS.values(), *BAD_VALUES.values()])
def test_bad_calls_under_compile(call):
    x = torch.zeros(2, 6)
    torch.compiler.reset()
    assert_same_error(lambda: call(x), lambda: torch.compile(lambda x: call(x).sin(), backend="aot_eager")(x))
    with pytest.raises((ValueError, TypeError, IndexError)) as expected:
        call(x)
    torch.compiler.reset()
    with pytest.raises(expected.type) as got:
        torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")(x)
    assert str(got.value).startswith(str(expected.value))  # PyTorch adds where it was tracing


@pytest.mark.parametrize("call", BAD_OPTIONS.values(), ids=BAD_OPTIONS)
def test_bad_options_on_meta_tensors(call):
    assert_same_error(lambda: call(torch.zeros(2, 6)), lambda: call(torch.zeros(2, 6, device="meta")))


@every_transform
@pytest.mark.parametrize("call", BAD_VALUES.values(), ids=BAD_VALUES)
def test_bad_values(transform, call, device):
    x = torch.zeros(2, 6, device=device)
    if device == "cpu":
        assert_same_error(lambda: call(x), lambda: transform(call, x))
    else:
        assert call(x).isnan().any()
        assert_close(transform(call, x), call(x), equal_nan=True)


def test_a_bad_target_in_one_sample_of_a_batch():
    with pytest.raises(IndexError, match="target 6 is out of range"):
        torch.vmap(sumexp.cross_entropy)(torch.zeros(2, 2, 6), torch.tensor([[0, -100], [2, 6]]))


@pytest.mark.parametrize(
    "call",
    [
        lambda real, meta: sumexp.softmax(real, bias=meta),
        lambda real, meta: sumexp.softmax(meta, mask=real > 0),
        lambda real, meta: sumexp.softmax(real[0, 0], bias=meta[0, 0]),
        lambda real, meta: sumexp.softmax(real, temperature=meta[0, 0]),
        lambda real, meta: sumexp.softmax(real, out=meta),
        lambda real, meta: sumexp.cross_entropy(real.requires_grad_(), meta[0].long()),
        lambda real, meta: sumexp.linear_cross_entropy(real, meta, real[0].long()),
        lambda real, meta: sumexp.matmul(real, meta),
        lambda real, meta: sumexp.add(real, meta),
    ],
)
def test_meta_tensors_do_not_mix_with_real_ones(call, device):
    with pytest.raises(ValueError, match="is on meta"):
        call(torch.zeros(3, 3, device=device), torch.zeros(3, 3, device="meta"))


@pytest.mark.parametrize(
    "call",
    [
        sumexp.softmax,
        sumexp.logsumexp,
        lambda x: sumexp.topk_softmax(x, 2),
        lambda x: sumexp.kl_divergence(x, x),
        lambda x: sumexp.cross_entropy(x, TARGET.to(x.device), reduction="none"),
    ],
)
def test_vmap_is_one_call_of_the_kernel(call, device):
    with OperatorCalls() as seen:
        torch.vmap(call)(torch.zeros(3, 2, 6, device=device))
    assert [arguments[0].shape for _, arguments in seen.calls] == [(3, 2, 6)]


class Head(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, hidden, weight):
        return self.function(hidden, weight, TARGET)


def with_early_gradients(hidden, weight, target):
    """The operator that programs of format 1 hold."""
    options = -1, None, -100, "mean", None, 0.0, 0.0, None, None, True, True, False, None, 1.0
    return torch.ops.sumexp.linear_cross_entropy_with_gradients(hidden, weight, None, None, 10**9, target, *options)[0]


def plain_loss(hidden, weight, target):
    return F.cross_entropy(hidden @ weight.T, target)


HEADS = {
    "loss": (sumexp.linear_cross_entropy, plain_loss),
    "early": (with_early_gradients, plain_loss),
    "logprobs": (lambda *given: -sumexp.linear_token_logprobs(*given).mean(), plain_loss),
}


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("exported", [False, True])
def test_every_derivative_of_a_head(name, exported):
    inputs = tuple(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 6), (4, 6)))
    ours, plain = map(Head, HEADS[name])
    ours = torch.export.export(ours, inputs).module() if exported else ours

    def derivatives(head):
        changed = head(*inputs)
        changed /= 4
        return (
            torch.autograd.grad(changed, inputs),
            torch.autograd.functional.hessian(head, inputs),
            torch.autograd.functional.jacobian(head, inputs, vectorize=True),
            torch.func.jvp(head, inputs, inputs),
            torch.func.grad(head)(*inputs),
            torch.vmap(torch.func.grad(head), (0, None))(inputs[0][None], inputs[1]),
        )

    assert_close(derivatives(ours), derivatives(plain))


def test_a_compiled_head_takes_its_gradients_early():
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(Head(sumexp.linear_cross_entropy), backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(torch.randn(2, 6, requires_grad=True), WEIGHT)
    assert "linear_cross_entropy_with_gradients" in graphs[0].code


def test_compositions_of_transforms():
    x = torch.randn(3, 2, 6)

    class Loss(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x):
            return self.function(x, TARGET)

    def results(loss):
        torch.compiler.reset()
        return (
            torch.compile(lambda x: torch.func.jvp(loss, (x,), (x,)), fullgraph=True, backend="aot_eager")(x[0]),
            torch.func.functionalize(torch.func.grad(loss))(x[0]),
            torch.vmap(torch.func.functionalize(loss))(x),
            torch.vmap(torch.export.export(loss, (x[0],)).module())(x),
            torch.autograd.functional.hessian(loss, x[0], vectorize=True),
        )

    assert_close(results(Loss(sumexp.cross_entropy)), results(Loss(F.cross_entropy)))


def test_options_of_any_type_in_every_derivative():
    x, cap = torch.randn(6, dtype=torch.float64, requires_grad=True), torch.tensor(2.0)

    def loss(x):
        return sumexp.cross_entropy(x, 1, np.int64(0), label_smoothing=Fraction(1, 4), z_loss=Decimal(0))

    assert torch.autograd.gradcheck(loss, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, x)
    total = sumexp.logsumexp(x, np.array([0]), softcap=cap, bias=x)
    cap += 1
    assert_close(*(torch.autograd.grad(each, x) for each in (total, (2 * (x / 2).tanh() + x).logsumexp(0))))


def test_topk_values_may_change_in_place(device):
    for renormalize in (False, True):
        x = torch.tensor([[0.0, 1, 2]], device=device, requires_grad=True)
        weights, _ = sumexp.topk_softmax(x, 2, renormalize=renormalize)
        weights /= weights.sum(-1, keepdim=True)
        weights[0, 0].backward()
        assert_close(x.grad, x.new_tensor([[0, -0.196612, 0.196612]]))


WITH_A_NUMBER = {
    "temperature": lambda x, target, number: sumexp.softmax(x, temperature=number),
    "softcap": lambda x, target, number: sumexp.logsumexp(x, softcap=number),
    "bias": lambda x, target, number: sumexp.logsumexp(x, bias=number),
    "normalizer": lambda x, target, number: sumexp.cross_entropy(x, target, normalizer=number),
    "grad_scale": lambda x, target, number: sumexp.cross_entropy(x, target, grad_scale=number),
    "smoothing": lambda x, target, number: sumexp.cross_entropy(x, target, label_smoothing=number, z_loss=number / 9),
    "head": lambda x, target, number: sumexp.linear_cross_entropy(x, x, target % 2, normalizer=number),
    "multiply": lambda x, target, number: sumexp.multiply(x, number),
}


def value_and_gradient(function, x, *rest):
    value = function(x, *rest)
    return value.detach().clone(), torch.autograd.grad(value.square().sum(), x)[0].clone()


@pytest.mark.parametrize("call", WITH_A_NUMBER.values(), ids=WITH_A_NUMBER)
@pytest.mark.parametrize("kind", [float, np.float32, np.float64])
def test_a_changing_number_compiles_twice_at_most(call, kind, device):
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    x, target = torch.randn(2, 6, device=device, requires_grad=True), TARGET.to(device)
    for step in range(1, 12):
        with torch.compiler.set_stance("default" if step <= 2 else "fail_on_recompile"):
            got = value_and_gradient(compiled, x, target, kind(step / 13))
        assert_close(got, value_and_gradient(call, x, target, kind(step / 13)))


@pytest.mark.parametrize("kind", [float, np.float32])
def test_a_changing_number_under_inductor(kind, device):
    def step(x, number):
        return sumexp.softmax(x * 2, temperature=number).sin()

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead" if device == "cuda" else None)
    x = torch.randn(2, 6, device=device, requires_grad=True)
    for number in range(1, 12):
        with torch.compiler.set_stance("default" if number <= 2 else "fail_on_recompile"):
            got = value_and_gradient(compiled, x, kind(number / 3))
        assert_close(got, value_and_gradient(step, x, kind(number / 3)))


@pytest.mark.parametrize("call", WITH_A_NUMBER.values(), ids=WITH_A_NUMBER)
@pytest.mark.parametrize("kind", [int, np.float16, np.float32, np.int64, np.array, Fraction, Decimal])
def test_a_number_of_any_type_can_be_captured(call, kind, device):
    x, target = torch.randn(2, 6, dtype=torch.float64, device=device, requires_grad=True), TARGET.to(device)
    expected = value_and_gradient(call, x.detach().requires_grad_(), target, 1.0)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = value_and_gradient(call, x, target, kind(1))
        graph.replay()
    else:
        got = value_and_gradient(call, x, target, kind(1))
    assert_close(got, expected, rtol=1e-3, atol=1e-3)
