"""Losses over logits. Their results are float32, or float64 for float64 logits."""

import math
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal

from sumexp._call import by_name, call, call_with, is_distributed, operation
from sumexp._types import Array, Group, Reduction

__all__ = [
    "cross_entropy", "cross_entropy_backward", "kl_divergence", "kl_divergence_backward", "token_logprobs",
    "token_logprobs_backward",
]  # fmt: skip


def _check_grad_scale(scale: Any) -> None:
    if isinstance(scale, (int, float, Fraction, Decimal)):
        return
    if not hasattr(scale, "shape"):
        raise TypeError(f"cross_entropy: grad_scale must be a number or a scalar array, not {scale!r}")
    if math.prod(scale.shape) != 1:
        raise ValueError(f"cross_entropy: grad_scale must be a scalar, not of shape {tuple(scale.shape)}")


def _run(name: str, arguments: tuple[Any, ...], out: Array, group: Group, grad_scale: Any = None) -> Any:
    logits = arguments[0]
    if grad_scale is not None:
        _check_grad_scale(grad_scale)
    if group is not None or is_distributed(logits):
        from sumexp._torch import shards

        return shards.run(name, arguments, out, group)
    if grad_scale is not None and getattr(logits, "requires_grad", False):
        from sumexp._torch.routing import is_eager, record

        if is_eager(arguments):
            return record(name, arguments, out, grad_scale)
    return call(name, arguments, out)


@operation(_run)
def cross_entropy(
    logits: Array,
    target: Array,
    axis: int = -1,
    *,
    class_weight: Array | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    normalizer: float | Array | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    mask: Array | None = None,
    grad_scale: float | Array | None = None,
    group: Group = None,
    out: Array | None = None,
) -> Array:
    """The cross-entropy between `target` and `softmax(logits)`.

    Args:
        target: Class indices, with the shape of `logits` less `axis`; or probabilities, with its whole shape.
        axis: The axis of the classes.
        class_weight: One weight for each class.
        ignore_index: Rows with this target add nothing to the loss, the gradient or the divisor of the mean.
        normalizer: A number or scalar array that replaces the divisor of the mean, for gradient accumulation.
        label_smoothing: The share of the target that is spread evenly over all classes.
        z_loss: Adds `z_loss * logsumexp(scores)**2` to each row, with no class weight.
        mask: Bool or integer, and broadcasts to `logits`. Zero takes a class out of its row.
        grad_scale: A number or scalar array: the upstream gradient that you expect, such as a loss scale. It changes
            only the speed of PyTorch's eager autograd. Any upstream gradient gives the right result.
        group: A torch.distributed group whose ranks each hold a slice of the classes, in order. Indices and
            `class_weight` refer to all classes. Logits that are a DTensor need no group.
    """


@operation(_run)
def token_logprobs(
    logits: Array,
    target: Array,
    axis: int = -1,
    *,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    mask: Array | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    group: Group = None,
    out: Array | None = None,
) -> Array:
    """The log-probability of each row's target; with `return_entropy`, a pair of that and the row's entropy.

    A `target` with as many dimensions as `logits` has several a row, along `axis`. A target of `ignore_index` gives 0,
    and so does the entropy of a row that has no other. `mask` and `group` are as in cross_entropy.
    """


@operation()
def kl_divergence(
    p_logits: Array,
    q_logits: Array,
    axis: int = -1,
    *,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    mask: Array | None = None,
    out: Array | None = None,
) -> Array:
    """KL(softmax(p_logits) || softmax(q_logits)), one value a row. The options apply to both."""


@operation()
def cross_entropy_backward(
    grad: float | Array,
    logits: Array,
    target: Array,
    axis: int = -1,
    *,
    class_weight: Array | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    normalizer: float | Array | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    mask: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The gradient in `logits` of `cross_entropy(logits, ...)`, from that in the loss. `out` may be `logits`."""


def _run_logprobs_backward(name: str, arguments: tuple[Any, ...], out: Array) -> Any:
    return call_with(name, arguments, out, return_entropy=by_name(name, arguments)["entropy_grad"] is not None)


@operation(_run_logprobs_backward)
def token_logprobs_backward(
    grad: float | Array,
    logits: Array,
    target: Array,
    axis: int = -1,
    *,
    entropy_grad: float | Array | None = None,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    mask: Array | None = None,
    ignore_index: int = -100,
    out: Array | None = None,
) -> Array:
    """The gradient in `logits` of `token_logprobs(logits, ...)`, from the gradients in its results."""


def _run_on_side(name: str, arguments: tuple[Any, ...], out: Array, side: str) -> Any:
    if side not in ("p", "q"):
        raise ValueError(f"{name}: side must be 'p' or 'q', not {side!r}")
    return call_with(name, arguments, out, in_q=side == "q")


@operation(_run_on_side)
def kl_divergence_backward(
    grad: float | Array,
    p_logits: Array,
    q_logits: Array,
    side: Literal["p", "q"],
    axis: int = -1,
    *,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    mask: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The gradient in `p_logits` or `q_logits` of `kl_divergence`, from the gradient in its result."""
