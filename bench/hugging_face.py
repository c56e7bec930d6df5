#!/usr/bin/env python3
"""A whole training step in Qwen3-0.6B's shape, with random weights: stock, patched, and with Liger's head."""

import argparse
import gc
import importlib.util
from collections.abc import Callable

import torch
import transformers

import sumexp.transformers
from training_step import HEADINGS, time_steps

QWEN3_0_6B = {
    "vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28,
    "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True,
}  # fmt: skip


def use_ligers_head(model: transformers.PreTrainedModel) -> None:
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    apply_liger_kernel_to_qwen3(rope=False, rms_norm=False, swiglu=False, fused_linear_cross_entropy=True, model=model)


def measure(change: Callable[[transformers.PreTrainedModel], object], batch: int, length: int, ignored: float) -> str:
    gc.collect()  # a patched model refers to itself
    torch.manual_seed(0)
    config = transformers.Qwen3Config(**QWEN3_0_6B, use_cache=False)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        tokens = torch.randint(config.vocab_size, (batch, length))
    labels = tokens.clone()
    labels[:, : round(ignored * length)] = -100
    change(model)
    return time_steps(model, lambda: model(input_ids=tokens, labels=labels).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--ignored", type=float, default=0.7, help="the share of each sequence that is a prompt")
    options = parser.parse_args()
    changes = {"stock": lambda model: None, "sumexp": sumexp.transformers.patch}
    if importlib.util.find_spec("liger_kernel"):
        changes["Liger's head"] = use_ligers_head
    print(
        f"{torch.cuda.get_device_name()}, transformers {transformers.__version__}, {options.batch} x {options.length} "
        f"tokens, {options.ignored:.0%} ignored, bfloat16, AdamW"
    )
    print(f"{'':<14}{HEADINGS}")
    for name, change in changes.items():
        print(f"{name:<14}{measure(change, options.batch, options.length, options.ignored)}", flush=True)


if __name__ == "__main__":
    main()
