"""Forks, exit, limits on threads and pickling."""

import os
import pickle
import subprocess
import sys
import textwrap

import pytest

import sumexp


def run(code, **environment):
    """Runs a program, which must end well and in silence."""
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(code)]
    ended = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout


def test_a_child_can_multiply_whatever_threads_of_its_parent_do():
    run("""
        import os, signal, threading, numpy as np, sumexp
        x = np.ones((64, 64))
        def multiply():
            while True:
                sumexp.matmul(x, x)
        for _ in range(3):
            threading.Thread(target=multiply, daemon=True).start()
        for _ in range(200):
            if os.fork() == 0:
                signal.alarm(30)
                os._exit(int(sumexp.matmul(x, x)[0, 0] != 64))
            assert os.wait()[1] == 0
    """)


def test_a_child_can_call_while_its_parent_was_importing_for_a_call():
    run("""
        import os, signal, sys, threading, time, sumexp
        importing = threading.Event()
        class Slow:
            def find_spec(self, name, *_):
                if name == "ml_dtypes._finfo" and not importing.is_set():
                    importing.set()
                    time.sleep(0.2)
        sys.meta_path.insert(0, Slow())
        call = lambda: sumexp.zeros(1, "bfloat16").dtype
        threading.Thread(target=call).start()
        assert importing.wait(60)
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(int(call().name != "bfloat16"))
        assert os.wait()[1] == 0
    """)


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_exit_while_daemon_threads_call(library):
    run(f"""
        import threading, time, sumexp, {library} as xp
        class SlowToFinalize:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)
        slow = SlowToFinalize()
        x, small, target = xp.ones((300, 300)), xp.ones(3), xp.arange(300)
        calls = [
            lambda: sumexp.softmax(x),
            lambda: sumexp.softmax(small),
            lambda: sumexp.zeros((300, 300)) + 1,
            lambda: sumexp.matmul(x, x),
            lambda: sumexp.linear_cross_entropy(x, x, target),
        ]
        running = threading.Barrier(len(calls) + 1)
        def repeat(call):
            call()
            running.wait()
            while True:
                call()
        for call in calls:
            threading.Thread(target=repeat, args=[call], daemon=True).start()
        running.wait()
        time.sleep(0.05)
        import sys; sys.modules["slow"] = slow; del slow
    """)


def test_threads_can_call_for_an_atexit_function():
    printed = run("""
        import atexit, queue, threading
        jobs, results = queue.Queue(), queue.Queue()
        atexit.register(lambda: (jobs.put([0.0, 0.0]), print(results.get(timeout=60))))
        import sumexp
        threading.Thread(target=lambda: results.put(sumexp.softmax(jobs.get())), daemon=True).start()
    """)
    assert printed == "[0.5 0.5]\n"


@pytest.mark.parametrize("modules", ["sumexp, threadpoolctl", "threadpoolctl, sumexp"])
def test_threadpoolctl_limits_the_threads(modules):
    run(f"""
        import os, numpy as np, {modules}
        sumexp.set_num_threads(3)
        with threadpoolctl.threadpool_limits(1):
            before = os.listdir("/proc/self/task")
            assert sumexp.get_num_threads() == 1
            sumexp.softmax(np.ones((1024, 1024)))
            assert os.listdir("/proc/self/task") == before
        assert sumexp.get_num_threads() == 3
    """)


def test_threadpoolctl_is_optional():
    assert run("import sys; sys.modules['threadpoolctl'] = None; import sumexp; print(sumexp.add(1, 2))") == "3\n"


def test_torch_limits_the_threads_for_tensors():
    run("""
        import os, torch, sumexp
        torch.set_num_threads(1)
        sumexp.set_num_threads(4)
        x, column = torch.ones(1024, 1024), torch.ones(1024, 1)
        before = os.listdir("/proc/self/task")
        sumexp.softmax(x), sumexp.matmul(x, x), sumexp.add(column, column.T)
        assert os.listdir("/proc/self/task") == before
    """)


@pytest.mark.parametrize("name", sumexp.__all__)
def test_public_names_can_be_pickled(name):
    assert pickle.loads(pickle.dumps(getattr(sumexp, name))) is getattr(sumexp, name)


def test_a_jax_result_lies_where_its_input_does():
    code = """
        import jax, numpy as np, sumexp
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        devices, values = jax.devices(), np.arange(8, dtype="float32").reshape(4, 2)
        with jax.default_device(devices[1]):
            free = jax.numpy.asarray(values)
        first, fixed = jax.numpy.asarray(values), jax.device_put(values, devices[2])
        sharded = jax.device_put(values, NamedSharding(Mesh(devices[2:], "rows"), PartitionSpec("rows")))
        for x in first, free, fixed, sharded:
            for result in sumexp.softmax(x), sumexp.logsumexp(x), *sumexp.topk_softmax(x, 1), sumexp.add(x, first):
                assert (result.devices(), result.committed) == (x.devices(), x.committed)
            assert sumexp.softmax(x).sharding == x.sharding
            np.testing.assert_array_equal(sumexp.softmax(x) * 1, sumexp.softmax(values))
        assert sumexp.add(free, fixed).device == devices[2]
    """
    run(code, XLA_FLAGS="--xla_force_host_platform_device_count=4", JAX_PLATFORMS="cpu")
