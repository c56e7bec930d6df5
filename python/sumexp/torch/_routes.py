"""Runs one of PyTorch's functions on sumexp if it can, and otherwise as it is."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sumexp._torch.operation import PLAIN_TYPES
from sumexp.torch import _attempts

ATTEMPTS: dict[Any, Callable[..., Tensor | None]] = {
    **{
        getattr(owner, name): functools.partial(_attempts.softmax, name)
        for owner in (torch, Tensor, torch.special, F)
        for name in ("softmax", "log_softmax")
    },
    **dict.fromkeys((torch.logsumexp, Tensor.logsumexp, torch.special.logsumexp), _attempts.logsumexp),
    F.softmin: functools.partial(_attempts.softmax, "softmin"),
    F.cross_entropy: _attempts.cross_entropy,
}
FUNCTIONS = tuple(ATTEMPTS)
_NO_SUBCLASSES = (*PLAIN_TYPES, int, type(None), str, float, bool)  # isinstance is slow to say no
_INDICES = {function: index for index, function in enumerate(FUNCTIONS)}


def route(function: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    for x in (*args, *kwargs.values()) if kwargs else args:
        if type(x) not in _NO_SUBCLASSES and isinstance(x, Tensor):
            return function(*args, **kwargs)
    if is_dynamo_compiling():
        from sumexp.torch._dynamo import route_in_graph

        return cast("Tensor", route_in_graph(_INDICES[function], *args, **kwargs))
    return attempt_first(function, args, kwargs)


_NUMPY_SPELLINGS = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input"}


def attempt_first(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    named = {_NUMPY_SPELLINGS.get(name, name): x for name, x in kwargs.items()} if kwargs else kwargs
    result = ATTEMPTS[function](*args, **named)
    return function(*args, **kwargs) if result is None else result
