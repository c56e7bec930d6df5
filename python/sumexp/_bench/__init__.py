"""`python -m sumexp bench`: one call, checked against float64 and timed beside a copy and the installed peers."""

import re
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import sumexp
from sumexp._bench.peers import Contender, installed_peers

DTYPES = ("float16", "bfloat16", "float32", "float64")
_CHECKED_AT_ONCE = 1 << 22  # elements


def read_input(source: str, dtype: str | None) -> NDArray[Any]:
    if re.fullmatch(r"\d+([x,]\d+)*", source):
        _progress("making the input")
        shape = [int(size) for size in re.split("[x,]", source)]
        x = np.random.default_rng(0).standard_normal(shape, np.float64 if dtype == "float64" else np.float32) * 3
    elif source.endswith(".npy"):
        x = np.load(source)
    else:
        raise ValueError(f"{source!r} is neither a shape, such as 2048x16384, nor a .npy file")
    if x.size == 0 or x.ndim == 0:
        raise ValueError(f"there is nothing to time in shape {x.shape}")
    if x.dtype.kind not in "biuf":
        raise TypeError(f"{source} holds {x.dtype}, not real numbers")
    return np.asarray(x, dtype or (x.dtype.name if x.dtype.name in DTYPES else "float32"))


def run(op: str, x: NDArray[Any], axis: int, device: str) -> bool:
    """Says whether the result was right."""
    function, tensor = getattr(sumexp, op), sumexp.from_numpy(x).to_device(device)
    error = _worst_error(op, x, sumexp.to_numpy(function(tensor, axis)), axis)
    _report(f"\n{op} of {x.shape} {x.dtype} along axis {axis}, on {tensor.device}")
    _report(f"plan: {sumexp.explain(op, tensor, axis)}")
    _report(f"{'matches' if error <= 1 else 'DIFFERS FROM'} float64: the worst error is {error:.2f} of its bound\n")

    def wait() -> None:
        sumexp.synchronize(device)

    copy = function(tensor, axis)  # memory in the same order
    contenders: dict[str, Callable[[], Contender]] = {
        "copy": lambda: Contender(lambda: copy.__setitem__(..., tensor), wait),
        "sumexp": lambda: Contender(lambda: function(tensor, axis), wait),
        **installed_peers(op, tensor, axis),
    }
    _report(f"{'':<14}{'ms':>12}{'GB/s':>10}{'x copy':>10}")
    seconds = {}
    for name, prepare in contenders.items():
        _progress(f"timing {name}")
        try:
            seconds[name] = each = _seconds(prepare())
            _report(f"{name:<14}{each * 1e3:12.4f}{2 * x.nbytes / each / 1e9:10.1f}{each / seconds['copy']:10.2f}")
        except Exception as failure:
            if name in ("copy", "sumexp"):
                raise
            _report(f"{name:<14}cannot take it: {failure!r:.80}")
    return error <= 1


def _worst_error(op: str, x: NDArray[Any], result: NDArray[Any], axis: int) -> float:
    """As a share of the documented bound."""
    limits = ml_dtypes.finfo(x.dtype)
    scores, values = (np.moveaxis(array, axis, -1).reshape(-1, x.shape[axis]) for array in (x, result))
    step, worst = max(1, _CHECKED_AT_ONCE // x.shape[axis]), 0.0
    for start in range(0, len(scores), step):
        _progress(f"checking against float64: {start / len(scores):.0%}")
        rows, got = (array[start : start + step].astype(np.float64, order="C") for array in (scores, values))
        with np.errstate(all="ignore"):
            gaps = rows - rows.max(1, keepdims=True)
            weights = np.exp(gaps)
            rest = np.where(gaps == 0, 0, weights).sum(1, keepdims=True) + ((gaps == 0).sum(1, keepdims=True) - 1)
            exact = weights / (1 + rest) if op == "softmax" else gaps - np.log1p(rest)
            ulps = 1 if x.itemsize == 2 else 16 - 4 * gaps
            errors = abs(got - exact) / (ulps * float(limits.eps) * abs(exact) + float(limits.smallest_normal))
            agrees = (got == exact.astype(x.dtype)) | (np.isnan(got) & np.isnan(exact))
        worst = max(worst, float(np.where(agrees, 0, np.nan_to_num(errors, nan=np.inf)).max()))
    return worst


def _seconds(contender: Contender) -> float:
    """The median over batches of calls, with the allocation of each result."""
    count, samples = 1, []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(count):
            contender.call()
        contender.wait()
        samples.append((time.perf_counter() - start) / count)
        count = max(1, min(1000, int(0.03 / samples[-1])))
    return statistics.median(samples[2:])


def _progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


def _report(line: str) -> None:
    _progress("")
    print(line, flush=True)
