#!/usr/bin/env python3
"""Fine-tunes a Hugging Face model with Trainer and sumexp.transformers.patch, and then a stock twin to compare.

    python examples/finetune_causal_lm.py
    torchrun --nproc-per-node 2 examples/finetune_causal_lm.py

The text is by default the language reference that comes with Python.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, Trainer, TrainingArguments

import sumexp.transformers


def train(model: PreTrainedModel, sequences: torch.Tensor, steps: int, batch: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=batch,
            logging_steps=1,
            save_strategy="no",
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = Trainer(model, arguments, train_dataset=[{"input_ids": each, "labels": each} for each in sequences])
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model's name or folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--output", type=Path, help="a folder for the tuned model, which loads without sumexp")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="tokens a sequence")
    options = parser.parse_args()

    text = options.text.read_text("utf-8-sig") if options.text else " ".join(" ".join(topics.values()).split())
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < options.length:
        parser.error(f"the text has {len(tokens)} tokens, fewer than --length")
    sequences = tokens.unfold(0, options.length, options.length)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    sumexp.transformers.patch(model)  # the only line that sumexp needs
    patched = train(model, sequences, options.steps, options.batch)
    is_first_rank = not dist.is_initialized() or dist.get_rank() == 0
    if options.output and is_first_rank:
        model.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    stock = train(model, sequences, options.steps, options.batch)
    if dist.is_initialized():
        dist.destroy_process_group()
    gap = max(abs(ours - theirs) for ours, theirs in zip(patched, stock, strict=True))
    if is_first_rank:
        print("step   sumexp    stock")
        for step, (ours, theirs) in enumerate(zip(patched, stock, strict=True)):
            print(f"{step:4} {ours:8.5f} {theirs:8.5f}")
        print(f"largest difference: {gap:.1e}")
    return 0 if gap < 2e-3 else 1


if __name__ == "__main__":
    sys.exit(main())
