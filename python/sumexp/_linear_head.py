"""A language model's head and its loss in one step, which never holds all the logits."""

from collections.abc import Collection
from typing import Any

from sumexp._call import by_name, call, is_distributed, operation, wanted_among
from sumexp._loaded import loaded
from sumexp._types import Array, Group, Reduction

__all__ = [
    "linear_cross_entropy", "linear_cross_entropy_backward", "linear_token_logprobs", "linear_token_logprobs_backward",
]  # fmt: skip

DEFAULT_WORKSPACE_BYTES = 900_000_000


def _with_autocast(name: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
    given, torch = by_name(name, arguments), loaded.torch
    hidden = given["hidden"]
    if torch is not None and isinstance(hidden, torch.Tensor) and hidden.dtype != torch.float64:
        kind = hidden.device.type
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
            given["dtype"] = torch.get_autocast_dtype(kind)
    return given


def _run(name: str, arguments: tuple[Any, ...], out: Array, group: Group) -> Any:
    given, torch = _with_autocast(name, arguments), loaded.torch
    if group is not None or is_distributed(given["hidden"]) or is_distributed(given["weight"]):
        from sumexp._torch import shards

        return shards.run(name, tuple(given.values()), out, group)
    if name == "linear_cross_entropy" and out is None and torch is not None and torch.compiler.is_compiling():
        from sumexp._torch.linear_head import trace_cross_entropy

        return trace_cross_entropy(given)
    return call(name, tuple(given.values()), out)


def _run_backward(name: str, arguments: tuple[Any, ...], wanted: Collection[str]) -> tuple[Any, ...]:
    given = _with_autocast(name, arguments)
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
