"""sumexp.torch and accelerate(), beside PyTorch itself."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import sumexp
import sumexp.torch
from operator_calls import compiled_call, runs_on_sumexp


def classes(x):
    return torch.arange(x[:, 0].numel(), device=x.device).view_as(x[:, 0]) % x.shape[1]


ROW_LOSSES = torch.nn.CrossEntropyLoss(reduction="none")
CALLS = {
    "torch.softmax": lambda x: torch.softmax(x, 1),
    "torch.softmax-dtype": lambda x: torch.softmax(x, -1, torch.float32),
    "torch.softmax-narrowing": lambda x: torch.softmax(input=x, dim=-1, dtype=torch.bfloat16),
    "method": lambda x: x.softmax(dim=0),
    "method-axis": lambda x: x.log_softmax(axis=2),
    "special": lambda x: torch.special.log_softmax(x, 1),
    "F.softmin": lambda x: F.softmin(x, 1),
    "F.log_softmax": lambda x: F.log_softmax(x, dim=-1, dtype=torch.float64),
    "nn.Softmax2d": torch.nn.Softmax2d(),
    "logsumexp": lambda x: x.logsumexp((0, 2), keepdim=True),
    "logsumexp-one": lambda x: torch.logsumexp(x, 1),
    "cross_entropy": lambda x: F.cross_entropy(x, classes(x), ignore_index=1, label_smoothing=0.1),
    "cross_entropy-rows": lambda x: ROW_LOSSES(x, classes(x)),
    "cross_entropy-probabilities": lambda x: F.cross_entropy(x, x.detach().sigmoid(), x.new_ones(x.shape[1])),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def image(device, dtype=torch.float32):
    return torch.randn(2, 5, 3, 4, device=device).to(dtype).requires_grad_()


@every_call
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_values_types_and_layouts_are_pytorchs(call, device, dtype, autocast, layout):
    x = image(device, dtype).contiguous(memory_format=layout)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        expected = call(x)
        with sumexp.torch.accelerate():
            got = call(x)
    assert runs_on_sumexp(got)
    tolerance = {"rtol": 2e-2, "atol": 4e-2} if torch.bfloat16 in (dtype, got.dtype) else {}
    assert_close(got, expected, **tolerance)
    assert got.is_contiguous() == expected.is_contiguous()
    upstream = torch.randn_like(got)
    assert_close(torch.autograd.grad(got, x, upstream), torch.autograd.grad(expected, x, upstream), **tolerance)


@every_call
@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_checkpointing(call, device, kind, backward_inside):
    x, options = image(device), {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        options["context_fn"] = functools.partial(
            create_selective_checkpoint_contexts, lambda _, op, *args, **kwargs: "softmax" in str(op)
        )
    with sumexp.torch.accelerate():
        loss = checkpoint(lambda x: call(x.sin()).square().sum(), x, **options)
        if backward_inside:
            loss.backward()
    if not backward_inside:
        loss.backward()
    assert_close(x.grad, torch.autograd.grad(call(x.sin()).square().sum(), x)[0], rtol=1e-2, atol=1e-3)


@every_call
def test_a_compiled_function_under_accelerate(call, device):
    x = image(device)
    with sumexp.torch.accelerate():
        got, operators = compiled_call(lambda x: call(x), x)
    assert operators - {"astype", "contiguous"}
    assert_close(got, call(x))


def test_nothing_changes_outside_the_context(device):
    with sumexp.torch.accelerate():
        pass
    assert not runs_on_sumexp(image(device).softmax(0))


@pytest.mark.parametrize("rank", [1, 2, 3, 4])
@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "Softmin"])
def test_modules_and_their_default_axes(name, rank):
    x = torch.randn((3,) * rank, requires_grad=True)
    with pytest.warns(UserWarning, match="Implicit dimension"):
        got, expected = getattr(sumexp.torch, name)()(x), getattr(torch.nn, name)()(x)
    assert runs_on_sumexp(got)
    assert_close(got, expected)


def test_loss_and_logsumexp_modules(device):
    x, options = image(device), {"weight": torch.rand(5, device=device), "ignore_index": 2, "label_smoothing": 0.2}
    assert_close(sumexp.torch.CrossEntropyLoss(**options)(x, classes(x)), F.cross_entropy(x, classes(x), **options))
    assert_close(sumexp.torch.LogSumExp(1, keepdim=True)(x), x.logsumexp(1, True))


def test_what_sumexp_does_not_take_goes_on_to_pytorch():
    integers, complexes, deep = torch.arange(4), torch.randn(4, dtype=torch.complex64), torch.randn((1,) * 17 + (3,))
    nested = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(1, 3)], layout=torch.jagged)
    out = torch.empty(0)

    def calls():
        return [
            integers.softmax(0, dtype=torch.float32),
            integers.logsumexp(0),
            complexes.logsumexp(0),
            deep.softmax(-1),
            nested.softmax(-1).values(),
            torch.logsumexp(deep, -1, out=out).clone(),
        ]

    with sumexp.torch.accelerate():
        got = calls()
        with pytest.raises(IndexError, match="Dimension out of range"):
            torch.zeros(3).softmax(1)
    assert_close(got, calls())
