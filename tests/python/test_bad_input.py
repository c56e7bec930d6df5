"""Each error has the usual class, starts with the operation, gives the offending values, and writes nothing."""

import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sumexp

X = np.zeros((4, 6), np.float32)
TARGET = np.zeros(4, np.int64)


def raises(error, operation, *words):
    return pytest.raises(error, match=f"^{operation}: " + "".join(f"(?=.*{re.escape(word)})" for word in words))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"axis": 2}, IndexError, ["axis 2"]),
        ({"axis": -3}, ValueError, ["axis -3"]),
        ({"axis": 2**40}, IndexError, [str(2**40)]),
        ({"axis": 2**70}, ValueError, ["axis"]),
        ({"axis": (1, -1)}, ValueError, ["repeated", "(1, -1)"]),
        ({"axis": 1.0}, TypeError, ["axis", "1.0"]),
        ({"mask": torch.ones(4, 5, dtype=torch.bool)}, ValueError, ["mask", "(4, 5)", "(4, 6)"]),
        ({"bias": torch.ones(2, 4, 6)}, ValueError, ["bias", "(2, 4, 6)", "(4, 6)"]),
        ({"mask": torch.ones(4, 6)}, TypeError, ["mask != 0", "bias="]),
        ({"bias": torch.ones(6, dtype=torch.bool)}, TypeError, ["mask="]),
        ({"lengths": torch.ones(4, 1, dtype=torch.int64)}, ValueError, ["lengths", "(4, 1)"]),
        ({"lengths": torch.ones(4)}, TypeError, ["lengths", "float32"]),
        ({"lengths": 2, "axis": None}, ValueError, ["lengths", "one axis"]),
        ({"causal": True, "axis": 0}, ValueError, ["causal", "last axis"]),
        ({"temperature": torch.ones(6)}, ValueError, ["temperature", "(6,)"]),
        ({"temperature": "hot"}, TypeError, ["temperature"]),
        *(({"temperature": t}, ValueError, ["temperature", str(t)]) for t in (0, -1, math.inf, math.nan)),
        *(({"softcap": c}, ValueError, ["softcap", str(c)]) for c in (0, -1, math.inf, math.nan)),
        ({"dtype": torch.int32}, TypeError, ["int32"]),
        ({"dtype": "real"}, TypeError, ["dtype", "real"]),
    ],
)
def test_bad_options(device, options, error, words):
    x, out = torch.zeros(4, 6, device=device), torch.full((4, 6), 7.0, device=device)
    options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
    with raises(error, "softmax", *words):
        sumexp.softmax(x, out=out, **options)
    assert (out == 7).all()
    with raises(error, "log_softmax", *words):
        sumexp.log_softmax(x.requires_grad_(), **options)


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        (torch.arange(3), TypeError, ["int64", "dtype="]),
        (np.zeros(3, complex), TypeError, ["complex128"]),
        (torch.zeros(3, dtype=torch.complex64), TypeError, ["complex64"]),
        (torch.zeros(3, dtype=torch.float8_e4m3fn), TypeError, ["float8"]),
        (np.zeros(3, object), TypeError, ["object"]),
        (None, TypeError, ["object"]),
        (np.ma.masked_array([1.0, 2], [0, 1]), TypeError, ["mask="]),
        ([[1.0], [1.0, 2.0]], ValueError, ["x is not an array"]),
        (np.zeros((1,) * 17), ValueError, ["16"]),
        (torch.zeros((1,) * 17), ValueError, ["16"]),
        (torch.zeros(1).expand(2**30, 2**30), ValueError, [str(2**30)]),
        (torch.eye(3).to_sparse(), TypeError, ["sparse"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_bad_scores(x, error, words):
    with raises(error, "softmax", *words):
        sumexp.softmax(x)


def test_bad_out(device):
    storage = torch.zeros(25, device=device)
    x = storage[:24].view(4, 6)
    for out, error, words in [
        (x.new_zeros(6, 4), ValueError, ["(6, 4)", "(4, 6)"]),
        (x.double(), TypeError, ["float64", "float32"]),
        (x.new_zeros(6).expand(4, 6), ValueError, ["overlaps itself"]),
        (storage[1:].view(4, 6), ValueError, ["partly overlaps x"]),
        (x.tolist(), TypeError, ["out must be an array"]),
    ]:
        with raises(error, "softmax", *words):
            sumexp.softmax(x, out=out)
    assert not storage.any()


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_read_only_out(dtype):
    with raises(ValueError, "softmax", "read-only"):
        sumexp.softmax(X, out=np.frombuffer(bytes(96), dtype).reshape(4, 6))


@pytest.mark.parametrize(
    ("operation", "arguments", "options", "error", "words"),
    [
        ("topk_softmax", (X, 7), {}, ValueError, ["7", "6"]),
        ("topk_softmax", (X, -1), {}, ValueError, ["-1"]),
        ("topk_softmax", (X, 1, None), {}, ValueError, ["one axis"]),
        ("softmax_backward", (X, X), {"softcap": 1}, ValueError, ["x is needed"]),
        ("softmax_backward", (X[1:], X), {}, ValueError, ["(3, 6)", "(4, 6)"]),
        ("cross_entropy", (X, TARGET[1:]), {}, ValueError, ["(3,)", "(4,)"]),
        ("cross_entropy", (X, TARGET.astype(float)), {}, ValueError, ["probabilities", "(4,)"]),
        ("cross_entropy", (X, TARGET, (0, 1)), {}, ValueError, ["one axis", "(0, 1)"]),
        ("cross_entropy", (X, TARGET + 6), {}, IndexError, ["target 6", "6 classes"]),
        ("cross_entropy", (X, TARGET), {"reduction": "avg"}, ValueError, ["'avg'"]),
        ("cross_entropy", (X, TARGET), {"class_weight": np.ones(4)}, ValueError, ["(4,)", "(6,)"]),
        ("cross_entropy", (X, TARGET), {"label_smoothing": 1.5}, ValueError, ["1.5"]),
        ("token_logprobs", (X, TARGET - 1), {}, IndexError, ["target -1"]),
        ("kl_divergence", (X, X.T), {}, ValueError, ["(6, 4)", "(4, 6)"]),
        ("logsumexp", (X,), {"temperature": [1, 1, -2, 1]}, ValueError, ["temperature", "-2"]),
        ("explain", ("softer", X), {}, ValueError, ["softer"]),
    ],
)
def test_other_operations(operation, arguments, options, error, words):
    with raises(error, operation, *words):
        getattr(sumexp, operation)(*arguments, **options)


def test_a_failed_allocation_leaves_the_library_working():
    with raises(MemoryError, "softmax", "bytes"):
        sumexp.softmax(np.broadcast_to(np.float32(0), (2**25, 2**25)))
    assert sumexp.softmax([0.0, 0.0]).tolist() == [0.5, 0.5]


@pytest.mark.gpu
def test_operands_on_different_devices():
    with raises(ValueError, "softmax", "bias", "cpu", "cuda:0"):
        sumexp.softmax(torch.zeros(3, device="cuda"), bias=torch.zeros(3))


@pytest.mark.gpu
def test_bad_values_on_a_gpu_give_nan_in_their_row():
    x = torch.zeros(3, 5, device="cuda")
    losses = sumexp.cross_entropy(x, torch.tensor([5, 0, -1], device="cuda"), reduction="none")
    y = sumexp.softmax(x, temperature=torch.tensor([0.0, 1, -1], device="cuda"))
    assert losses.isnan().tolist() == y.isnan().all(1).tolist() == [True, False, True]


ODDITIES = [
    *(None, True, 0, -1, 3, 2**63, 10**400, 0.5, math.nan, 1j, "mean", b"", (), (0, 1), [], [[]], {}, ..., np.float32),
    *(X, X.T, X[:0], X[0], X[:, ::-1], TARGET, X > 0, np.array(2.0), np.array(["a"]), np.zeros(2, "f4,f4")),
    *(torch.zeros(4, 6), torch.zeros(4, 6, requires_grad=True), torch.tensor(1), torch.zeros(4, dtype=torch.uint8)),
]
SCORES = ["axis", "temperature", "softcap", "bias", "mask", "lengths", "causal"]
PARAMETERS = {
    sumexp.softmax: ({"x": X}, [*SCORES, "dtype"]),
    sumexp.log_softmax_backward: ({"grad": X, "y": X}, [*SCORES, "x"]),
    sumexp.logsumexp: ({"x": X}, [*SCORES, "keepdims", "dtype"]),
    sumexp.topk_softmax: ({"x": X, "k": 2}, [*SCORES, "renormalize"]),
    sumexp.cross_entropy: (
        {"logits": X, "target": TARGET},
        ["axis", "class_weight", "ignore_index", "reduction", "normalizer", "label_smoothing", "z_loss", "temperature"],
    ),
    sumexp.token_logprobs: ({"logits": X, "target": TARGET}, ["axis", "temperature", "ignore_index", "return_entropy"]),
    sumexp.kl_divergence: ({"p_logits": X, "q_logits": X}, ["axis", "temperature"]),
}


@pytest.mark.parametrize("function", PARAMETERS)
@settings(max_examples=400)
@given(data=st.data())
def test_any_arguments_give_a_result_or_a_named_error(function, data):
    required, optional = PARAMETERS[function]
    odd = st.integers(0, len(ODDITIES) - 1).map(ODDITIES.__getitem__)
    changes = data.draw(st.dictionaries(st.sampled_from([*required, *optional]), odd, min_size=1, max_size=3))
    message = f"{function.__name__}: "
    try:
        function(**required | changes)
    except (TypeError, ValueError, IndexError) as error:
        message = str(error)
    assert message.startswith(f"{function.__name__}: ")
