"""NumPy arrays as users hold them."""

import gc
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
import scipy.special
import torch
from numpy.testing import assert_allclose, assert_array_equal

import sumexp

X = np.random.default_rng(0).normal(size=(6, 5, 7)).astype(np.float32)


def unaligned(array):
    result = np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)
    result[...] = array
    return result


def field_of_records(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


class Subclass(np.ndarray):
    pass


WRITABLE_FORMS = {
    "fortran": np.asfortranarray,
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "stepped": lambda a: np.repeat(a, 3, -1)[..., ::3],
    "offset": lambda a: np.append(a.flat[:1], a)[1:].reshape(a.shape),
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": unaligned,
    "field": field_of_records,
    "subclass": lambda a: a.copy().view(Subclass),
}
FORMS = WRITABLE_FORMS | {
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "list": np.ndarray.tolist,
    "memoryview": memoryview,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_form_of_any_operand(form):
    options = {"bias": X[0], "mask": X[1] > -1, "lengths": np.arange(1, 31).reshape(6, 5), "temperature": X[..., 0] + 4}
    scores = X / options["temperature"][..., None].astype(float) + X[0]
    scores[~options["mask"] | (np.arange(7) >= options["lengths"][..., None])] = -np.inf
    result = sumexp.softmax(form(X), **{name: form(value) for name, value in options.items()})
    assert type(result) is np.ndarray
    assert_allclose(result, np.nan_to_num(torch.from_numpy(scores).softmax(-1).numpy()), rtol=1e-5)


@pytest.mark.parametrize("form", WRITABLE_FORMS.values(), ids=WRITABLE_FORMS)
def test_any_form_as_out_and_in_place(form):
    for x, out in ((X, form(np.zeros_like(X))), (form(X),) * 2):
        assert sumexp.softmax(x, 1, out=out) is out
        assert_allclose(out, scipy.special.softmax(X.astype(float), 1), rtol=1e-5)


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1), (1, 0, 2)])
def test_a_result_has_its_inputs_order(axes):
    result = sumexp.softmax(X.transpose(axes))
    assert result.strides == X.transpose(axes).strides
    assert result.flags.writeable


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_dtypes_in_and_out(dtype):
    x, eps = X.astype(dtype), max(float(ml_dtypes.finfo(dtype).eps), 1e-14)
    exact = scipy.special.softmax(x.astype(float), -1)
    assert sumexp.softmax(x).dtype == dtype
    assert_allclose(sumexp.softmax(x).astype(float), exact, rtol=max(eps, 2e-6 * (x.itemsize == 4)))
    for spelling in (dtype, np.dtype(dtype), np.dtype(dtype).name, getattr(torch, np.dtype(dtype).name)):
        assert sumexp.softmax(X, dtype=spelling).dtype == dtype
    assert sumexp.cross_entropy(x, np.zeros((6, 5), np.int32)).dtype == (np.float64 if x.itemsize == 8 else np.float32)


def test_integer_scores_with_a_dtype():
    assert_allclose(sumexp.softmax([2**40, 2**40 + 1], dtype=np.float32), scipy.special.softmax([0, 1]), rtol=1e-6)


def test_numpy_scalars_serve_as_options_and_come_back_from_reductions():
    total = sumexp.logsumexp(X[0, 0], np.int64(0), temperature=np.float32(2), causal=np.False_)
    assert type(total) is np.float32
    assert total == pytest.approx(scipy.special.logsumexp(X[0, 0] / 2))


def test_a_tensor_with_a_negation_pending():
    x = torch.randn(5, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    torch.testing.assert_close(sumexp.softmax(x), x.softmax(0))


def test_calls_leak_no_references():
    for x in (X, torch.from_numpy(X)):
        before, tracked = sys.getrefcount(x), len(gc.get_objects())
        for _ in range(2000):
            sumexp.topk_softmax(x, 2, bias=x, lengths=[[3]])
        assert sys.getrefcount(x) == before
        assert len(gc.get_objects()) < tracked + 500


def test_other_threads_run_during_a_long_call():
    x, seen, done = np.zeros(1 << 24, np.float32), [], threading.Event()

    def watch():
        while not done.wait(0.0002):
            seen.append(True)

    watcher = threading.Thread(target=watch)
    watcher.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so that the watcher runs only while a call lets go of the GIL
    try:
        start = len(seen)
        for _ in range(20):
            sumexp.softmax(x, out=x)
        ran = len(seen) > start
    finally:
        sys.setswitchinterval(interval)
        done.set()
        watcher.join()
    assert ran


def test_explain_describes_the_call_and_writes_nothing(device):
    x = torch.ones(300, 1000, device=device)
    text = sumexp.explain("softmax", x, out=x)
    assert "1000" in text
    assert text == sumexp.explain(sumexp.softmax, x) != sumexp.explain("softmax", x, axis=0)
    assert (x == 1).all()


def test_results_do_not_depend_on_the_thread_count():
    x, threads = np.random.default_rng(0).normal(size=(3, 400_000)).astype(np.float32), sumexp.get_num_threads()
    expected = sumexp.softmax(x)
    sumexp.set_num_threads(1)
    try:
        assert_array_equal(sumexp.softmax(x), expected)
    finally:
        sumexp.set_num_threads(threads)


def test_import_and_cpu_calls_load_no_framework_and_no_driver():
    program = """
import sys, sumexp
sumexp.softmax([1.0, 2.0])
print(*{"torch", "jax", "cupy", "scipy"} & set(sys.modules), *(l for l in open("/proc/self/maps") if "libcuda" in l))
"""
    assert not subprocess.check_output([sys.executable, "-c", program], text=True).strip()
