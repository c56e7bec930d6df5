from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from sumexp.torch._functions import cross_entropy, log_softmax, logsumexp, softmax, softmin

_REPLACEMENTS: dict[Any, Callable[..., torch.Tensor]] = {
    **dict.fromkeys((torch.softmax, torch.Tensor.softmax, torch.special.softmax, F.softmax), softmax),
    **dict.fromkeys(
        (torch.log_softmax, torch.Tensor.log_softmax, torch.special.log_softmax, F.log_softmax), log_softmax
    ),
    **dict.fromkeys((torch.logsumexp, torch.Tensor.logsumexp, torch.special.logsumexp), logsumexp),
    F.softmin: softmin,
    F.cross_entropy: cross_entropy,
}
_NUMPY_SPELLINGS = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input"}


class _Accelerate(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replacement = _REPLACEMENTS.get(func)
        if replacement is None or _would_upset_checkpointing(replacement):
            return func(*args, **kwargs) if kwargs else func(*args)
        return replacement(*args, **{_NUMPY_SPELLINGS.get(name, name): value for name, value in (kwargs or {}).items()})


def _would_upset_checkpointing(replacement: Callable[..., torch.Tensor]) -> bool:
    """A checkpointed block runs again in the backward pass, out of this mode's reach, and must save the same tensors.

    The softmax family saves what PyTorch's does, but selective checkpointing matches the operators too.
    """
    if torch.compiler.is_compiling() or torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
        return False
    return replacement in (logsumexp, cross_entropy) or torch._C._len_torch_dispatch_stack() > 0


def accelerate() -> TorchFunctionMode:
    """A context in which this thread's softmax, log_softmax, softmin, logsumexp and cross_entropy run on sumexp.

    It covers functions, tensor methods and modules alike. Their backward passes run on sumexp too, inside it or not.
    """
    return _Accelerate()
