import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from sumexp import _torch_private as private
from sumexp.torch._attempts import ATTEMPTS
from sumexp.torch._routes import route


class _Accelerate(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A checkpointed block runs again in the backward pass, out of this mode's reach, and must repeat every bit.
        # An exported program must run without sumexp, as it would have.
        if func in ATTEMPTS and not private.may_run_twice and not private.is_exporting:
            return route(func, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)


def _call_without_mode(kind: type[nn.Module]) -> Callable[..., Any]:
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        depth = 0 if self.training or torch.compiler.is_compiling() else private.count_function_modes()
        mode = private.function_mode_at(depth - 1) if depth else None
        if not isinstance(mode, _Accelerate):
            return super(kind, self).__call__(*args, **kwargs)  # type: ignore[misc]
        with private.without_innermost_function_mode():
            return call(self, *args, **kwargs)

    return call


@functools.cache
def _keep_fused_inference() -> None:
    """Under any mode these modules leave their fused path, which alone takes nested tensors and zeroes padding."""
    for kind in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder):
        kind.__call__ = _call_without_mode(kind)  # type: ignore[method-assign]


def accelerate() -> TorchFunctionMode:
    """A context in which this thread's softmax, log_softmax, softmin, logsumexp and cross_entropy run on sumexp.

    It covers functions, tensor methods and modules alike. Their backward passes run on sumexp too, inside it or not.
    Checkpointed blocks are left to PyTorch.
    """
    if not torch.compiler.is_compiling():
        _keep_fused_inference()
    return _Accelerate()
