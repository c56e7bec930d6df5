#!/usr/bin/env python3
"""Checks that ten times the data takes at most eleven times as long, on the problems of the sweep for cliffs."""

from __future__ import annotations

import argparse
import dataclasses
import statistics
import sys

import torch

import cliffs
import scoreboard
import timing
import workloads
from workloads import Case

FACTOR, LIMIT = 10, 11


def enlarged(case: Case) -> Case:
    """With more rows, in its first dimension."""
    shape = [case.shape[0] * FACTOR, *case.shape[1:]]
    spans_rows = case.other is not None and len(case.other) == len(shape)
    return dataclasses.replace(case, shape=shape, other=[shape[0], *case.other[1:]] if spans_rows else case.other)


def microseconds(case: Case, device: str) -> float:
    work = workloads.build(case, device)
    first = work.inputs()
    sets = [first, *(work.inputs() for _ in range(timing.sets_needed(work.fewest_bytes(first) / 2) - 1))]
    return timing.TIMERS[device](scoreboard.contender("sumexp", case, work, device), sets)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=timing.TIMERS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--megabytes", type=int, default=32, help="the smaller inputs are one to four times this size")
    options = parser.parse_args()

    ratios = []
    for seed in range(options.count):
        case = cliffs.random_case(seed, options.megabytes << 20)
        ratios.append(microseconds(enlarged(case), options.device) / microseconds(case, options.device))
        if ratios[-1] > LIMIT:
            print(case.name, case.op, case.dtype, case.shape, case.view, case.mask, f"{ratios[-1]:.1f}", flush=True)
    print(f"{len(ratios)} problems: median {statistics.median(ratios):.1f} times as long, at most {max(ratios):.1f}")
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
