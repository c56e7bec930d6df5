import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings

import sumexp as sx
from arrays import DTYPES, Pair, assert_same, generators, pick, random_shape

many = settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])


@many
@given(rng=generators)
def test_indexing_matches_numpy(device, rng):
    x = Pair(rng, random_shape(rng, most_elements=5000), np.dtype("int32"), device)

    def index(size):
        if size > 0 and rng.random() < 0.3:
            return int(rng.integers(-size, size))
        start, stop = (pick(rng, (None, int(rng.integers(-size - 3, size + 3)))) for _ in range(2))
        return slice(start, stop, pick(rng, (None, 1, 2, -1, -3, 5000)))

    key = [index(size) for size in x.host.shape]
    first, last = sorted(rng.integers(len(key) + 1, size=2))
    key[first:last] = [...]
    key.insert(rng.integers(len(key) + 1), None)
    assert_same(x.tensor[tuple(key)], x.host[tuple(key)])


@many
@given(rng=generators)
def test_reshape_gives_a_view_whenever_numpy_does(rng):
    x = Pair(rng, random_shape(rng, most_elements=5000), np.dtype("float32"), "cpu")
    shape = []
    for size in x.host.shape:
        if shape and rng.random() < 0.4:
            size *= shape.pop()
        divisor = pick(rng, (1, 2, 3, 4))
        shape += [divisor, size // divisor] if size % divisor == 0 else [size]
    expected, result = x.host.reshape(shape), x.tensor.reshape(shape)
    assert_same(result, expected)
    assert np.may_share_memory(result, x.storage) == np.may_share_memory(expected, x.host_storage)


@pytest.mark.parametrize("make", [sx.zeros, np.zeros, torch.zeros])
def test_broadcast_to(make):
    assert sx.broadcast_to(make((4, 5)), (2, 3, 4), ignore_last_dims=2).shape == (2, 4, 5)
    assert sx.broadcast_to(make((2, 3, 4)), (4, 5), ignore_last_dims=2).shape == (2, 3, 4)
    assert sx.broadcast_to(make((2, 1, 3, 4)), (7, 4, 5), 2).shape == (2, 7, 3, 4)
    x = make((3, 1))
    wide = sx.broadcast_to(x, (2, 3, 4))
    x[1] = 5
    assert type(wide) is type(x)
    assert wide[1, 1, 3].item() == 5
    with pytest.raises(ValueError, match=r"add: out (is read-only|.*overlaps itself)"):
        sx.add(wide, 1, out=wide)
    with pytest.raises(ValueError, match=r"broadcast_to: .*\(3, 1\).*\(4, 4\)"):
        sx.broadcast_to(x, (4, 4))
    with pytest.raises(ValueError, match=r"broadcast_to: .*\(3, 1\).*\(1,\)"):
        sx.broadcast_to(x, (1,))
    with pytest.raises(ValueError, match="broadcast_to: cannot ignore the last 3"):
        sx.broadcast_to(x, (2, 3, 4), 3)


def test_attributes(device):
    x = sx.zeros((2, 3, 4), "bfloat16", device)
    assert (x.shape, x.strides, x.dtype.name, x.ndim, x.size, len(x)) == ((2, 3, 4), (12, 4, 1), "bfloat16", 3, 24, 2)
    assert x.device.startswith(device)
    assert (x.T.strides, x.mT.strides, x.transpose(1, 0, 2).shape) == ((1, 4, 12), (12, 1, 4), (3, 2, 4))
    assert x.reshape(-1, 4).shape == (6, 4)
    assert x.to_device(device) is x
    assert not x.broadcasted
    assert not sx.broadcast_to(x, (1, 2, 3, 4)).broadcasted
    assert sx.broadcast_to(x, (5, 2, 3, 4)).broadcasted
    assert_same(pickle.loads(pickle.dumps(x + 1)), sx.to_numpy(x + 1))
    assert repr(sx.zeros(2, "int32")) == "Tensor([0, 0], dtype=int32, device='cpu')"


def test_operators(device):
    host = np.array([[1.0, 2.0], [4.0, 8.0]])
    x = sx.from_numpy(host).to_device(device)
    assert_same(-(2 - x) * x / 4 + x**2 @ x + 8 / x, -(2 - host) * host / 4 + host**2 @ host + 8 / host)
    assert_same(np.float64(2) * x >= x.T, 2 * host >= host.T)
    assert_same(host + sx.from_numpy(host), 2 * host)
    assert x[0, 0] == 1


def test_assignment_between_overlapping_views(device):
    x = sx.from_numpy(np.arange(6)).to_device(device)
    x[1:] = x[:-1]
    x[-2:] += 10
    assert x.tolist() == [0, 0, 1, 2, 13, 14]


def test_a_view_keeps_its_storage_alive():
    array = np.arange(10.0)
    alive, view = weakref.ref(array), sx.to_numpy(sx.from_numpy(array)[2:][::2])
    del array
    gc.collect()
    assert alive() is not None
    assert view.tolist() == [2, 4, 6, 8]
    del view
    assert alive() is None


def test_read_only_memory_stays_so():
    array = np.zeros(3)
    array.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        sx.from_numpy(array)[0] = 1
    assert not np.from_dlpack(sx.from_numpy(array)).flags.writeable


def test_a_legacy_capsule_cannot_write_a_read_only_tensor():
    array = np.zeros(3, np.float32)
    torch.from_dlpack(sx.from_numpy(array).__dlpack__())[0] = 1
    array.flags.writeable = False
    tensor = sx.from_numpy(array)
    assert torch.from_dlpack(tensor.__dlpack__()).add_(1).tolist() == [2, 1, 1]
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__(copy=False)
    for library in (torch, pytest.importorskip("jax.numpy")):
        assert library.from_dlpack(tensor).tolist() == [1, 0, 0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dlpack_shares_memory_both_ways(device, dtype):
    theirs = torch.zeros(3, 4, dtype=getattr(torch, dtype.name), device=device).T
    ours = sx.from_dlpack(theirs)
    back = torch.from_dlpack(ours[1:])
    assert (ours.dtype, ours.strides, back.data_ptr()) == (dtype, theirs.stride(), theirs[1:].data_ptr())
    ours[2] = 1
    assert back[1].tolist() == [1, 1, 1]


def test_row_operations_take_tensors(device):
    scores = np.random.default_rng(0).standard_normal((3, 5))
    keep = sx.from_numpy(scores > -1).to_device(device)
    result = sx.softmax(sx.from_numpy(scores).to_device(device), mask=keep)
    assert (type(result), result.device) == (sx.Tensor, keep.device)
    np.testing.assert_allclose(sx.to_numpy(result), sx.softmax(scores, mask=scores > -1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.reshape(5, -1), ValueError, r"reshape: shape \(2, 3\) cannot become \(5, -1\)"),
        (lambda x: x.transpose(0, 0), ValueError, r"transpose: axes \(0, 0\)"),
        (lambda x: x[2], IndexError, "index 2 is out of range"),
        (lambda x: x[0, 0, 0], IndexError, "does not fit shape"),
        (lambda x: x[[0]], TypeError, "integers, slices"),
        (lambda x: x.to_device("tpu"), ValueError, "to_device: device must be"),
        (lambda x: x.to_device("cuda:99"), RuntimeError, "to_device: cannot use cuda:99"),
        (lambda x: sx.empty((2**40, 2**40)), ValueError, "empty: .*overflow"),
        (lambda x: sx.empty(2**50), MemoryError, "empty: cannot allocate"),
        (lambda x: sx.zeros(-1), ValueError, "zeros: .*negative"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(sx.zeros((2, 3)))


@pytest.mark.gpu
def test_export_to_another_stream_is_ordered():
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in range(1, 20):
            shared = torch.from_dlpack(sx.zeros(1 << 24, device="cuda") + value)
            lowest = shared.min()
            del shared
            sx.zeros(1 << 24, device="cuda")
            assert lowest.item() == value


@pytest.mark.parametrize("library", ["jax.numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_other_libraries_get_their_own_kind(library):
    xp = pytest.importorskip(library)
    x, target = xp.arange(12, dtype="float32").reshape(3, 4) / 10, xp.arange(3)
    for got, want in (
        (sx.add(x, x[0]), x + x[0]),
        (sx.less(0.45, x), x > 0.45),
        (sx.matmul(x, x.T), (x[:, None] * x).sum(-1)),
        (sx.contiguous(x.T), x.T),
        (sx.astype(x, "int32"), x.astype("int32")),
        (sx.broadcast_to(x, (2, 3, 4)), xp.broadcast_to(x, (2, 3, 4))),
        (sx.sum_to(x, (4,)), x.sum(0)),
        (sx.linear_token_logprobs(x, x, target), sx.token_logprobs(sx.matmul(x, x.T), target)),
        (xp.from_dlpack(sx.from_dlpack(x) * 2), x * 2),
    ):
        assert (type(got), got.shape, got.dtype) == (type(x), want.shape, want.dtype)
        assert xp.allclose(got, want)
