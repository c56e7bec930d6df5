"""One small call of each row operation with each of its options, for the tests that apply to all of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import sumexp


@dataclass
class Case:
    function: Callable  # of the differentiable inputs
    inputs: tuple[torch.Tensor, ...]

    def requiring_grad(self):
        return tuple(each.detach().clone().requires_grad_() for each in self.inputs)


def _builders(device, dtype):
    def normal(*shape):
        return torch.randn(shape, dtype=dtype, device=device)

    def positive(*shape):
        return torch.rand(shape, dtype=dtype, device=device) + 0.5

    def tensor(values):
        return torch.tensor(values, device=device)

    x = normal(2, 3, 5)
    mask = tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]]).bool()
    lengths = tensor([[4], [2]])
    target = tensor([[0, 4, -100], [2, 2, 1]])
    weight = positive(5)
    classes, several = tensor([1, 1, 1, 0, 1]), torch.stack([target, target.flip(0), target], -1)

    def finite(logs):
        return logs.masked_fill(logs == -math.inf, 0)

    cases = {}
    for name in ("softmax", "log_softmax", "softmin", "logsumexp"):
        f = getattr(sumexp, name)
        cases |= {
            name: (f, x),
            f"{name}-axes": (lambda x, f=f: f(x, (0, 2)), x),
            f"{name}-transposed": (lambda x, f=f: f(x.transpose(0, 2), 1, temperature=0.7), x),
            f"{name}-bias": (lambda x, b, f=f: f(x, bias=b), x, normal(3, 5)),
            f"{name}-scores": (
                lambda x, b, t, f=f: finite(f(x, temperature=t, softcap=2.0, bias=b, mask=mask, lengths=lengths)),
                *(x, normal(2, 1, 5), positive(1, 3)),
            ),
            f"{name}-sink": (
                lambda x, s, f=f: finite(f(x, window=(1, None), sink=s, lengths=lengths)),
                *(x, normal(1, 3)),
            ),
            f"{name}-causal": (lambda x, t, f=f: finite(f(x, temperature=t, causal=True)), x, positive()),
        }
    for name in ("softmax", "log_softmax", "softmin"):
        f, y = getattr(sumexp, f"{name}_backward"), getattr(sumexp, name)(x)
        cases[f"{name}_backward"] = (lambda g, y, x, f=f: f(g, y, softcap=3.0, x=x), normal(2, 3, 5), y, x)
    cross_entropy, topk = sumexp.cross_entropy, sumexp.topk_softmax
    distill, teacher = sumexp.distillation_loss, 2 * x.cos()
    return cases | {
        "logsumexp-keepdims": (lambda x: sumexp.logsumexp(x, 1, keepdims=True), x),
        "topk": (lambda x: topk(x, 2)[0], x),
        "topk-routing": (lambda x, t: topk(x, 3, temperature=t, renormalize=True)[0], x, positive(2, 3)),
        "topk-routing-log": (lambda x: topk(x, 2, 1, renormalize=True, log=True)[0], x),
        "topk-columns": (lambda x, b: topk(x, 2, 1, bias=b, log=True, renormalize=True)[0], x, normal(3, 5)),
        "topk-scores": (
            lambda x, t: topk(x, 4, temperature=t, softcap=3.0, mask=mask, renormalize=True)[0],
            *(x, positive(2, 3)),
        ),
        "topk-sink": (lambda x, s: topk(x, 2, window=(2, 0), sink=s)[0], x, normal()),
        "cross_entropy-mask": (lambda x: cross_entropy(x, target, mask=classes, label_smoothing=0.1), x),
        "token_logprobs-several": (
            lambda x: torch.cat(
                [r.flatten() for r in sumexp.token_logprobs(x, several, mask=classes, return_entropy=True)]
            ),
            x,
        ),
        "kl_divergence-mask": (lambda p, q: sumexp.kl_divergence(p, q, softcap=2.0, mask=mask), x, normal(2, 3, 5)),
        "cross_entropy": (lambda x: cross_entropy(x, target), x),
        "cross_entropy-rows": (lambda x: cross_entropy(x.mT, target, 1, reduction="none", class_weight=weight), x),
        "cross_entropy-options": (
            lambda x, w, t: cross_entropy(
                x, target, class_weight=w, label_smoothing=0.1, z_loss=0.01, temperature=t, softcap=4.0
            ),
            *(x, weight, positive(2, 3)),
        ),
        "cross_entropy-normalizer": (lambda x, n: cross_entropy(x, target, normalizer=n), x, positive()),
        "cross_entropy-probabilities": (
            lambda x, p: cross_entropy(x, p, class_weight=weight, label_smoothing=0.2),
            *(x, positive(2, 3, 5)),
        ),
        "token_logprobs": (lambda x: sumexp.token_logprobs(x, target), x),
        "token_logprobs-entropy": (
            lambda x, t: torch.stack(sumexp.token_logprobs(x, target, temperature=t, softcap=3.0, return_entropy=True)),
            *(x, positive(2, 1)),
        ),
        "distillation_loss": (lambda x: distill(x, teacher), x),
        "distillation_loss-reversed": (
            lambda x, n: distill(x, teacher, beta=1, teacher_softcap=2.0, keep=target >= 0, normalizer=n),
            *(x, positive()),
        ),
        "distillation_loss-mixed": (
            lambda x, t: distill(
                x.mT, teacher.mT, 1, beta=0.3, temperature=t, softcap=3.0, keep=target >= 0, reduction="none"
            ),
            *(x, positive(2, 3)),
        ),
        "kl_divergence": (
            lambda p, q, t: sumexp.kl_divergence(p, q, 1, temperature=t),
            *(x, normal(2, 5, 3).mT, positive(2, 5)),
        ),
    }


NAMES = list(_builders("cpu", torch.float64))
every_case = pytest.mark.parametrize("name", NAMES)


def build(name, device, dtype=torch.float64):
    function, *inputs = _builders(device, dtype)[name]
    return Case(function, tuple(inputs))
