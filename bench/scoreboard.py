#!/usr/bin/env python3
"""Times sumexp beside its peers and the copy floor, after checking its result against float64."""

from __future__ import annotations

import argparse
import functools
import importlib
import json
import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import cudnn_peer
import onnx_peer
import timing
import workloads
from workloads import Case, Tensors, Workload

LIVE_PEERS = ("eager", "compile", "tuned", "cudnn", "onnx")
PEERS = (*LIVE_PEERS, "xla", "liger")  # the last two come only from --recorded
RELATIVE_ERROR = {torch.float64: 1e-12, torch.float32: 3e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
NO_CANCELLATION = ("softmax", "log_softmax", "topk_softmax", "contiguous")
LOSSES = ("cross_entropy", "token_logprobs", "kl_divergence", "distillation_loss")
TAKE_OUT = ("softmax", "log_softmax", "softmax_backward", "log_softmax_backward")
Row = dict[str, Any]


def with_gradient(call: Callable[..., Any], work: Workload) -> Callable[..., Any]:
    def step(x: torch.Tensor, *rest: torch.Tensor) -> Tensors:
        x = x.detach().requires_grad_()
        loss = call(x, *rest)
        return loss.detach(), *torch.autograd.grad(loss, x)

    return step if work.differentiate else call


def contender(name: str, case: Case, work: Workload, device: str) -> Callable[..., Any] | None:
    match name:
        case "cudnn":
            return cudnn_peer.build(case) if device == "cuda" else None
        case "onnx":
            return onnx_peer.build(case) if device == "cpu" else None
        case "sumexp":
            call = functools.partial(work.product, importlib.import_module("sumexp"))
        case "eager":
            call = work.peer
        case _:  # "compile" or "tuned"
            torch.compiler.reset()
            tuning = {"coordinate_descent_tuning": True, "max_autotune_pointwise": True} if name == "tuned" else None
            call = torch.compile(work.peer, dynamic=False, options=tuning)
    return with_gradient(call, work)


def check(call: Callable[..., Any], case: Case, work: Workload) -> None:
    """Compares every element with float64. A coarse net: the tests hold the exact bounds."""

    def as_tuple(result: Any) -> Tensors:
        return tuple(result) if isinstance(result, tuple) else (result,)

    inputs = work.inputs()
    widened = [t.to(torch.float64 if t.is_floating_point() else t.dtype, copy=True) for t in inputs]
    results = as_tuple(call(*inputs))
    if not all(torch.equal(now.to(before.dtype), before) for now, before in zip(inputs, widened, strict=True)):
        raise AssertionError("an input was changed")
    if case.op == "contiguous" and not results[0].is_contiguous():
        raise AssertionError("the result is not contiguous")
    accumulator = torch.promote_types(inputs[0].dtype, torch.float32)
    for got, want in zip(results, as_tuple(with_gradient(work.peer, work)(*widened)), strict=True):
        is_loss = case.op in LOSSES and want.shape != inputs[0].shape
        dtype = accumulator if is_loss else inputs[0].dtype if want.is_floating_point() else want.dtype
        if (got.shape, got.dtype) != (want.shape, dtype):
            raise AssertionError(f"{tuple(got.shape)} {got.dtype}, expected {tuple(want.shape)} {dtype}")
        if not want.is_floating_point():  # top-k indices may differ at ties, the scores they pick may not
            got, want = inputs[0].gather(case.axis, got), widened[0].gather(case.axis, want)
        if case.mask:
            want = want.nan_to_num(0)  # PyTorch gives NaN for a wholly hidden row
        limits = torch.finfo(got.dtype)
        absolute = max(limits.tiny * limits.eps, 1e-14)
        if case.op not in NO_CANCELLATION:
            absolute += 64 * torch.finfo(accumulator).eps * float(want.abs().max())
        wrong = ~torch.isclose(got.double(), want, rtol=RELATIVE_ERROR[got.dtype], atol=absolute)
        if wrong.any():
            raise AssertionError(f"{int(wrong.sum())} wrong, first {got[wrong][0]:.8g} for {want[wrong][0]:.8g}")


def time_into_existing(call: Callable[..., Any], sets: list[Tensors], device: str) -> float:
    """With `out=`, and like the floor with a result of its own for each set of inputs."""
    with_results = [(call(*inputs), *inputs) for inputs in sets]
    return timing.TIMERS[device](lambda out, *inputs: call(*inputs, out=out), with_results)


def measure(case: Case, names: list[str], device: str, into_existing: bool = False) -> Row:
    work = workloads.build(case, device)
    first = work.inputs()
    moved = work.fewest_bytes(first)
    row: Row = {"family": case.family, "name": case.name, "floor": timing.floor(moved, device)}
    sets = [first, *(work.inputs() for _ in range(timing.sets_needed(moved / 2) - 1))]
    for name in names:
        try:
            if call := contender(name, case, work, device):
                if name == "sumexp":
                    check(call, case, work)
                takes_out = into_existing and name == "sumexp"
                row[name] = time_into_existing(call, sets, device) if takes_out else timing.TIMERS[device](call, sets)
        except Exception as error:  # one contender's failure must not cost the rest of the table
            print(f"{case.name}: {name} FAILED: {error!r:.200}", file=sys.stderr)
    return row


def best_peer(row: Row) -> float:
    return min(row[name] for name in PEERS if name in row)


def print_table(rows: list[Row]) -> None:
    columns = [c for c in ("floor", *PEERS, "sumexp") if any(c in row for row in rows)]
    print(f"{'microseconds':<26}" + "".join(f"{c:>10}" for c in columns) + "  peer/floor  sumexp/floor")
    for row in rows:
        cells = "".join(f"{row[c]:10.1f}" if c in row else f"{'-':>10}" for c in columns)
        own = f"{row['sumexp'] / row['floor']:14.2f}" if "sumexp" in row else ""
        print(f"{row['name']:<26}{cells}{best_peer(row) / row['floor']:12.2f}{own}")
    ratios: dict[str, Callable[[Row], float]] = {
        "eager/floor": lambda r: r["eager"] / r["floor"],
        "peer/floor": lambda r: best_peer(r) / r["floor"],
    }
    if all("sumexp" in row for row in rows):
        ratios["sumexp/floor"] = lambda r: r["sumexp"] / r["floor"]
        ratios["eager/sumexp"] = lambda r: r["eager"] / r["sumexp"]
        ratios["peer/sumexp"] = lambda r: best_peer(r) / r["sumexp"]
    print(f"\n{'geometric mean':<16}" + "".join(f"{title:>14}" for title in ratios))
    for family in (*dict.fromkeys(row["family"] for row in rows), "all"):
        members = [row for row in rows if family in (row["family"], "all")]
        means = (statistics.geometric_mean(map(ratio, members)) for ratio in ratios.values())
        print(f"{family:<16}" + "".join(f"{mean:14.2f}" for mean in means))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=timing.TIMERS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cases", type=Path, help="one case a line (default: cases-DEVICE.jsonl beside this file)")
    parser.add_argument("--only", default="", help="a pattern that 'FAMILY NAME DTYPE' must contain")
    parser.add_argument("--run", nargs="+", choices=(*LIVE_PEERS, "sumexp"), default=["sumexp"], help="besides eager")
    parser.add_argument("--recorded", type=Path, help="an earlier --out from the same GPU model, for peers not run")
    parser.add_argument("--out", type=Path, help="write the rows here, one a line")
    parser.add_argument("--into-existing", action="store_true", help="call sumexp with out=, in the cases that take it")
    options = parser.parse_args()

    names = list(dict.fromkeys(["eager", *options.run]))
    lines = options.recorded.read_text().splitlines() if options.recorded else []
    recorded = {row["name"]: {p: row[p] for p in PEERS if p in row} for row in map(json.loads, lines)}
    rows = []
    for case in workloads.load(options.cases or Path(__file__).with_name(f"cases-{options.device}.jsonl")):
        is_chosen = re.search(options.only, f"{case.family} {case.name} {case.dtype}")
        if is_chosen and (case.op in TAKE_OUT or not options.into_existing):
            rows.append(recorded.get(case.name, {}) | measure(case, names, options.device, options.into_existing))
            if options.out:
                rounded = ({k: round(v, 2) if isinstance(v, float) else v for k, v in r.items()} for r in rows)
                options.out.write_text("".join(json.dumps(row) + "\n" for row in rounded))
    print(torch.cuda.get_device_name() if options.device == "cuda" else f"CPU, {torch.get_num_threads()} threads")
    print_table(rows)
    return int("sumexp" in names and not all("sumexp" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
