import os

import numpy as np
import pytest
import scipy.special
import torch
from numpy.testing import assert_allclose

import sumexp

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
X = np.random.default_rng(0).normal(size=(6, 5, 7)).astype(np.float32)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax(device):
    jax = pytest.importorskip("jax")
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("JAX was installed without CUDA")
    with jax.default_device(jax.devices(device)[0]):
        yield jax


@pytest.mark.gpu
def test_cupy_views_in_and_out(cupy):
    x = cupy.asarray(X)
    for view in (lambda a: a, lambda a: a.transpose(2, 0, 1), lambda a: a[::-2, :, 1:], lambda a: a[:0]):
        result = sumexp.softmax(view(x), 1, mask=[True])
        assert type(result) is cupy.ndarray
        assert_allclose(result.get(), scipy.special.softmax(view(X), 1), rtol=1e-5)
    assert sumexp.softmax(x.T).flags.f_contiguous
    assert sumexp.cross_entropy(x, cupy.zeros((6, 5), np.int32)).shape == ()
    assert sumexp.log_softmax(x, out=x) is x
    assert_allclose(x.get(), scipy.special.log_softmax(X, -1), rtol=1e-5)


@pytest.mark.gpu
def test_cupy_calls_follow_the_current_stream(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros(1 << 26, np.float32)
        for _ in range(200):
            x += 1
        total = (sumexp.logsumexp(x) + 0).get()
    assert total == pytest.approx(200 + 26 * np.log(2))


@pytest.mark.gpu
def test_two_libraries_do_not_mix_on_a_gpu(cupy):
    with pytest.raises(TypeError, match=r"^softmax: .*bias.*CuPy.*PyTorch"):
        sumexp.softmax(torch.zeros(3, device="cuda"), bias=cupy.zeros(3))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_in_and_out(jax, dtype):
    x = jax.numpy.asarray(X, dtype)
    result = sumexp.softmax(x, 1, mask=x < 9)
    assert (type(result), result.dtype, result.device) == (type(x), x.dtype, x.device)
    exact = scipy.special.softmax(np.asarray(x).astype(float), 1)
    assert_allclose(np.asarray(result * 1).astype(float), exact, rtol=8 * float(jax.numpy.finfo(dtype).eps))
    assert (sumexp.topk_softmax(x, 1)[1][..., 0] == x.argmax(-1)).all()
    assert sumexp.topk_softmax(x, 1)[1].dtype == x.argmax(-1).dtype
    assert sumexp.logsumexp(x, None).shape == ()
    assert sumexp.softmax(x[:0]).shape == (0, 5, 7)


def test_jax_work_before_and_after_is_ordered(jax):
    count = jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda _, x: jax.numpy.flip(x) + 1, x))
    for start in range(3):
        total = sumexp.logsumexp(count(jax.numpy.full(1 << 22, start, "float32"))) + 0
        assert total == pytest.approx(start + 30 + 22 * np.log(2))


def test_what_jax_arrays_cannot_do(jax):
    x = jax.numpy.zeros(3)
    with pytest.raises(TypeError, match=r"^softmax: x is traced by JAX"):
        jax.jit(sumexp.softmax)(x)
    with pytest.raises(ValueError, match=r"^softmax: out is read-only"):
        sumexp.softmax(x, out=x)
    x.delete()
    with pytest.raises(RuntimeError, match=r"^softmax: cannot take x: it has been deleted"):
        sumexp.softmax(x)
