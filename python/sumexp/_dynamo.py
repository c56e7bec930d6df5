"""Imported only while torch.compile traces a call, since importing its machinery takes a second or more."""

from typing import Any

import torch

from sumexp import _torch_private as private
from sumexp._core import run


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_in_graph(name: str, out: Any, *arguments: Any) -> Any:
    """Dynamo keeps this whole. The next stage runs it on fake tensors, and so records the operator."""
    try:
        sides = [side for x in arguments if isinstance(x, tuple | list) for side in x]
        if any(isinstance(side, torch.Tensor) for side in sides) and private.refuses_scalar_reads():
            raise TypeError(f"{name}: a compiled graph cannot read a window or a shape from arrays")
        return run(name, arguments, out)
    except (TypeError, ValueError, IndexError) as error:
        if not private.is_tracing():
            raise
        raise private.as_graph_break(error) from None
