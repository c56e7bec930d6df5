import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings

import sumexp as sx
from arrays import FLOATS, Pair, assert_same, generators, narrowed, pick, random_shape
from sumexp._testing import STRATEGIES, forced_plan

SIDES = (1, 1, 2, 3, 4, 7, 8, 13, 16, 17, 32, 40, 64, 100, 264)


def assert_product(got, a, b):
    """Within the usual bound for a dot product, and one rounding."""
    a, b, sums = a.astype(np.float64), b.astype(np.float64), np.float64 if got.dtype == np.float64 else np.float32
    expected, limits = a @ b, ml_dtypes.finfo(got.dtype)
    bound = (a.shape[-1] + 2) * np.finfo(sums).eps * (abs(a) @ abs(b)) + float(limits.eps) * abs(expected)
    assert got.shape == expected.shape
    assert np.all(abs(got.astype(np.float64) - expected) <= bound + float(limits.smallest_subnormal))


@settings(max_examples=600, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rng=generators)
def test_matmul_matches_numpy(device, rng):
    m, n, k = (pick(rng, SIDES) if rng.random() > 0.01 else 0 for _ in range(3))
    batch = random_shape(rng, 3, max(100_000 // max(m * n, m * k, k * n, 1), 1))
    shapes = ((k,) if rng.random() < 0.1 else (*narrowed(rng, batch), *matrix) for matrix in ((m, k), (k, n)))
    dtype = pick(rng, FLOATS)
    a, b = (Pair(rng, shape, pick(rng, FLOATS) if rng.random() < 0.1 else dtype, device) for shape in shapes)
    with forced_plan(pick(rng, STRATEGIES), lanes=pick(rng, (0, 0, 0, 1, 4, 32)), rows=pick(rng, (0, 1, 4))):
        result = sx.matmul(a.tensor, b.tensor)
        assert result.is_contiguous()
        assert_product(sx.to_numpy(result), a.host, b.host)
        out = Pair(rng, result.shape, result.dtype, device, may_repeat=False)
        sx.matmul(a.tensor, b.tensor, out=out.tensor)
    out.host[...] = sx.to_numpy(out.tensor)
    assert_product(out.host, a.host, b.host)
    out.assert_in_step()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        ((1, 12, 7, 64), (1, 12, 64, 7)),
        ((1, 7, 768), (768, 768)),
        ((2, 3, 4, 1, 128), (2, 3, 1, 128, 1024)),
        ((5, 1, 48, 64), (1, 3, 64, 40)),
        ((1100, 400), (400, 1030)),
        ((530, 1031), (1031, 600)),
        ((3, 9000), (9000, 70)),
        ((20000, 3, 3), (20000, 3, 3)),
    ],
    ids=str,
)
def test_from_numpy_to_the_device_and_back(device, shapes, dtype):
    a, b = (np.random.default_rng(0).standard_normal(shape).astype(dtype) for shape in shapes)
    result = sx.to_numpy(sx.from_numpy(a).to_device(device) @ sx.from_numpy(b).to_device(device))
    assert result.dtype == dtype
    assert_product(result, a, b)


def test_halves_accumulate_in_float32(device):
    for m, n in ((1, 1), (4, 64), (64, 64)):
        a, b = (sx.zeros(shape, "float16", device) + 1 for shape in ((m, 20000), (20000, n)))
        assert_same(a @ b, np.full((m, n), 20000, np.float16))


def test_out_may_be_an_operand(device):
    host = np.arange(9.0).reshape(3, 3)
    x = sx.from_numpy(host.copy()).to_device(device)
    x @= x
    assert_same(x, host @ host)


def test_broadcast_batches_become_rows():
    plan = sx.explain("matmul", sx.empty((64, 256, 1, 100)), sx.empty((256, 100, 100)))
    assert "256 of (64, 100) @ (100, 100)" in plan


@pytest.mark.gpu
def test_broadcast_batches_are_not_copied_out():
    a = torch.randn(4096, 256, 1, 100, device="cuda", requires_grad=True)
    b = torch.randn(256, 100, 100, device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    result = sx.matmul(a, b)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 64e6
    torch.testing.assert_close(result[-1], a[-1] @ b, atol=1e-4, rtol=1e-4)
    torch.autograd.grad(result, (a, b), result)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < a.nbytes + b.nbytes + 64e6


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        (np.ones((2, 3)), np.ones((4, 5)), ValueError, r"a of shape \(2, 3\) and b of shape \(4, 5\) differ"),
        (np.ones((2, 1, 3)), np.ones((4, 3, 5)), ValueError, r"shapes \(2, 1, 3\) and \(4, 3, 5\) do not broadcast"),
        (np.ones(()), np.ones(1), ValueError, "a of shape .* must each have a dimension"),
        (np.ones(2, "int32"), np.ones(2, "int64"), TypeError, ".* int32 and int64, not floating point"),
    ],
)
def test_bad_input(a, b, error, message):
    with pytest.raises(error, match="matmul: " + message):
        sx.matmul(a, b)
