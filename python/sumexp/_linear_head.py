"""A language model's head and its loss in one step, which never holds all the logits."""

from collections.abc import Collection
from typing import Any

from sumexp._call import by_name, call, is_distributed, operation, wanted_among
from sumexp._distillation import detached
from sumexp._loaded import loaded
from sumexp._types import Array, Group, Reduction

__all__ = [
    "linear_cross_entropy",
    "linear_cross_entropy_backward",
    "linear_distillation_loss",
    "linear_distillation_loss_backward",
    "linear_token_logprobs",
    "linear_token_logprobs_backward",
]  # fmt: skip

DEFAULT_WORKSPACE_BYTES = 900_000_000


def _prepared(name: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
    """By name, with autocast's dtype, and with a teacher that autograd is not to follow."""
    given, torch = by_name(name, arguments), loaded.torch
    hidden = given["hidden"]
    if "teacher_hidden" in given:
        given.update({each: detached(given[each]) for each in ("teacher_hidden", "teacher_weight", "teacher_bias")})
    if torch is not None and isinstance(hidden, torch.Tensor) and hidden.dtype != torch.float64:
        kind = hidden.device.type
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
            given["dtype"] = torch.get_autocast_dtype(kind)
    return given


def _run(name: str, arguments: tuple[Any, ...], out: Array, group: Group) -> Any:
    given, torch = _prepared(name, arguments), loaded.torch
    if group is not None or any(is_distributed(given.get(each)) for each in ("hidden", "weight", "teacher_weight")):
        from sumexp._torch import shards

        return shards.run(name, tuple(given.values()), out, group)
    if out is None and torch is not None and torch.compiler.is_compiling():
        from sumexp._torch.linear_head import trace

        return trace(name, given)
    return call(name, tuple(given.values()), out)


def _run_backward(name: str, arguments: tuple[Any, ...], wanted: Collection[str]) -> tuple[Any, ...]:
    given = _prepared(name, arguments)
    names = wanted_among(name, ("hidden", "weight", "bias"), wanted)
    given.update({f"wants_{each}": given[each] is not None for each in names})
    if "entropy_grad" in given:
        given["return_entropy"] = given["entropy_grad"] is not None
    found = call(name, tuple(given.values()))
    gradients = list(found) if isinstance(found, tuple) else [found]
    return tuple(gradients.pop(0) if given[f"wants_{each}"] else None for each in ("hidden", "weight", "bias"))


@operation(_run)
def linear_cross_entropy(
    hidden: Array,
    weight: Array,
    target: Array,
    *,
    bias: Array | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    normalizer: float | Array | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    group: Group = None,
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
    out: Array | None = None,
) -> Array:
    """`cross_entropy(hidden @ weight.T + bias, target)`, a chunk of logits at a time.

    Args:
        hidden: (..., width).
        weight: (vocabulary, width). With `group`, this rank's slice of the vocabulary.
        target: Class indices into the whole vocabulary, with the shape of `hidden` less its last dimension.
        group: A torch.distributed group whose ranks hold the vocabulary in order, and the same `hidden` and `target`.
        workspace_bytes: Bounds the memory for a chunk of logits and for float32 sums.
    """


@operation(_run)
def linear_token_logprobs(
    hidden: Array,
    weight: Array,
    target: Array,
    *,
    bias: Array | None = None,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    group: Group = None,
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
    out: Array | None = None,
) -> Array:
    """`token_logprobs(hidden @ weight.T + bias, target)`, with the other arguments of linear_cross_entropy."""


@operation(_run_backward)
def linear_cross_entropy_backward(  # type: ignore[empty-body]
    grad: float | Array,
    hidden: Array,
    weight: Array,
    target: Array,
    *,
    bias: Array | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    normalizer: float | Array | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
    wanted: Collection[str] = ("hidden", "weight", "bias"),
) -> tuple[Array, Array, Array]:
    """The gradients of `linear_cross_entropy` in `hidden`, `weight` and `bias`; None for any not given or `wanted`."""


@operation(_run_backward)
def linear_token_logprobs_backward(  # type: ignore[empty-body]
    grad: float | Array,
    hidden: Array,
    weight: Array,
    target: Array,
    *,
    entropy_grad: float | Array | None = None,
    bias: Array | None = None,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
    wanted: Collection[str] = ("hidden", "weight", "bias"),
) -> tuple[Array, Array, Array]:
    """The gradients of `linear_token_logprobs`, as linear_cross_entropy_backward gives them."""


@operation(_run)
def linear_distillation_loss(
    hidden: Array,
    weight: Array,
    teacher_hidden: Array,
    teacher_weight: Array,
    *,
    bias: Array | None = None,
    teacher_bias: Array | None = None,
    beta: float = 0.0,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    keep: Array | None = None,
    reduction: Reduction = "mean",
    normalizer: float | Array | None = None,
    group: Group = None,
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
    out: Array | None = None,
) -> Array:
    """`distillation_loss` of two heads' logits, with the other arguments of linear_cross_entropy.

    Args:
        teacher_hidden: Has the tokens of `hidden`, and a width of its own.
        teacher_weight: Has the classes of `weight`, or with `group` the same slice of them.
        keep: A bool for each token. The others are not multiplied.
    """


@operation(_run_backward)
def linear_distillation_loss_backward(  # type: ignore[empty-body]
    grad: float | Array,
    hidden: Array,
    weight: Array,
    teacher_hidden: Array,
    teacher_weight: Array,
    *,
    bias: Array | None = None,
    teacher_bias: Array | None = None,
    beta: float = 0.0,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    keep: Array | None = None,
    reduction: Reduction = "mean",
    normalizer: float | Array | None = None,
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
    wanted: Collection[str] = ("hidden", "weight", "bias"),
) -> tuple[Array, Array, Array]:
    """The gradients of `linear_distillation_loss`, as linear_cross_entropy_backward gives them."""
