"""Losses over logits. Their results are float32, or float64 for float64 logits."""

import math
from decimal import Decimal
from fractions import Fraction
from typing import Any

from sumexp._call import call, call_sharded, is_distributed
from sumexp._types import Array, Group, Reduction


def _check_grad_scale(scale: Any) -> None:
    if isinstance(scale, (int, float, Fraction, Decimal)):
        return
    if not hasattr(scale, "shape"):
        raise TypeError(f"cross_entropy: grad_scale must be a number or a scalar array, not {scale!r}")
    if math.prod(scale.shape) != 1:
        raise ValueError(f"cross_entropy: grad_scale must be a scalar, not of shape {tuple(scale.shape)}")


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
    grad_scale: float | Array | None = None,
    group: Group = None,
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
        grad_scale: A number or scalar array: the upstream gradient that you expect, such as a loss scale. It changes
            only the speed of PyTorch's eager autograd. Any upstream gradient gives the right result.
        group: A torch.distributed group whose ranks each hold a slice of the classes, in order. Indices and
            `class_weight` refer to all classes. Logits that are a DTensor need no group.
    """
    options = axis, class_weight, ignore_index, reduction, normalizer, label_smoothing, z_loss, temperature, softcap
    if grad_scale is not None:
        _check_grad_scale(grad_scale)
    if group is not None or is_distributed(logits):
        return call_sharded("cross_entropy", group, logits, target, *options)
    if grad_scale is not None and getattr(logits, "requires_grad", False):
        from sumexp._torch import is_eager, record

        if is_eager((logits, target, *options)):
            return record("cross_entropy", (logits, target, *options), grad_scale)
    return call("cross_entropy", logits, target, *options)


def token_logprobs(
    logits: Array,
    target: Array,
    axis: int = -1,
    *,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    group: Group = None,
) -> Array:
    """The log-probability of each row's target; with `return_entropy`, a pair of that and the row's entropy.

    Both are 0 in rows whose target is `ignore_index`. `group` is as in cross_entropy.
    """
    options = axis, temperature, softcap, ignore_index, return_entropy
    if group is not None or is_distributed(logits):
        return call_sharded("token_logprobs", group, logits, target, *options)
    return call("token_logprobs", logits, target, *options)


def kl_divergence(p_logits: Array, q_logits: Array, axis: int = -1, *, temperature: float | Array = 1.0) -> Array:
    """KL(softmax(p_logits) || softmax(q_logits)), one value a row."""
    return call("kl_divergence", p_logits, q_logits, axis, temperature)
