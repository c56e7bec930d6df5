#!/usr/bin/env python3
"""Distils gpt2 into distilgpt2 without either's logits, and then again in plain PyTorch to compare.

The text is by default the language reference that comes with Python.
"""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import sumexp

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def plain_loss(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, beta: float, temperature: float
) -> Tensor:
    q = (F.linear(hidden, weight) / temperature).log_softmax(-1)
    p = (F.linear(teacher_hidden, teacher_weight) / temperature).log_softmax(-1)

    def divergence(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second)).sum(-1).mean()

    if beta in (0, 1):
        return divergence(p, q) if beta == 0 else divergence(q, p)
    mixture = torch.logaddexp(p + math.log(beta), q + math.log1p(-beta))
    return beta * divergence(p, mixture) + (1 - beta) * divergence(q, mixture)


def distil(loss_of: Callable[..., Tensor], batches: list[Tensor], options: argparse.Namespace) -> list[float]:
    torch.manual_seed(0)
    teacher = AutoModelForCausalLM.from_pretrained(options.teacher, dtype=torch.float32).to(DEVICE).eval()
    student = AutoModelForCausalLM.from_pretrained(options.student, dtype=torch.float32).to(DEVICE).train()
    optimizer = torch.optim.AdamW(student.parameters(), lr=5e-5)
    losses = []
    for tokens in batches:
        with torch.no_grad():
            teacher_hidden = teacher.base_model(tokens).last_hidden_state
        hidden = student.base_model(tokens).last_hidden_state
        heads = hidden, student.lm_head.weight, teacher_hidden, teacher.lm_head.weight.detach()
        loss = loss_of(*heads, beta=options.beta, temperature=options.temperature)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="openai-community/gpt2", help="a name or folder; its head must be plain")
    parser.add_argument("--student", default="distilbert/distilgpt2", help="the same, with the teacher's vocabulary")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--beta", type=float, default=0.0, help="0 for KL(teacher || student), 1 for the reverse")
    parser.add_argument("--temperature", type=float, default=2.0)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="tokens a sequence")
    options = parser.parse_args()

    text = options.text.read_text("utf-8-sig") if options.text else " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(options.teacher)(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < (needed := options.steps * options.batch * options.length):
        parser.error(f"the text has {len(tokens)} tokens, and these steps need {needed}")
    batches = list(tokens[:needed].to(DEVICE).view(options.steps, options.batch, options.length))

    curves = [distil(loss_of, batches, options) for loss_of in (sumexp.linear_distillation_loss, plain_loss)]
    print("step   sumexp    plain")
    for step, (ours, theirs) in enumerate(zip(*curves, strict=True)):
        print(f"{step:4} {ours:8.5f} {theirs:8.5f}")
    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(*curves, strict=True))
    print(f"largest relative difference: {gap:.1e}")
    return 0 if gap < 2e-3 else 1


if __name__ == "__main__":
    sys.exit(main())
