"""PyTorch tensors whose address and shape promise memory that is not there."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import sumexp
import sumexp.torch

CALLS = {
    "softmax: cannot take x": lambda t, x: sumexp.softmax(t),
    "log_softmax: cannot take bias": lambda t, x: sumexp.log_softmax(x, bias=t),
    "softmax: cannot take out": lambda t, x: sumexp.softmax(x, out=t),
    "kl_divergence: cannot take q_logits": lambda t, x: sumexp.kl_divergence(x.requires_grad_(), t),
    "add: cannot take b": lambda t, x: sumexp.add(x, t),
    "matmul: cannot take a": lambda t, x: sumexp.matmul(t, x.T),
    "from_dlpack: cannot take the array": lambda t, x: sumexp.from_dlpack(t),
    "logsumexp: cannot take x": lambda t, x: sumexp.torch.logsumexp(t, -1),
}


@pytest.mark.parametrize("message", CALLS)
@pytest.mark.parametrize(("first_row", "bytes_left"), [(0, 0), (2, 0), (2, 100)])
def test_a_storage_that_is_too_small_is_an_error(device, message, first_row, bytes_left):
    whole = torch.ones(8, 4, device=device)
    view = whole[first_row:]
    x = torch.ones_like(view)
    whole.untyped_storage().resize_(bytes_left)
    with pytest.raises(RuntimeError, match=f"^{message}: its storage has been freed or shrunk: it has {bytes_left} b"):
        CALLS[message](view, x)


def test_a_freed_storage_is_an_error_under_a_transform_or_a_mode():
    x, freed = torch.ones(3), torch.ones(4)[1:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"^softmax: cannot take bias: its storage has been freed"):
        torch.func.jvp(lambda x: sumexp.softmax(x, bias=freed), (x,), (x,))
    with FlopCounterMode(display=False), pytest.raises(RuntimeError, match=r"^softmax: cannot take out: its storage"):
        sumexp.softmax(x, out=freed)


def test_a_freed_scalar_is_an_error_as_an_option():
    cap = torch.ones(2)[1]
    cap.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"^softmax: cannot take softcap: its storage has been freed"):
        sumexp.softmax(torch.ones(3), softcap=cap)


def test_what_is_left_of_a_storage_can_be_read(device):
    whole = torch.ones(8, 4, device=device)
    kept, none = whole[1:2], whole[8:]
    whole.untyped_storage().resize_(32)
    assert sumexp.softmax(kept).tolist() == [[0.25] * 4]
    assert sumexp.softmax(none).shape == (0, 4)


@pytest.mark.parametrize("view", [lambda z: z, lambda z: z[2:], lambda z: z.T, torch.Tensor._neg_view])
def test_a_zero_tensor_is_zeros(device, view):
    zeros = view(torch._efficientzerotensor((4, 4), device=device))
    x = torch.randn(zeros.shape, device=device)
    assert (sumexp.softmax(zeros) == 0.25).all()
    assert torch.equal(sumexp.softmax(x, bias=zeros), sumexp.softmax(x, bias=torch.zeros_like(x)))
    assert torch.equal(sumexp.add(x, zeros), x)
    assert not sumexp.softmax_backward(zeros, sumexp.softmax(x)).any()
    assert not sumexp.to_numpy(sumexp.from_dlpack(zeros)).any()
    with pytest.raises(RuntimeError, match=r"^softmax: out is a ZeroTensor"):
        sumexp.softmax(x, out=zeros)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.functionalize])
def test_a_tensor_that_escaped_a_transform_keeps_its_values(transform):
    x, escaped = torch.randn(4, 3), []
    transform(lambda x: escaped.append(x[1:]) or x.sum())(x)
    assert torch.allclose(sumexp.softmax(escaped[0]), x[1:].softmax(-1))


def test_a_tensor_that_escaped_vmap_is_an_error():
    escaped = []
    torch.vmap(lambda x: escaped.append(x) or x)(torch.ones(4, 3))
    with pytest.raises(RuntimeError, match=r"^softmax: cannot take x: it has escaped"):
        sumexp.softmax(escaped[0])


@pytest.mark.parametrize(
    "write",
    [
        lambda x, out: sumexp.softmax(x, out=out),
        lambda x, out: sumexp.add(x, 1, out=out),
        lambda x, out: sumexp.matmul(x, x, out=out),
    ],
)
def test_an_inference_tensor_is_written_only_in_inference_mode(device, write):
    x = torch.ones(3, 3, device=device)
    with torch.inference_mode():
        out = torch.zeros_like(x)
    with pytest.raises(RuntimeError, match="out is an inference tensor"):
        write(x, out)
    with FlopCounterMode(display=False), pytest.raises(RuntimeError, match="out is an inference tensor"):
        write(x, out)
    assert not out.any()
    with torch.inference_mode():
        assert write(x, out).all()
