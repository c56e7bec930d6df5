"""`out=` on every function with one result, and the backward functions, which serve arrays that have no autograd."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sumexp as sx

ONE_RESULT = {
    "logsumexp": lambda x, t, **out: sx.logsumexp(x, **out),
    "logsumexp-keepdims": lambda x, t, **out: sx.logsumexp(x, (0, 2), keepdims=True, **out),
    "logsumexp_backward": lambda x, t, **out: sx.logsumexp_backward(x[..., 0], x, **out),
    "cross_entropy": lambda x, t, **out: sx.cross_entropy(x, t, **out),
    "cross_entropy-rows": lambda x, t, **out: sx.cross_entropy(x, t, reduction="none", **out),
    "cross_entropy_backward": lambda x, t, **out: sx.cross_entropy_backward(2, x, t, **out),
    "token_logprobs": lambda x, t, **out: sx.token_logprobs(x, t, **out),
    "token_logprobs-several": lambda x, t, **out: sx.token_logprobs(x, torch.stack([t, t], -1), **out),
    "token_logprobs_backward": lambda x, t, **out: sx.token_logprobs_backward(1.0, x, t, entropy_grad=0.5, **out),
    "kl_divergence": lambda x, t, **out: sx.kl_divergence(x, x.flip(0), **out),
    "kl_divergence_backward": lambda x, t, **out: sx.kl_divergence_backward(1.0, x, x.flip(0), "q", **out),
    "distillation_loss": lambda x, t, **out: sx.distillation_loss(x, x.flip(0), keep=t > 0, **out),
    "distillation_loss_backward": lambda x, t, **out: sx.distillation_loss_backward(2, x, x.flip(0), beta=0.5, **out),
    "linear_cross_entropy": lambda x, t, **out: sx.linear_cross_entropy(x, x[0], t, **out),
    "linear_cross_entropy-rows": lambda x, t, **out: sx.linear_cross_entropy(x, x[0], t, reduction="none", **out),
    "linear_token_logprobs": lambda x, t, **out: sx.linear_token_logprobs(x, x[0], t, **out),
    "contiguous": lambda x, t, **out: sx.contiguous(x, **out),
    "astype": lambda x, t, **out: sx.astype(x, "float16", **out),
    "sum_to": lambda x, t, **out: sx.sum_to(x, (4, 1), **out),
    "sum_to-integers": lambda x, t, **out: sx.sum_to(t, 4, **out),
}
every_call = pytest.mark.parametrize("call", ONE_RESULT.values(), ids=ONE_RESULT)


@pytest.fixture
def inputs(device):
    return torch.randn(3, 4, 50, device=device), torch.randint(4, (3, 4), device=device)


@every_call
@pytest.mark.parametrize("compiled", [False, True])
def test_a_strided_out_gets_the_result_and_nothing_else(call, inputs, compiled):
    expected = call(*inputs)
    storage = expected.new_full((*expected.shape[::-1], 2), 7)
    out = storage[..., 0].permute(tuple(reversed(range(expected.dim()))))
    function = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    assert function(*inputs, out=out) is out
    assert_close(out, expected)
    assert (storage[..., 1] == 7).all()


@every_call
def test_a_reversed_out_in_numpy(call):
    x, target = torch.randn(3, 4, 50), torch.randint(4, (3, 4))
    expected = call(x, target).numpy()
    out = np.zeros_like(expected)[(*[slice(None, None, -1)] * expected.ndim, ...)]
    assert call(x, target, out=out) is out
    np.testing.assert_allclose(out, expected, 1e-5, 1e-6)


@every_call
def test_a_wrong_out_is_refused(call, inputs):
    expected = call(*inputs)
    with pytest.raises(ValueError, match="out has shape"):
        call(*inputs, out=expected[None].clone())
    with pytest.raises(TypeError, match="out has dtype"):
        call(*inputs, out=expected.double())


def test_out_may_replace_the_logits_but_not_overlap_them(inputs):
    x, target = inputs
    with pytest.raises(ValueError, match="logsumexp: out overlaps x"):
        sx.logsumexp(x, out=x[..., 0])
    with pytest.raises(ValueError, match="token_logprobs: out needs a call with one result"):
        sx.token_logprobs(x, target, return_entropy=True, out=x.new_zeros(3, 4))
    several = torch.zeros_like(x, dtype=torch.int32)
    with pytest.raises(ValueError, match="out overlaps target"):
        sx.token_logprobs_backward(1.0, x, several, out=several.view(x.dtype))
    expected = sx.cross_entropy_backward(1.0, x, target)
    assert_close(sx.cross_entropy_backward(1.0, x, target, out=x), expected)


def test_the_backward_functions_give_autograds_gradients(device):
    def plain(x):
        return x.detach().numpy() if device == "cpu" else sx.from_dlpack(x.detach())

    def check(forward, backward, *learned):
        results = forward(*learned)
        results = results if isinstance(results, tuple) else (results,)
        grads = [torch.randn_like(each) for each in results]
        found = backward(*map(plain, (*grads, *learned)))
        found = [torch.from_dlpack(each) for each in (found if isinstance(found, tuple) else (found,))]
        assert_close(found, torch.autograd.grad(results, learned, grads))

    x, q, weight, bias = (torch.randn(s, device=device, requires_grad=True) for s in ((5, 9), (5, 9), (7, 9), (7,)))
    target = torch.tensor([0, 6, -100, 3, 3], device=device)
    t, scaled, smoothed = plain(target), {"temperature": 0.7, "softcap": 3.0}, {"label_smoothing": 0.1}
    check(lambda x: sx.logsumexp(x, 0, **scaled), lambda g, x: sx.logsumexp_backward(g, x, 0, **scaled), x)
    check(
        lambda x: sx.cross_entropy(x, target, **smoothed),
        lambda g, x: sx.cross_entropy_backward(g, x, t, **smoothed),
        x,
    )
    check(
        lambda x: sx.token_logprobs(x, target, return_entropy=True),
        lambda g, e, x: sx.token_logprobs_backward(g, x, t, entropy_grad=e),
        x,
    )
    check(sx.kl_divergence, lambda *given: tuple(sx.kl_divergence_backward(*given, side) for side in "pq"), x, q)
    check(
        lambda x: sx.distillation_loss(x, q.detach(), beta=0.25, **scaled),
        lambda g, x: sx.distillation_loss_backward(g, x, plain(q.detach()), beta=0.25, **scaled),
        x,
    )
    check(sx.matmul, sx.matmul_backward, bias, weight)
    check(
        lambda x, w, b: sx.linear_cross_entropy(x, w, target, bias=b, **scaled),
        lambda g, x, w, b: sx.linear_cross_entropy_backward(g, x, w, t, bias=b, **scaled),
        *(x, weight, bias),
    )
    check(
        lambda x, w: sx.linear_token_logprobs(x, w, target, return_entropy=True),
        lambda g, e, x, w: sx.linear_token_logprobs_backward(g, x, w, t, entropy_grad=e)[:2],
        *(x, weight),
    )


def test_only_wanted_gradients_are_taken():
    x, weight, target = np.ones((2, 3)), np.ones((4, 3)), [0, 1]
    found = sx.linear_cross_entropy_backward(1, x, weight, target, wanted=["weight", "bias"])
    assert [each is None for each in found] == [True, False, True]
    assert sx.matmul_backward(x @ weight.T, x, weight.T, wanted="a")[1] is None
    with pytest.raises(ValueError, match="matmul_backward: wanted must name"):
        sx.matmul_backward(x, x, x, wanted=["c"])
    with pytest.raises(ValueError, match="kl_divergence_backward: side must be"):
        sx.kl_divergence_backward(1, x, x, -1)
