import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sumexp
from cases import build, every_case


@every_case
def test_first_and_second_derivatives(name, device):
    case = build(name, device)
    assert torch.autograd.gradcheck(case.function, case.requiring_grad(), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(case.function, case.requiring_grad(), fast_mode=True)


@every_case
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(name, device, reentrant):
    case = build(name, device)
    plain, recomputed = case.requiring_grad(), case.requiring_grad()
    case.function(*plain).square().sum().backward()
    checkpoint(case.function, *recomputed, use_reentrant=reentrant).square().sum().backward()
    assert_close([each.grad for each in recomputed], [each.grad for each in plain])


@every_case
def test_a_batch_of_upstream_gradients(name, device):
    case = build(name, device)
    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(case.function, case.inputs, vectorize=True), jacobian(case.function, case.inputs))


@pytest.mark.parametrize("function", [sumexp.softmax, sumexp.log_softmax, sumexp.softmin, sumexp.logsumexp])
@pytest.mark.parametrize("create_graph", [False, True])
def test_nan_at_hidden_places_reaches_no_gradient(function, device, create_graph):
    bias = torch.tensor([[0, -math.inf, 0], [-math.inf] * 3], device=device, requires_grad=True)
    hidden = bias.isinf()
    x = torch.randn(2, 3, device=device).masked_fill(hidden, math.nan).requires_grad_()
    temperature = torch.ones(2, device=device, requires_grad=True)
    y = function(x, bias=bias, temperature=temperature, softcap=5.0)
    upstream = torch.rand_like(y) if y.dim() == 1 else torch.rand_like(y).masked_fill(hidden, math.nan)
    in_x, in_bias, in_temperature = torch.autograd.grad(y, (x, bias, temperature), upstream, create_graph=create_graph)
    for gradient in (in_x, in_bias):
        assert torch.equal(gradient == 0, hidden)
        assert gradient.isfinite().all()
    assert in_temperature[0].isfinite()
    assert in_temperature[1] == 0


def test_gradients_have_their_inputs_dtypes(device):
    x = torch.randn(4, 9, device=device, dtype=torch.bfloat16, requires_grad=True)
    bias = torch.randn(9, device=device, requires_grad=True)
    upstream = torch.randn(4, 9, device=device)
    got = torch.autograd.grad(sumexp.softmax(x, bias=bias, dtype=torch.float32), (x, bias), upstream)
    assert_close(got, torch.autograd.grad(torch.softmax(x.float() + bias, -1), (x, bias), upstream))


def test_softmax_keeps_only_its_result(device):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        y = sumexp.softmax(torch.randn(4, 9, device=device, requires_grad=True))
    assert saved == [y.data_ptr()]


def test_writing_into_a_saved_tensor_is_noticed(device):
    y = sumexp.softmax(torch.randn(4, 9, device=device, requires_grad=True))
    with torch.no_grad():
        sumexp.softmax(y, out=y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_out_is_refused_where_autograd_would_record(device):
    plain = torch.zeros(4, device=device)
    for x, out in ((plain.clone().requires_grad_(), plain), (plain, plain.clone().requires_grad_())):
        with pytest.raises(RuntimeError, match=r"^softmax: out="):
            sumexp.softmax(x, out=out)
        assert not out.any()


def test_lists_serve_as_operands(device):
    logits = torch.tensor([[1e8, 1e8]], device=device, requires_grad=True)
    loss = sumexp.cross_entropy(logits, [0])
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2))
    assert logits.grad.tolist() == [[-0.5, 0.5]]
