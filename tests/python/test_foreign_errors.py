"""An error that a signal handler, a mode or the caller's own object raises during a call comes out unchanged."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import sumexp.torch

pytestmark = pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError, TypeError, ValueError])


class RaisingMode(TorchFunctionMode):
    def __init__(self, error, calls_before):
        super().__init__()
        self.error, self.left = error, calls_before

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.left -= 1
        if self.left == -1:
            raise self.error
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "function",
    [
        lambda x, out, one: sumexp.softmax(x, one, softcap=one, bias=x, causal=one, out=out),
        lambda x, out, one: sumexp.torch.softmax(x, 0),
        lambda x, out, one: sumexp.torch.logsumexp(x, 0),
        lambda x, out, one: sumexp.torch.cross_entropy(x, x),
    ],
)
def test_an_error_of_a_torch_function_mode(kind, function):
    arguments = torch.ones(3, 3), torch.ones(3, 3), torch.tensor(1)

    def call(mode):
        with mode:
            function(*arguments)

    call(counting := RaisingMode(None, -1))
    assert counting.left < -4
    for calls_before in range(-1 - counting.left):
        with pytest.raises(kind) as caught:
            call(mode := RaisingMode(kind("theirs"), calls_before))
        assert caught.value is mode.error


@pytest.mark.parametrize(
    ("method", "role"),
    [
        ("__float__", "softcap"),
        ("__index__", "axis"),
        ("__bool__", "causal"),
        ("__array__", "bias"),
        ("__hash__", "dtype"),
        ("__repr__", "softcap"),
    ],
)
def test_an_error_while_an_argument_is_converted(kind, method, role):
    error = kind("theirs")

    def interrupted(*_, **__):
        raise error

    with pytest.raises(kind) as caught:
        sumexp.softmax(np.ones((2, 2)), **{role: type("Argument", (), {method: interrupted})()})
    assert caught.value is error
