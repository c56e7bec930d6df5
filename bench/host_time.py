#!/usr/bin/env python3
"""Microseconds a call through each Python interface, beside PyTorch's own. Small shapes show the host's time."""

import argparse
import importlib
import importlib.util
import math
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import sumexp
import sumexp.torch

Call = Callable[[Any, Any], Any]  # of logits and targets

OURS: dict[str, Call] = {
    "softmax": lambda x, _: sumexp.softmax(x, -1),
    "log_softmax": lambda x, _: sumexp.log_softmax(x, -1),
    "logsumexp": lambda x, _: sumexp.logsumexp(x, -1),
    "topk_softmax": lambda x, _: sumexp.topk_softmax(x, 4)[0],
    "cross_entropy": lambda x, t: sumexp.cross_entropy(x, t),
    "token_logprobs": lambda x, t: sumexp.token_logprobs(x, t),
    "kl_divergence": lambda x, _: sumexp.kl_divergence(x, x),
}
DROP_IN: dict[str, Call] = {
    "softmax": lambda x, _: sumexp.torch.softmax(x, -1),
    "log_softmax": lambda x, _: sumexp.torch.log_softmax(x, -1),
    "logsumexp": lambda x, _: sumexp.torch.logsumexp(x, -1),
    "cross_entropy": lambda x, t: sumexp.torch.cross_entropy(x, t),
}
THEIRS: dict[str, Call] = {
    "softmax": lambda x, _: torch.softmax(x, -1),
    "log_softmax": lambda x, _: torch.log_softmax(x, -1),
    "logsumexp": lambda x, _: torch.logsumexp(x, -1),
    "topk_softmax": lambda x, _: torch.softmax(x, -1).topk(4)[0],
    "cross_entropy": lambda x, t: F.cross_entropy(x, t),
    "token_logprobs": lambda x, t: -F.cross_entropy(x, t, reduction="none"),
    "kl_divergence": lambda x, _: F.kl_div(x.log_softmax(-1), x.log_softmax(-1), None, None, "none", True).sum(-1),
}


def with_backward(call: Call, x: torch.Tensor, target: torch.Tensor) -> Call:
    upstream = torch.ones_like(call(x, target))
    return lambda x, target: torch.autograd.grad(call(x, target), x, upstream)


def microseconds(cells: dict[Any, tuple[Call, Any, Any]], wait: Callable[[], object]) -> dict[Any, float]:
    """The best of several batches, each short enough not to fill a GPU's queue. They take turns, as the host drifts."""
    best = dict.fromkeys(cells, math.inf)
    for _ in range(20):
        for key, (call, x, target) in cells.items():
            count = max(1, min(300, int(0.003 / best[key])))
            wait()
            start = time.perf_counter()
            for _ in range(count):
                call(x, target)
            wait()
            best[key] = min(best[key], (time.perf_counter() - start) / count)
    return {key: seconds * 1e6 for key, seconds in best.items()}


def interfaces(x: torch.Tensor, target: torch.Tensor) -> dict[str, tuple[dict[str, Call], Any, Any]]:
    recorded = x.clone().requires_grad_()
    found = {"PyTorch's own": (THEIRS, x, target), "PyTorch": (OURS, x, target), "sumexp.torch": (DROP_IN, x, target)}
    for name, calls in (("own, autograd", THEIRS), ("autograd", OURS)):
        found[name] = {op: with_backward(call, recorded, target) for op, call in calls.items()}, recorded, target
    for module in ("sumexp", "cupy" if x.is_cuda else "numpy", "jax.numpy"):
        if importlib.util.find_spec(module.partition(".")[0]):
            found[module] = OURS, *map(importlib.import_module(module).from_dlpack, (x, target))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["4x10", "2048x16384"], help="as ROWSxWIDTH")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    wait = torch.cuda.synchronize if options.device == "cuda" else lambda: None
    for shape in options.shapes:
        rows, width = map(int, shape.split("x"))
        x = torch.randn(rows, width, device=options.device)
        target = torch.randint(width, (rows,), device=options.device)
        print(f"\n{shape + ' ' + options.device:<16}" + "".join(f"{op:>15}" for op in OURS))
        found = interfaces(x, target)
        times = microseconds(
            {(name, op): (calls[op], a, b) for name, (calls, a, b) in found.items() for op in calls}, wait
        )
        for name in found:
            cells = (f"{times[name, op]:.1f}" if (name, op) in times else "" for op in OURS)
            print(f"{name:<16}" + "".join(f"{cell:>15}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
