"""Random arrays in random layouts, as NumPy arrays and as Tensors on any device."""

import math

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import sumexp as sx

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("float32"), np.dtype("float16"), np.dtype("float64"), BFLOAT16]
INTEGERS = [np.dtype(f"{sign}int{bits}") for bits in (32, 64, 8, 16) for sign in ("", "u")]
DTYPES = [*FLOATS, np.dtype("bool"), *INTEGERS]
SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 8, 16, 24, 33, 64, 72, 131, 256, 1000)

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_shape(rng, most_dimensions=5, most_elements=200_000):
    while True:
        shape = tuple(pick(rng, SIZES) if rng.random() > 0.01 else 0 for _ in range(rng.integers(most_dimensions + 1)))
        if math.prod(max(size, 1) for size in shape) <= most_elements:
            return shape


def narrowed(rng, shape):
    """A shape that broadcasts to this one."""
    if rng.random() < 0.5:
        return shape
    return tuple(1 if rng.random() < 0.4 else size for size in shape[rng.integers(len(shape) + 1) // 2 :])


def random_values(rng, shape, dtype):
    if dtype in FLOATS:
        return np.asarray(rng.standard_normal(shape) * 3).astype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if rng.random() < 0.3 else (-9 * (dtype.kind == "i"), 9)
    return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))


class Pair:
    """One random view, of a NumPy array (`host`) and of its copy on a device (`tensor`)."""

    def __init__(self, rng, shape, dtype, device, may_repeat=True):
        order = rng.permutation(len(shape)) if rng.random() < 0.5 else np.arange(len(shape))
        roughness = pick(rng, (0, 0, 0.3))
        stored, key = [], []
        for axis in order:
            step = pick(rng, (-1, 2, 3, -2, 1, 1)) if rng.random() < roughness else 1
            start, spare = (pick(rng, (0, 1, 8)), pick(rng, (0, 3, 8))) if rng.random() < roughness else (0, 0)
            size = 1 if may_repeat and rng.random() < roughness / 3 else shape[axis]
            stored.append(start + size * abs(step) + spare)
            key.append((slice(start, start + size * abs(step)), slice(None, None, step)))
        self.host_storage = random_values(rng, stored, dtype)
        self.storage = sx.from_numpy(self.host_storage.copy()).to_device(device)
        self.host, self.tensor = (
            array[(*(k[0] for k in key), ...)][(*(k[1] for k in key), ...)].transpose(np.argsort(order).tolist())
            for array in (self.host_storage, self.storage)
        )
        if self.host.shape != shape:
            self.host, self.tensor = np.broadcast_to(self.host, shape), sx.broadcast_to(self.tensor, shape)

    def assert_in_step(self):
        """The two storages agree, also outside the view."""
        assert_same(self.storage, self.host_storage)


def assert_same(tensor, expected):
    got, expected = sx.to_numpy(tensor), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if got.dtype == BFLOAT16:
        got, expected = got.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(got, expected)
