import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

import sumexp as sx
from arrays import BFLOAT16, DTYPES, FLOATS, Pair, assert_same, generators, narrowed, pick, random_shape

ARITHMETIC = ["add", "subtract", "multiply", "divide", "maximum", "minimum"]
COMPARISONS = ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"]
NUMPY_DTYPES = [dtype for dtype in DTYPES if dtype != BFLOAT16]
many = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@many
@given(rng=generators)
def test_contiguous_copies_any_view(device, rng):
    x = Pair(rng, random_shape(rng), pick(rng, DTYPES), device)
    result = sx.contiguous(x.tensor)
    assert result.is_contiguous()
    assert_same(result, x.host)


@many
@given(rng=generators)
def test_astype_matches_numpy(device, rng):
    x, dtype = Pair(rng, random_shape(rng), pick(rng, DTYPES), device), pick(rng, DTYPES)
    if x.host.dtype in FLOATS and dtype.kind == "u":
        dtype = np.dtype("int16")  # negative floats have no unsigned value
    if dtype == BFLOAT16 and x.host.dtype.itemsize >= 4 and x.host.dtype != np.float32:
        dtype = np.dtype("float16")  # ml_dtypes rounds twice, through float32
    source = x.host.astype(np.float32) if x.host.dtype == BFLOAT16 else x.host
    assert_same(sx.astype(x.tensor, dtype), source.astype(dtype))


@many
@given(rng=generators)
def test_assignment_writes_only_the_view(device, rng):
    shape, dtype = random_shape(rng), pick(rng, DTYPES)
    out = Pair(rng, shape, dtype, device, may_repeat=False)
    source = Pair(rng, narrowed(rng, shape), dtype, pick(rng, (device, device, "cpu")))
    out.tensor[...] = source.tensor
    out.host[...] = source.host
    out.assert_in_step()


@settings(many, max_examples=800)
@given(rng=generators)
def test_binary_operations_match_numpy(device, rng):
    name, shape, first = pick(rng, ARITHMETIC * 2 + COMPARISONS), random_shape(rng), pick(rng, DTYPES)
    second = first if first == BFLOAT16 or rng.random() < 0.5 else pick(rng, NUMPY_DTYPES)
    name = "add" if name == "subtract" and first.kind == second.kind == "b" else name
    a, b = (Pair(rng, narrowed(rng, shape), dtype, device) for dtype in (first, second))
    expected = getattr(np, name)(a.host, b.host)
    if rng.random() < 0.5:
        assert_same(getattr(sx, name)(a.tensor, b.tensor), expected)
        return
    out = Pair(rng, expected.shape, expected.dtype, device, may_repeat=False)
    assert getattr(sx, name)(a.tensor, b.tensor, out=out.tensor) is out.tensor
    out.host[...] = expected
    out.assert_in_step()


@many
@given(rng=generators)
def test_in_place(device, rng):
    shape, dtype = random_shape(rng), pick(rng, FLOATS)
    a, b = Pair(rng, shape, dtype, device, may_repeat=False), Pair(rng, narrowed(rng, shape), dtype, device)
    a.tensor -= b.tensor
    a.host -= b.host
    a.assert_in_step()


@pytest.mark.parametrize("name", [*ARITHMETIC, *COMPARISONS, "power"])
def test_numbers_promote_as_in_numpy(device, name):
    for dtype, number in itertools.product(NUMPY_DTYPES, (True, 3, 0.1, 2, np.float32(0.1), np.int16(3))):
        if name == "subtract" and dtype.kind == "b" and number is True:
            continue
        host = np.arange(1, 6).astype(dtype)
        x = sx.from_numpy(host).to_device(device)
        for ours, theirs in (((x, number), (host, number)), ((number, x), (number, host))):
            got, expected = sx.to_numpy(getattr(sx, name)(*ours)), getattr(np, name)(*theirs)
            assert got.dtype == expected.dtype, (dtype, number)
            ulps = 4 * np.finfo(got.dtype).eps if name == "power" and got.dtype.kind == "f" else 0
            np.testing.assert_allclose(got, expected, rtol=ulps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_power_of_floats(device, dtype):
    special = [0.0, 1.0, 2.0, 3.0, 0.5, 7.25, 1e-42, 1e-20, 2.0**24 - 1, 1e30]
    finite = np.array([*special, *np.random.default_rng(0).lognormal(0, 2, 54)], dtype)
    for values in (finite[1:], finite, np.array([*finite, np.inf, np.nan], dtype)):
        exponents = np.concatenate([values, -values])
        bases = np.array([0.0, -0.0, *exponents], dtype)
        for a, b in ((bases, exponents[:, None]), (bases[:, None], exponents)):
            got = sx.to_numpy(sx.power(*(sx.from_numpy(x).to_device(device) for x in (a, b))))
            expected = np.power(a.astype(np.longdouble), b).astype(dtype)
            limits = np.finfo(dtype)
            ulps = 2 if device == "cpu" else 4
            np.testing.assert_allclose(got, expected, rtol=ulps * limits.eps, atol=ulps * limits.smallest_subnormal)
            assert np.array_equal(np.signbit(got) & ~np.isnan(got), np.signbit(expected) & ~np.isnan(expected))


def test_whole_powers_are_exact_on_the_cpu():
    bases = np.arange(-200, 200, dtype=np.float32)
    assert np.array_equal(sx.power(bases, 3), bases * bases * bases)


def test_every_pair_of_dtypes_promotes_as_in_numpy():
    for a, b in itertools.product(NUMPY_DTYPES, repeat=2):
        assert sx.add(np.ones(1, a), np.ones(1, b)).dtype == np.promote_types(a, b)


@pytest.mark.parametrize(
    ("other", "expected"),
    [("float16", "float32"), ("int8", BFLOAT16), ("bool", BFLOAT16), ("int16", "float32"), ("int64", "float64")],
)
def test_bfloat16_promotes(other, expected):
    assert sx.add(np.ones(1, BFLOAT16), np.ones(1, other)).dtype == expected
    assert sx.add(np.ones(1, BFLOAT16), 0.5).dtype == BFLOAT16


def test_special_values(device):
    def on_device(values, dtype):
        return sx.from_numpy(np.array(values, dtype)).to_device(device)

    a, b = on_device([np.nan, 1, np.inf], "float32"), on_device([1, np.nan, -np.inf], "float32")
    assert_same(sx.maximum(a, b), np.float32([np.nan, np.nan, np.inf]))
    assert_same(sx.minimum(a, b), np.float32([np.nan, np.nan, -np.inf]))
    assert (a != a).tolist() == [True, False, False]
    assert (on_device([2**63 - 1, -1], "int64") < on_device([2**63, 2**64 - 1], "uint64")).tolist() == [True, True]
    assert (on_device([-128, 127], "int8") < 1000).tolist() == [True, True]
    assert (on_device([0, 255], "uint8") > -1).tolist() == [True, True]
    assert (on_device([3, -1, 2], "int64") ** on_device([39, -3, -1], "int64")).tolist() == [3**39, -1, 0]
    assert sx.astype(on_device([1 + 2**-8 + 2**-40], "float64"), "bfloat16").item() == 1 + 2**-7


@settings(many, max_examples=150)
@given(rng=generators)
def test_sum_to_reverses_broadcasting(device, rng):
    shape = random_shape(rng, most_elements=20_000)
    x, target = (
        Pair(rng, shape, pick(rng, [*FLOATS, np.dtype("int16"), np.dtype("bool")]), device),
        narrowed(rng, shape),
    )
    padded = (1,) * (len(shape) - len(target)) + target
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    wide = x.host.astype(np.float64)
    got = sx.to_numpy(sx.sum_to(x.tensor, target))
    assert (got.shape, got.dtype) == (target, x.host.dtype if x.host.dtype in FLOATS else np.int64)
    expected, terms = (values.sum(axes).reshape(target) for values in (wide, np.abs(wide)))
    assert np.all(
        np.abs(got.astype(np.float64) - expected) <= 2e-6 * terms + 2**-7 * abs(expected) * (got.itemsize == 2)
    )


def test_result_keeps_the_order_in_memory():
    x = np.ones((3, 4, 5), np.float32).transpose(2, 0, 1)
    assert sx.add(np.ones(4, np.float32), x).strides == x.strides
    assert sx.astype(x, "int32").strides == x.strides


def test_arrays_as_users_hold_them():
    x = np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(sx.add(x.astype(">f8"), [1, 2, 3]), x + np.array([1, 2, 3]))
    assert sx.contiguous(x) is x
    assert sx.contiguous(x.astype(">f8")).dtype.isnative
    assert sx.add(1, 2.5) == 3.5


X = np.zeros((4, 6), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sx.add(X, X[:, :5]), ValueError, r"add: shapes \(4, 6\) and \(4, 5\) do not broadcast"),
        (lambda: sx.add(X, 1, out=X[:2]), ValueError, r"add: out has shape \(2, 6\), expected \(4, 6\)"),
        (lambda: sx.less(X, 1, out=X), TypeError, "less: out has dtype float32, expected bool"),
        (lambda: sx.add(X[1:], 1, out=X[:-1]), ValueError, "add: out partly overlaps a"),
        (lambda: sx.add(X, X[0], out=X), ValueError, "add: out partly overlaps b"),
        (lambda: sx.add(X, 1, out=sx.broadcast_to(sx.zeros(6), (4, 6))), ValueError, "add: out is read-only"),
        (lambda: sx.subtract(X > 0, X > 0), TypeError, "subtract: cannot subtract bool"),
        (lambda: sx.add(X.astype("int8"), 300), ValueError, "add: 300 is out of range for int8"),
        (lambda: sx.power(X.astype("int8"), -1), ValueError, "power: integers cannot take the power -1"),
        (lambda: sx.add(X, 1j), TypeError, "add: .*complex128"),
        (lambda: sx.sum_to(X, (4, 2)), ValueError, r"sum_to: shape \(4, 2\) does not broadcast to \(4, 6\)"),
        (lambda: sx.sum_to(X, (1, 4, 6)), ValueError, r"sum_to: shape \(1, 4, 6\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    with pytest.raises(ValueError, match=r"add: a of shape \(2,\) is on cuda:0, but b of shape \(1,\) is on cpu"):
        sx.zeros(2, device="cuda") + sx.zeros(1)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    column, row = (sx.from_numpy(np.arange(n).astype("int8")).to_device("cuda") for n in (50_001, 50_000))
    table = column[:, None] + row
    assert_same(table[-1], sx.to_numpy(row) + sx.to_numpy(column)[-1])
    assert_same(sx.contiguous(table.T)[-1], sx.to_numpy(column) + sx.to_numpy(row)[-1])
    assert_same(table[::50_000, -1] * 1, sx.to_numpy(column)[::50_000] + sx.to_numpy(row)[-1])
