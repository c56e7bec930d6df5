"""Any type of number serves wherever a number does, on any device."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

import sumexp

TWOS = [2, 2.0, Fraction(2), Decimal(2), np.array(2.0), np.array(2), np.array(Fraction(2))]
TWOS += [kind(2) for kind in (np.float16, np.float32, np.float64, np.longdouble, np.int8, np.int64, np.uint64)]
TRUTHS = [True, 1, np.True_, np.int64(1), np.array(True)]


def results(x, target, two, truth):
    return [
        sumexp.softmax(x, temperature=two, softcap=two, lengths=two),
        sumexp.logsumexp(x, bias=two, mask=truth, causal=truth),
        sumexp.cross_entropy(x, target, normalizer=two, z_loss=two, temperature=truth),
        sumexp.multiply(x, two),
        sumexp.subtract(two, x),
        sumexp.add(truth, x),
    ]


def cases():
    return pytest.mark.parametrize(("two", "truth"), [(two, TRUTHS[i % 5]) for i, two in enumerate(TWOS)], ids=repr)


@cases()
def test_every_type_of_number(device, two, truth):
    x, target = torch.randn(3, 4), torch.arange(3)
    got = results(x.to(device), target.to(device), two, truth)
    torch.testing.assert_close([each.cpu().float() for each in got], results(x, target, 2.0, True))


@pytest.mark.parametrize("two", [Fraction(2), Decimal(2)])
def test_a_python_number_yields_to_the_dtype_of_an_array(two):
    assert sumexp.multiply(np.ones(2, np.float16), two).dtype == np.float16


@pytest.mark.gpu
@cases()
def test_every_type_of_number_can_be_captured(two, truth):
    x, target = torch.zeros(3, 4, device="cuda"), torch.arange(3, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = results(x, target, two, truth)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(captured, results(x, target, two, truth))


@pytest.mark.gpu
def test_a_scalar_on_the_host_is_no_out_for_a_gpu():
    with pytest.raises(ValueError, match=r"^softmax: out"):
        sumexp.softmax(torch.zeros((), device="cuda"), out=torch.zeros(()))
