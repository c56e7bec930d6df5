"""Runs one of PyTorch's functions on sumexp if it can, and otherwise as it is."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sumexp._torch.operation import PLAIN_TYPES
from sumexp.torch._attempts import FUNCTIONS, attempt_first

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
