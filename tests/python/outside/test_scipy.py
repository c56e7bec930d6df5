"""SciPy's own tests of softmax, log_softmax and logsumexp, from the installed package, run on sumexp."""

import functools

import numpy as np
import pytest
import torch
from scipy._lib._array_api import array_namespace
from scipy.special.tests import test_logsumexp as theirs

import sumexp


def with_scipys_defaults(function, device, a, axis=None, b=None, return_sign=False, **options):
    a = np.asarray(a)
    if b is not None or return_sign:
        pytest.skip("weights and signs are outside sumexp")
    if a.dtype.kind == "c":
        pytest.skip("complex input is outside sumexp")
    options["dtype"] = a.dtype if a.dtype.kind == "f" else np.float64
    if device == "cpu":
        return function(a, axis, **options)
    return function(torch.tensor(a, device=device), axis, **options).cpu().numpy()[()]


@pytest.fixture(autouse=True)
def _on_sumexp(monkeypatch, device):
    for name in ("softmax", "log_softmax", "logsumexp"):
        monkeypatch.setattr(theirs, name, functools.partial(with_scipys_defaults, getattr(sumexp, name), device))


@pytest.fixture
def xp():
    return array_namespace(np.empty(0))


@pytest.fixture
def devices():
    return ["cpu"]


TestSoftmax = theirs.TestSoftmax
TestLogSoftmax = theirs.TestLogSoftmax
TestLogSumExp = theirs.TestLogSumExp
