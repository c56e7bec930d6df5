"""Median microseconds a call, rotating over input sets so that large inputs come from memory."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Inputs = Sequence[tuple[Any, ...]]
ROTATED_BYTES = 256 << 20  # several times the last-level cache
MOST_SETS = 32  # so inputs of a few MB stay cached, as they are when just produced


def sets_needed(input_bytes: float) -> int:
    return min(MOST_SETS, max(2, round(ROTATED_BYTES / input_bytes)))


def release_cached_memory() -> None:
    """As a graph capture would. Any kernel then runs 17% slower on an H100, for 2.5 ms a GB, so this waits that out.

    That includes what the allocator has freed by itself since the last call, as it does when memory runs short.
    """
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    time.sleep(0.004 * torch.cuda.memory_stats().get("reserved_bytes.all.freed", 0) / 1e9)
    torch.cuda.reset_accumulated_memory_stats()


def on_gpu(call: Callable[..., Any], sets: Inputs) -> float:
    """Replays a CUDA graph of one call a set: device time, free of host overhead."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            call(*sets[0])
    release_cached_memory()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        outputs = [call(*inputs) for inputs in sets]  # held, so that no call rewrites a cached output
    samples = []
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the device busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / len(outputs))
    return statistics.median(samples)


def on_cpu(call: Callable[..., Any], sets: Inputs) -> float:
    """Wall time of the call as a user makes it, allocation of the result included."""
    samples = []
    for _ in range(6):
        start = time.perf_counter()
        for inputs in sets:
            call(*inputs)
        samples.append((time.perf_counter() - start) * 1e6 / len(sets))
    return statistics.median(samples[1:])


def once(call: Callable[..., Any], inputs: tuple[Any, ...], device: str) -> float:
    """Wall time of a second call, to its end on the device. Only for calls that take far longer than a launch."""
    for _ in range(2):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        call(*inputs)
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) * 1e6


TIMERS = {"cuda": on_gpu, "cpu": on_cpu}


def floor(moved_bytes: float, device: str) -> float:
    """The faster of two plain copies that move as many bytes, into memory that already exists."""
    count = max(1, int(moved_bytes) // 8)
    sets = [
        (torch.randn(count, device=device), torch.ones(count, device=device)) for _ in range(sets_needed(4 * count))
    ]
    copies = (lambda source, out: out.copy_(source), lambda source, out: torch.neg(source, out=out))
    return min(TIMERS[device](copy, sets) for copy in copies)
