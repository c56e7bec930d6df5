#!/usr/bin/env python3
"""Fine-tunes a Hugging Face causal model with sumexp.linear_cross_entropy, beside a twin that uses the stock loss.

    python examples/finetune_causal_lm.py
    torchrun --nproc-per-node 2 examples/finetune_causal_lm.py

Under torchrun, each rank takes the head's products for its own slice of the vocabulary. The text is by default the
language reference that comes with Python.
"""

import argparse
import copy
import os
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import sumexp

Loss = Callable[[PreTrainedModel, torch.Tensor], torch.Tensor]


class OwnSlice(torch.autograd.Function):
    """This rank's rows of the head. The embedding is tied to all rows, so their gradients are joined again."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, weight: torch.Tensor) -> torch.Tensor:
        ctx.shape = weight.shape
        return weight.tensor_split(dist.get_world_size())[dist.get_rank()]

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, grad: torch.Tensor) -> torch.Tensor:
        whole = grad.new_zeros(ctx.shape)
        whole.tensor_split(dist.get_world_size())[dist.get_rank()].copy_(grad)
        dist.all_reduce(whole)
        return whole


def stock_loss(model: PreTrainedModel, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, labels=tokens).loss


def fused_loss(model: PreTrainedModel, tokens: torch.Tensor) -> torch.Tensor:
    hidden, weight = model.base_model(tokens).last_hidden_state[:, :-1], model.get_output_embeddings().weight
    if dist.is_initialized():
        return sumexp.linear_cross_entropy(hidden, OwnSlice.apply(weight), tokens[:, 1:], group=dist.group.WORLD)
    return sumexp.linear_cross_entropy(hidden, weight, tokens[:, 1:])


def train(model: PreTrainedModel, loss_of: Loss, batches: torch.Tensor) -> list[float]:
    torch.manual_seed(0)  # the same dropout for both twins, and on every rank
    optimizer, curve = torch.optim.AdamW(model.train().parameters(), lr=5e-5, fused=True), []
    for tokens in batches:
        loss = loss_of(model, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    return curve


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a model with a plain linear head, no bias")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="tokens a sequence")
    options = parser.parse_args()

    rank = int(os.environ.get("LOCAL_RANK", "0"))
    has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    device = torch.device("cuda", rank) if has_gpus else torch.device("cpu")
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)

    text = options.text.read_text("utf-8") if options.text else " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < options.length:
        parser.error(f"the text has {len(tokens)} tokens, fewer than --length")
    sequences = tokens.unfold(0, options.length, options.length)
    chosen = torch.randint(len(sequences), (options.steps, options.batch), generator=torch.Generator().manual_seed(0))
    batches, model = sequences[chosen].to(device), AutoModelForCausalLM.from_pretrained(options.model).to(device)

    fused = train(copy.deepcopy(model), fused_loss, batches)
    if dist.is_initialized():
        dist.destroy_process_group()
    if rank > 0:
        return 0
    stock = train(model, stock_loss, batches)
    print("step   sumexp    stock")
    for step, (ours, theirs) in enumerate(zip(fused, stock, strict=True)):
        print(f"{step:4} {ours:8.5f} {theirs:8.5f}")
    gap = max(abs(ours - theirs) for ours, theirs in zip(fused, stock, strict=True))
    print(f"largest difference: {gap:.1e}")
    return 0 if gap < 2e-3 else 1


if __name__ == "__main__":
    sys.exit(main())
