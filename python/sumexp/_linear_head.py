"""A language model's head and its loss in one step, which never holds all the logits."""

from typing import Any

from sumexp._call import call, call_sharded, is_distributed
from sumexp._loaded import loaded
from sumexp._types import Array, Group, Reduction

DEFAULT_WORKSPACE_BYTES = 900_000_000


def _run(name: str, hidden: Array, weight: Array, bias: Array, workspace: int, group: Group, *rest: Any) -> Any:
    torch = loaded.torch
    if torch is None or not isinstance(hidden, torch.Tensor):
        arguments = hidden, weight, bias, None, workspace, *rest
        return call(name, *arguments) if group is None else call_sharded(name, group, *arguments)
    from sumexp._torch import linear_head

    arguments = hidden, weight, bias, linear_head.autocast_dtype(hidden), workspace, *rest
    if group is not None or is_distributed(hidden) or is_distributed(weight):
        return call_sharded(name, group, *arguments)
    if name == "linear_cross_entropy" and torch.compiler.is_compiling():
        return linear_head.trace_cross_entropy(arguments)
    return call(name, *arguments)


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
) -> Array:
    """`cross_entropy(hidden @ weight.T + bias, target)`, a chunk of logits at a time.

    Args:
        hidden: (..., width).
        weight: (vocabulary, width). With `group`, this rank's slice of the vocabulary.
        target: Class indices into the whole vocabulary, with the shape of `hidden` less its last dimension.
        group: A torch.distributed group whose ranks hold the vocabulary in order, and the same `hidden` and `target`.
        workspace_bytes: Bounds the memory for a chunk of logits and for float32 sums.
    """
    options = -1, None, ignore_index, reduction, normalizer, label_smoothing, z_loss, temperature, softcap
    return _run("linear_cross_entropy", hidden, weight, bias, workspace_bytes, group, target, *options)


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
) -> Array:
    """`token_logprobs(hidden @ weight.T + bias, target)`, with the other arguments of linear_cross_entropy."""
    options = -1, temperature, softcap, ignore_index, return_entropy
    return _run("linear_token_logprobs", hidden, weight, bias, workspace_bytes, group, target, *options)
