"""The CPU back end's threads and reuse of memory."""

import concurrent.futures
import multiprocessing
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import sumexp

LARGE = (1024, 1024)  # enough for several threads, and for reuse


def threads_in_new_process(prelude="", **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    code = f"import os; {prelude}\nimport sumexp; print(sumexp.get_num_threads())"
    return int(subprocess.check_output([sys.executable, "-c", code], env=inherited | environment))


def test_the_default_thread_count_follows_the_environment():
    assert threads_in_new_process(OMP_NUM_THREADS="1") == 1
    assert threads_in_new_process("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])") == 1
    assert 1 <= threads_in_new_process(OMP_NUM_THREADS="10000") <= len(os.sched_getaffinity(0))


def test_a_thread_count_must_be_positive():
    with pytest.raises(ValueError, match="set_num_threads: the count must be positive, not 0"):
        sumexp.set_num_threads(0)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_several_threads_call_at_once(convert):
    inputs = [convert(np.random.default_rng(seed).standard_normal(LARGE, np.float32)) for seed in range(4)]
    expected = [sumexp.softmax(x) for x in inputs]

    def repeats(index):
        return all(bool((sumexp.softmax(inputs[index]) == expected[index]).all()) for _ in range(20))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeats, range(4)))


def first_probability():
    return sumexp.softmax(np.zeros(LARGE, np.float32))[0, 0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_call():
    expected = first_probability()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(first_probability).get(timeout=60) == expected


def run_after_torch_has_started_its_threads(code):
    prelude = f"import os, torch; torch.set_num_threads(2); x = torch.ones({LARGE}) * 2\n"
    subprocess.run([sys.executable, "-c", prelude + textwrap.dedent(code)], check=True, timeout=120)


def test_tensors_run_on_the_threads_of_torch():
    run_after_torch_has_started_its_threads("""
        import sumexp
        sumexp.set_num_threads(2)
        before = os.listdir("/proc/self/task")
        assert (sumexp.softmax(x) == 1 / 1024).all()
        assert os.listdir("/proc/self/task") == before
    """)


@pytest.mark.parametrize("before_fork", ["", "import sumexp; sumexp.softmax(x)"])
def test_a_forked_child_can_call_on_tensors(before_fork):
    run_after_torch_has_started_its_threads(f"""
        {before_fork}
        if os.fork() == 0:
            import signal, sumexp
            signal.alarm(60)
            os._exit(int(sumexp.softmax(x).numpy()[-1, -1] != 1 / 1024))
        assert os.wait()[1] == 0
    """)


def test_floating_point_flags_are_left_alone():
    first_probability()
    assert np.float32(1e-38) * np.float32(0.01) > 0


def test_a_freed_result_is_reused_until_released():
    x = np.zeros(LARGE, np.float32)
    sumexp.release_cpu_cache()
    for _ in range(3):
        sumexp.softmax(x)
    assert sumexp.release_cpu_cache() == x.nbytes
    assert sumexp.release_cpu_cache() == 0


@pytest.mark.parametrize("change", [id, torch.Tensor.share_memory_, lambda y: y.resize_(1 << 21)])
def test_the_storage_of_a_tensor_ends_with_it(change):
    y = sumexp.softmax(torch.zeros(LARGE))
    change(y)
    storage = StorageWeakRef(y.untyped_storage())
    del y
    assert storage.expired()
