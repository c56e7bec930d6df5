"""Foresees the upstream gradient of a scalar loss: 1, a loss scale, or one over the accumulation steps.

With it right, a loss and its gradient move the logits' bytes twice; with no guess, three times; with it wrong, four
times, since the backward kernel then computes the gradient again. The result is the same in each case.
"""

import collections
import math

import torch
from torch import Tensor

_WORTH_WATCHING = 16 << 20  # bytes of logits
# The last two upstream gradients for each kind of logits, in host memory that a GPU fills without making anyone wait.
_recent: dict[tuple[torch.device, torch.dtype, int], collections.deque[Tensor]] = {}


def has_saved_tensor_hooks() -> bool:
    """Checkpointing and offloading, which use them, are there to keep less."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def foresee(logits: Tensor) -> float | None:
    """None where a gradient written ahead would probably be wasted."""
    if has_saved_tensor_hooks():
        return None
    recent = _recent.get(_kind(logits)) if logits.nbytes >= _WORTH_WATCHING else None
    if recent is None:
        return None if logits.dtype == torch.float16 else 1.0  # float16 is trained with a loss scale
    older, newer = (each.item() for each in recent)
    return newer if older == newer and math.isfinite(newer) else None


def observe(logits: Tensor, grad: Tensor) -> None:
    if logits.nbytes < _WORTH_WATCHING or (grad.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    recent = _recent.get(_kind(logits))
    if recent is None:
        ones = torch.ones(2, dtype=grad.dtype, device="cpu", pin_memory=grad.is_cuda)
        recent = _recent[_kind(logits)] = collections.deque(ones)
    recent[0].copy_(grad, non_blocking=True)
    recent.rotate()


def is_plain(grad: Tensor) -> bool:
    """Whether a backward pass runs on real memory: it is not recorded, batched or traced."""
    return (
        type(grad) is Tensor
        and not torch.is_grad_enabled()
        and torch._C._has_storage(grad)
        and torch._C._len_torch_dispatch_stack() == 0
    )


def _kind(logits: Tensor) -> tuple[torch.device, torch.dtype, int]:
    return logits.device, logits.dtype, logits.dim()
