import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sumexp
from sumexp import _bench


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "sumexp", *map(str, arguments)], capture_output=True, text=True)


def test_version_and_back_ends():
    lines = command().stdout.splitlines()
    assert lines[0] == f"sumexp {sumexp.__version__}"
    assert sumexp.cpu_instruction_set() in lines[1]
    assert ("cuda:0" in lines[2]) == (sumexp.cuda_device_count() > 0)


def test_bench_times_a_file_beside_the_peers(tmp_path, device):
    x = np.random.default_rng(0).normal(size=(40, 30, 5)).astype(">f4").T
    x[0, :3], x[1, 0], x[2] = -np.inf, np.nan, -np.inf
    np.save(tmp_path / "x.npy", x)
    done = command("bench", tmp_path / "x.npy", "--axis", 1, "--op", "log_softmax", "--device", device)
    assert done.returncode == 0
    assert "matches float64" in done.stdout
    rows = [line.split() for line in done.stdout.partition("x copy\n")[2].splitlines()]
    assert {"copy", "sumexp", "torch"} <= {row[0] for row in rows if len(row) == 4}


@pytest.mark.parametrize("dtype", _bench.DTYPES)
def test_the_check_passes_a_right_result_and_notices_one_wrong_element(dtype):
    x = _bench.read_input("30x500", dtype)
    result = sumexp.softmax(x)
    assert _bench._worst_error("softmax", x, result, -1) <= 1
    result[-1, x[-1].argmax()] *= 0.95
    assert _bench._worst_error("softmax", x, result, -1) > 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["12y3"], "neither a shape"), (["none.npy"], "none.npy"), (["0x4"], "nothing"), (["4", "--axis", 1], "axis 1")],
)
def test_bad_arguments(arguments, words):
    done = command("bench", *arguments)
    assert done.returncode == 2
    assert words in done.stderr


@pytest.mark.downloads
def test_the_perplexity_example(tmp_path, device):
    example = Path(__file__).parents[2] / "examples/gpt2_perplexity.py"
    arguments = [sys.executable, example, "--logits", tmp_path / "logits.npy", "--device", device]
    from_model, from_file = (subprocess.check_output(arguments, text=True) for _ in range(2))
    assert from_model == from_file
    assert from_model.startswith("(128, 50257) logits")
