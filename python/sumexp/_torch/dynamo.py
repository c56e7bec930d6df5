"""Imported only while torch.compile traces a call, since importing its machinery takes a second or more."""

from typing import Any

import torch

import sumexp._torch  # noqa: F401 (registers the operators)
from sumexp._core import run


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_in_graph(name: str, *arguments: Any) -> Any:
    """Dynamo keeps this whole. The next stage runs it on fake tensors, and so records the operator."""
    return run(name, arguments)
