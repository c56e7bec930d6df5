"""PyTorch's OpInfo samples, from the installed package, with PyTorch in float64 as the reference."""

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map

import sumexp
import sumexp.torch

FUNCTIONS = {
    "softmax": sumexp.torch.softmax,
    "log_softmax": sumexp.torch.log_softmax,
    "nn.functional.softmin": sumexp.torch.softmin,
    "logsumexp": sumexp.torch.logsumexp,
    "nn.functional.cross_entropy": sumexp.torch.cross_entropy,
    "matmul": sumexp.matmul,
}
TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 2e-5, torch.float64: 1e-12}


def widened(value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return value


def check(got, exact, dtype):
    size = exact.nan_to_num(0, 0, 0).abs().max().item() if exact.numel() else 0
    assert_close(got.double(), exact, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype] * max(size, 1), equal_nan=True)


@pytest.mark.parametrize("op", [op for op in op_db if op.name in FUNCTIONS], ids=lambda op: op.full_name)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("contiguous", [True, False])
def test_samples(op, dtype, contiguous, device, record_property):
    samples = list(op.reference_inputs(device, dtype, requires_grad=True))
    record_property("samples", len(samples))
    assert samples
    for sample in samples if contiguous else (sample.noncontiguous() for sample in samples):
        x, args, kwargs = sample.input, sample.args, sample.kwargs
        x.requires_grad_()
        got, theirs = FUNCTIONS[op.name](x, *args, **kwargs), op(x, *args, **kwargs)
        assert (got.shape, got.dtype, got.is_contiguous()) == (theirs.shape, theirs.dtype, theirs.is_contiguous())

        wide_x, wide_args, wide_kwargs = tree_map(widened, (x, args, kwargs))
        exact = op(wide_x, *wide_args, **wide_kwargs)
        check(got, exact, got.dtype)
        upstream = torch.rand_like(got)
        check(torch.autograd.grad(got, x, upstream)[0], torch.autograd.grad(exact, wide_x, upstream.double())[0], dtype)
