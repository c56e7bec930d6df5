"""What a case computes: its inputs, its PyTorch spelling, its sumexp spelling, its fewest bytes."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

Tensors = tuple[torch.Tensor, ...]
TEMPERATURE = 8.0  # masked cases divide by sqrt(head size), as attention does


@dataclass(frozen=True)
class Case:
    family: str
    name: str
    op: str
    shape: list[int]  # of the storage, before `view`
    dtype: str
    axis: int = -1
    view: str = ""  # "permute:0,2,1", or "trim:AXIS,LENGTH"
    mask: str = ""  # padding, random, causal, lengths, bias or window
    window: int = 0  # keys that a query sees, up to its own
    sink: bool = False  # one for each head
    other: list[int] | None = None  # shape of the second operand
    k: int = 0
    scale: float = 1.0  # multiplies the loss before its backward pass
    names_scale: bool = False  # tells sumexp that, as `grad_scale`
    beta: float = 0.0
    backward: bool = False  # a distillation loss takes its gradient too
    distance: float = 0.0  # if not 0, the teacher's logits are the student's plus noise of this size
    kept: float = 1.0  # the share of its rows that count


@dataclass(frozen=True)
class Workload:
    inputs: Callable[[], Tensors]  # fresh random values at each call
    peer: Callable[..., Any]
    product: Callable[..., Any]  # takes the sumexp module first
    fewest_bytes: Callable[[Tensors], float]  # each needed input once, each output once
    differentiate: bool = False  # also take the gradient in the first input


def load(path: Path) -> list[Case]:
    return [Case(**json.loads(line)) for line in path.read_text().splitlines() if line.strip()]


def build(case: Case, device: str) -> Workload:
    dtype, axis = getattr(torch, case.dtype), case.axis

    def values(shape: list[int] | None = None) -> torch.Tensor:
        return torch.randn(shape or case.shape, dtype=dtype, device=device).mul_(3)

    def logits() -> torch.Tensor:
        kind, _, arguments = case.view.partition(":")
        numbers = [int(n) for n in arguments.split(",") if n]
        if kind == "permute":
            return values().permute(numbers)
        return values().narrow(numbers[0], 0, numbers[1]) if kind == "trim" else values()

    def with_targets() -> Tensors:
        x = logits()
        return x, torch.randint(x.shape[axis], x.select(axis, 0).shape, device=device)

    def passes(count: float) -> Callable[[Tensors], float]:
        return lambda t: count * t[0].nbytes

    if case.mask:
        return _masked(case, logits, device)
    match case.op:
        case "softmax" | "log_softmax":
            return Workload(
                lambda: (logits(),),
                lambda x: getattr(torch, case.op)(x, axis),
                lambda sx, x, **out: getattr(sx, case.op)(x, axis, **out),
                passes(2),
            )
        case "softmax_backward" | "log_softmax_backward":
            forward = getattr(torch, case.op.removesuffix("_backward"))
            backward = getattr(torch.ops.aten, f"_{case.op}_data")
            return Workload(
                lambda: (logits(), forward(logits(), axis)),
                lambda grad, y: backward(grad, y, axis, y.dtype),
                lambda sx, grad, y, **out: getattr(sx, case.op)(grad, y, axis, **out),
                passes(3),
            )
        case "logsumexp":
            return Workload(
                lambda: (logits(),),
                lambda x: torch.logsumexp(x, axis),
                lambda sx, x: sx.logsumexp(x, axis),
                passes(1),
            )
        case "cross_entropy":
            named = {"grad_scale": case.scale} if case.names_scale else {}

            def scaled(loss: torch.Tensor) -> torch.Tensor:
                return loss if case.scale == 1 else loss * case.scale

            return Workload(
                with_targets,
                lambda x, t: scaled(F.cross_entropy(x.movedim(axis, 1), t)),
                lambda sx, x, t: scaled(sx.cross_entropy(x, t, axis=axis, **named)),
                lambda t: 2 * t[0].nbytes + t[1].nbytes,
                differentiate=True,
            )
        case "token_logprobs":

            def logprobs_and_entropy(x: torch.Tensor, t: torch.Tensor) -> Tensors:
                logp = torch.log_softmax(x, axis, dtype=torch.promote_types(x.dtype, torch.float32))
                return logp.gather(axis, t.unsqueeze(axis)).squeeze(axis), -(logp.exp() * logp).sum(axis)

            return Workload(
                with_targets,
                logprobs_and_entropy,
                lambda sx, x, t: sx.token_logprobs(x, t, axis, return_entropy=True),
                passes(1),
            )
        case "kl_divergence":

            def divergence(p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
                wide = torch.promote_types(p.dtype, torch.float32)
                log_p, log_q = (torch.log_softmax(x, axis, dtype=wide) for x in (p, q))
                return (log_p.exp() * (log_p - log_q)).sum(axis)

            return Workload(
                lambda: (logits(), logits()), divergence, lambda sx, p, q: sx.kl_divergence(p, q, axis), passes(2)
            )
        case "distillation_loss":
            return _distillation(case, logits)
        case "topk_softmax":
            return Workload(
                lambda: (logits(),),
                lambda x: tuple(torch.softmax(x, axis).topk(case.k, axis)),
                lambda sx, x: sx.topk_softmax(x, case.k, axis),
                lambda t: t[0].nbytes + t[0].narrow(axis, 0, case.k).numel() * (t[0].itemsize + 8),
            )
        case "contiguous":
            return Workload(lambda: (logits(),), lambda x: x.contiguous(), lambda sx, x: sx.contiguous(x), passes(2))
        case "add":
            return Workload(
                lambda: (logits(), values(case.other)),
                torch.add,
                lambda sx, a, b: sx.add(a, b),
                lambda t: t[0].nbytes + t[1].nbytes + torch.add(*t).nbytes,
            )
        case "matmul":
            return Workload(
                lambda: (logits(), values(case.other)),
                torch.matmul,
                lambda sx, a, b: sx.matmul(a, b),
                lambda t: t[0].nbytes + t[1].nbytes + torch.matmul(*t).nbytes,
            )
    raise ValueError(f"{case.name}: unknown op {case.op!r}")


def _distillation(case: Case, logits: Callable[[], torch.Tensor]) -> Workload:
    """Rows that are not kept need not be read, but their gradient is written."""

    def inputs() -> Tensors:
        x = logits()
        keep = torch.rand(x.select(case.axis, 0).shape, device=x.device) < case.kept
        teacher = x + case.distance * torch.randn_like(x) if case.distance else logits()
        return (x, teacher) if case.kept == 1 else (x, teacher, keep)

    def divergence(log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        return (log_p.exp() * (log_p - log_q)).sum(case.axis)

    def peer(x: torch.Tensor, teacher: torch.Tensor, keep: torch.Tensor | None = None) -> torch.Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        log_q, log_p = (torch.log_softmax(each, case.axis, dtype=wide) for each in (x, teacher))
        if case.beta in (0, 1):
            losses = divergence(log_q, log_p) if case.beta else divergence(log_p, log_q)
        else:
            log_m = torch.logaddexp(log_p + math.log(case.beta), log_q + math.log(1 - case.beta))
            losses = case.beta * divergence(log_p, log_m) + (1 - case.beta) * divergence(log_q, log_m)
        return losses.mean() if keep is None else (losses * keep).sum() / keep.sum()

    return Workload(
        inputs,
        peer,
        lambda sx, x, teacher, keep=None: sx.distillation_loss(x, teacher, case.axis, beta=case.beta, keep=keep),
        lambda t: (2 * case.kept + case.backward) * t[0].nbytes,
        differentiate=case.backward,
    )


def _masked(case: Case, logits: Callable[[], torch.Tensor], device: str) -> Workload:
    """Attention scores, (batch, heads, queries, keys). Hidden scores need not be read."""
    batch, heads, queries, keys = case.shape

    def lengths() -> torch.Tensor:
        return torch.linspace(keys / 4, keys, batch, device=device).long().view(batch, 1, 1)

    def below(length: torch.Tensor) -> torch.Tensor:
        return torch.arange(keys, device=device) < length[..., None]

    def hide(x: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
        return torch.softmax((x / TEMPERATURE).masked_fill(~keep, -math.inf), -1)

    def operand(make: Callable[[], torch.Tensor], keyword: str, peer: Callable[..., Any], read: float) -> Workload:
        return Workload(
            lambda: (logits(), make()),
            peer,
            lambda sx, x, extra, **out: sx.softmax(x, temperature=TEMPERATURE, **{keyword: extra}, **out),
            lambda t: (1 + read) * t[0].nbytes + t[1].nbytes,
        )

    match case.mask:
        case "padding":
            return operand(lambda: below(lengths()), "mask", hide, read=0.625)
        case "lengths":
            return operand(lengths, "lengths", lambda x, n: hide(x, below(n)), read=0.625)
        case "random":
            return operand(lambda: torch.rand(batch, 1, queries, keys, device=device) < 0.7, "mask", hide, read=1)
        case "bias":
            return operand(
                lambda: torch.randn(1, heads, queries, keys, dtype=getattr(torch, case.dtype), device=device),
                "bias",
                lambda x, bias: torch.softmax(x / TEMPERATURE + bias, -1),
                read=1,
            )
        case "causal":
            return Workload(
                lambda: (logits(),),
                lambda x: hide(x, below(torch.arange(keys - queries + 1, keys + 1, device=device))),
                lambda sx, x, **out: sx.softmax(x, temperature=TEMPERATURE, causal=True, **out),
                lambda t: (2 - queries / keys / 2) * t[0].nbytes,
            )
        case "window":

            def windowed(x: torch.Tensor, sink: torch.Tensor | None = None) -> torch.Tensor:
                ends = torch.arange(keys - queries + 1, keys + 1, device=device)
                keep = below(ends) & ~below(ends - case.window)
                if sink is None:
                    return hide(x, keep)
                scores = (x / TEMPERATURE).masked_fill(~keep, -math.inf)
                column = sink.to(x.dtype)[..., None].expand(batch, heads, queries, 1)
                return torch.softmax(torch.cat([scores, column], -1), -1)[..., :-1]

            def product(sx: Any, x: torch.Tensor, sink: torch.Tensor | None = None, **out: Any) -> Any:
                return sx.softmax(x, temperature=TEMPERATURE, window=(case.window - 1, 0), sink=sink, **out)

            visible = sum(min(end, case.window) for end in range(keys - queries + 1, keys + 1)) / (queries * keys)
            return Workload(
                lambda: (logits(), torch.randn(1, heads, 1, device=device)) if case.sink else (logits(),),
                windowed,
                product,
                lambda t: (1 + visible) * t[0].nbytes,
            )
    raise ValueError(f"{case.name}: unknown mask {case.mask!r}")
