"""Checks that the ranks which share a vocabulary have one batch. With different ones, each would get a wrong loss."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sumexp._call import call

_PROJECTIONS = 4


def gather(tensor: Tensor, group: Any) -> Tensor:
    """Every rank's, stacked on a new first dimension."""
    ranks = dist.get_world_size(group)
    stacked = tensor.new_empty(ranks * tensor.numel())
    dist.all_gather_into_tensor(stacked, tensor.reshape(-1), group)
    return stacked.view(ranks, *tensor.shape)


def _labels(a: Any) -> tuple[str, Tensor, int]:
    """What says which rows count: its name in errors, its values, and the value of a row that does not."""
    if "target" in a._fields:
        return "targets", a.target, a.ignore_index
    if a.keep is not None:
        return "keep", a.keep != 0, 0
    rows, axis = (a.hidden, -1) if "hidden" in a._fields else (a.logits, a.axis)
    return "keep", rows.new_ones(rows.movedim(axis, 0).shape[1:], dtype=torch.bool), 0


def counted_tokens(a: Any) -> Tensor:
    """Those of a linear head's call that are not ignored."""
    _, labels, ignored = _labels(a)
    counted = labels != ignored
    return counted.any(-1) | (counted.shape[-1] == 0) if counted.dim() == a.hidden.dim() else counted


def check_batches(name: str, group: Any, a: Any, classes: int = 0) -> list[int]:
    """Raises on every rank or on none. Returns each rank's `classes`, which travel with the sizes."""
    label_name, labels, _ = _labels(a)
    has_indices = not labels.is_floating_point()
    rows = math.prod(size for d, size in enumerate(labels.shape) if has_indices or d != a.axis % labels.dim())
    own = torch.tensor([classes, rows], device=labels.device)
    sizes, row_counts = gather(own, group).T.tolist()
    if len(set(row_counts)) > 1:
        raise ValueError(f"{name}: the ranks that share a vocabulary must have the same rows, but have {row_counts}")
    if not has_indices or len(sizes) == 1:
        return list(sizes)
    all_labels = gather(labels.long(), group)
    differences = {label_name: (all_labels != all_labels[0]).any()}
    for field, what in (("hidden", "hidden states"), ("teacher_hidden", "hidden states of the teacher")):
        hidden = getattr(a, field, None)
        if hidden is not None and hidden.shape[:-1] == (counted := counted_tokens(a)).shape:  # else the call raises
            differences[what] = _hidden_states_differ(hidden.detach(), counted, group)
    for what, differs in zip(differences, torch.stack(list(differences.values())).tolist(), strict=True):
        if differs:
            raise ValueError(
                f"{name}: the ranks that share a vocabulary must have the same {what}, but theirs differ. "
                "For data parallelism, pass the whole weight, or a parameter that fully_shard manages."
            )
    return list(sizes)


def _hidden_states_differ(hidden: Tensor, counted: Tensor, group: Any) -> Tensor:
    """By a few projections of each token's, beyond what rounding explains."""
    width = hidden.shape[-1]
    steps = torch.arange(width * _PROJECTIONS, dtype=torch.float64, device=hidden.device)
    directions = (steps.square() + 1).sin().view(width, _PROJECTIONS) / math.sqrt(max(width, 1))
    # Compressed, a few huge features do not drown the others.
    projected = call("matmul", (hidden.asinh(), directions.to(hidden.dtype))).float()
    projections = gather(torch.where(counted[..., None], projected, 0).nan_to_num(), group)
    tolerance = max(4 * torch.finfo(hidden.dtype).eps, 1e-5) * projections.abs().amax((0, -1), keepdim=True)
    return ((projections - projections[0]).abs() > tolerance).any()
