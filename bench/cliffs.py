#!/usr/bin/env python3
"""Looks for speed cliffs: times seeded random problems beside the copy floor and PyTorch eager."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import random
import statistics
import sys
from pathlib import Path

import torch

import scoreboard
import timing
import workloads
from workloads import Case

ROW_OPS = (
    *("softmax", "softmax", "softmax", "log_softmax", "log_softmax", "softmax_backward", "log_softmax_backward"),
    *("logsumexp", "cross_entropy", "token_logprobs", "kl_divergence", "topk_softmax"),
)
TENSOR_OPS = ("contiguous", "add")
DTYPES = ("float16", "bfloat16", "bfloat16", "float32", "float32", "float64")
MASKS = ("padding", "lengths", "random", "bias", "causal")
WIDEST = 4_000_000
ON_CHIP_BYTES = 16 * (110 << 10)  # the shared memory of the largest cluster
SECTOR_BYTES = 32
LIMIT_ON_CHIP, LIMIT_OFF_CHIP, LIMIT_TO_EAGER = 1.3, 1.6, 1.03


def log_uniform(rng: random.Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))


def random_case(seed: int, least_bytes: int) -> Case:
    rng = random.Random(seed)
    op, dtype = rng.choice(ROW_OPS + TENSOR_OPS), rng.choice(DTYPES)
    width = log_uniform(rng, 2, WIDEST)
    if rng.random() < 0.5 and width >= 16:  # as models often have them
        width -= width % 8
    size = log_uniform(rng, least_bytes, 4 * least_bytes) // getattr(torch, dtype).itemsize
    rows = math.ceil(size / width)
    case = Case("sweep", f"seed-{seed}", op, [rows, width], dtype, k=min(width, log_uniform(rng, 1, 64)))
    inner = log_uniform(rng, min(2, rows), rows)
    outer = math.ceil(rows / inner)
    if op == "add":
        return dataclasses.replace(case, other=rng.choice([[width], [rows, 1], [rows, width]]))
    if op == "softmax" and rng.random() < 0.6:
        queries = min(inner, width)
        heads = log_uniform(rng, 1, min(32, rows / queries))
        shape = [math.ceil(rows / queries / heads), heads, queries, width]
        return dataclasses.replace(case, shape=shape, mask=rng.choice(MASKS))
    match rng.choice(["transposed"] if op == "contiguous" else ["dense", "dense", "strided", "transposed", "padded"]):
        case "strided":
            return dataclasses.replace(case, shape=[outer, width, inner], axis=1)
        case "transposed":
            return dataclasses.replace(case, shape=[outer, width, inner], view="permute:0,2,1")
        case "padded" if width >= 64:
            return dataclasses.replace(case, shape=[rows, width + rng.randint(1, width // 16)], view=f"trim:1,{width}")
    return case


def stays_on_chip(case: Case, inputs: workloads.Tensors) -> bool:
    """A row on a strided axis comes with the others in its memory sectors."""
    x = inputs[0]
    place_bytes = min(x.stride(case.axis) * x.itemsize, SECTOR_BYTES) * sum(t.shape == x.shape for t in inputs)
    return x.shape[case.axis] * place_bytes <= ON_CHIP_BYTES


def measure(case: Case, device: str, checks: bool) -> scoreboard.Row:
    work = workloads.build(case, device)
    first = work.inputs()
    calls = {name: scoreboard.contender(name, case, work, device) for name in ("sumexp", "eager")}
    if checks:
        scoreboard.check(calls["sumexp"], case, work)
    moved = work.fewest_bytes(first)
    if not case.mask:  # with short rows, targets and results a row are much of the traffic
        results = calls["sumexp"](*first)
        moved = sum(t.nbytes for t in (*first, *(results if isinstance(results, tuple) else [results])))
    sets = [first, *(work.inputs() for _ in range(timing.sets_needed(moved / 2) - 1))]
    row = dataclasses.asdict(case) | {"floor": timing.floor(moved, device), "on_chip": stays_on_chip(case, first)}
    row["sumexp"] = timing.TIMERS[device](calls["sumexp"], sets)
    # Eager can take seconds on a long strided axis, so one call first tells whether it needs careful timing.
    row["eager"] = timing.once(calls["eager"], first, device)
    if row["eager"] < 20 * row["sumexp"]:
        row["eager"] = timing.TIMERS[device](calls["eager"], sets)
    return row


def report(rows: list[scoreboard.Row], device: str) -> bool:
    def is_cliff(row: scoreboard.Row) -> bool:
        limit = LIMIT_ON_CHIP if row["on_chip"] else LIMIT_OFF_CHIP
        return device == "cuda" and row["op"] in ROW_OPS and row["sumexp"] > limit * row["floor"]

    behind = [row for row in rows if row["sumexp"] > LIMIT_TO_EAGER * row["eager"]]
    print(f"{'':<90}{'x floor':>8}{'x eager':>8}")
    for row in sorted((r for r in rows if is_cliff(r) or r in behind), key=lambda r: r["sumexp"] / r["floor"]):
        what = " ".join(str(row[key]) for key in ("name", "op", "dtype", "shape", "axis", "view", "mask") if row[key])
        print(f"{what:<90}{row['sumexp'] / row['floor']:8.2f}{row['sumexp'] / row['eager']:8.2f}")
    of_rows = [row for row in rows if row["op"] in ROW_OPS]
    within = sum(not is_cliff(row) for row in of_rows) / len(of_rows)
    print(f"\n{len(rows)} problems; {len(behind)} more than {LIMIT_TO_EAGER - 1:.0%} slower than eager")
    print(f"eager/sumexp, geometric mean: {statistics.geometric_mean(r['eager'] / r['sumexp'] for r in rows):.2f}")
    print(f"row operations: median {statistics.median(r['sumexp'] / r['floor'] for r in of_rows):.2f} x floor")
    if device == "cuda":
        print(f"{within:.1%} of {len(of_rows)} within {LIMIT_ON_CHIP} x floor ({LIMIT_OFF_CHIP} off chip)")
    return within >= 0.95 and not behind


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=timing.TIMERS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--megabytes", type=int, default=32, help="inputs are one to four times this size")
    parser.add_argument("--check", action="store_true", help="also compare each result with float64")
    parser.add_argument("--out", type=Path, help="write the rows here, one a line")
    options = parser.parse_args()

    rows = []
    for seed in range(options.first_seed, options.first_seed + options.count):
        rows.append(measure(random_case(seed, options.megabytes << 20), options.device, options.check))
        if options.out:
            options.out.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return int(not report(rows, options.device))


if __name__ == "__main__":
    sys.exit(main())
