#!/usr/bin/env python3
"""A whole training step of GPT-2 with eager attention and random weights, with and without accelerate()."""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, GPT2Config

import sumexp.torch

STEPS = 12
HEADINGS = f"{'ms':>8}{'peak GB':>10}{'step GB':>10}{'last loss':>12}"


def time_steps(model: torch.nn.Module, take_loss: Callable[[], torch.Tensor]) -> str:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        loss = take_loss()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 1e9
    of_step = peak - torch.cuda.memory_allocated() / 1e9  # beyond the weights and the optimizer's state
    return f"{statistics.median(seconds[3:]) * 1e3:8.1f}{peak:10.2f}{of_step:10.2f}{loss.item():12.4f}"


def measure(context: Callable[[], contextlib.AbstractContextManager[object]], batch: int, length: int) -> str:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(GPT2Config(use_cache=False), attn_implementation="eager").train()
        tokens = torch.randint(model.config.vocab_size, (batch, length))

    def take_loss() -> torch.Tensor:
        with context(), torch.autocast("cuda", torch.bfloat16):
            return model(tokens, labels=tokens).loss

    return time_steps(model, take_loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024)
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, {options.batch} x {options.length} tokens, bfloat16 autocast, AdamW")
    print(f"{'':<14}{HEADINGS}")
    for name, context in {"PyTorch": contextlib.nullcontext, "accelerate()": sumexp.torch.accelerate}.items():
        print(f"{name:<14}{measure(context, options.batch, options.length)}")


if __name__ == "__main__":
    main()
