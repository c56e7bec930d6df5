"""Imported only while torch.compile traces a call, since importing its machinery takes a second or more."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from sumexp.torch._attempts import FUNCTIONS, attempt_first


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def route_in_graph(index: int, *args: Any, **kwargs: Any) -> Any:
    """Dynamo keeps this whole, so it need not trace the choice. That is made on fake tensors in the next stage."""
    if has_free_unbacked_symbols([x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]):
        return FUNCTIONS[index](*args, **kwargs)  # sizes that depend on data cannot be checked
    return attempt_first(FUNCTIONS[index], args, kwargs)
