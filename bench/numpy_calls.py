#!/usr/bin/env python3
"""Microseconds a call on NumPy arrays, beside scipy.special."""

import argparse
import functools
import math
import timeit
from collections.abc import Callable

import numpy as np
import scipy.special

import sumexp

FUNCTIONS = ("softmax", "log_softmax", "logsumexp")
SHAPES = ("10", "1000", "10x100", "100x10", "10000", "100000", "1000x1000", "100000x10", "2048x4096")
LEAST_SPEEDUP, FROM_ELEMENTS, MOST_MICROSECONDS_FOR_TEN = 5, 1000, 2


def microseconds(call: Callable[[], object]) -> float:
    """The best of nine batches of about 10 ms."""
    count = math.ceil(0.01 / min(timeit.repeat(call, number=1, repeat=3)))
    return min(timeit.repeat(call, number=count, repeat=9)) / count * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help="as ROWSxWIDTH")
    options = parser.parse_args()
    print(f"{'sumexp, SciPy, ratio':<20}" + "".join(f"{name:>28}" for name in FUNCTIONS))
    for shape in options.shapes:
        for dtype in ("float32", "float64"):
            x = np.random.default_rng(0).normal(0, 3, [int(size) for size in shape.split("x")]).astype(dtype)
            line = f"{shape} {dtype}".ljust(20)
            for name in FUNCTIONS:
                calls = (functools.partial(getattr(module, name), x, axis=-1) for module in (sumexp, scipy.special))
                ours, theirs = map(microseconds, calls)
                is_slow = theirs < LEAST_SPEEDUP * ours and x.size >= FROM_ELEMENTS
                misses = is_slow or (x.size <= 10 and ours > MOST_MICROSECONDS_FOR_TEN)
                line += f"{ours:11.2f}{theirs:10.1f}{theirs / ours:6.1f}{'!' if misses else ' '}"
            print(line, flush=True)
    print("! marks a missed target")


if __name__ == "__main__":
    main()
