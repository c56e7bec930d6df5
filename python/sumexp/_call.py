"""The one step between a public function and its kernel."""

from typing import Any

from sumexp._core import run
from sumexp._loaded import loaded


def call(name: str, *arguments: Any) -> Any:
    """Runs a kernel of python/binding, which hands over to sumexp._torch whenever PyTorch must see the call."""
    if loaded.torch is not None and loaded.torch.compiler.is_dynamo_compiling():
        from sumexp._torch.dynamo import call_in_graph

        return call_in_graph(name, *arguments)
    return run(name, arguments)


def is_distributed(array: Any) -> bool:
    return type(array).__name__ == "DTensor"


def call_sharded(name: str, group: Any, *arguments: Any) -> Any:
    """Runs a loss over a vocabulary that is sharded by `group`, or as a DTensor."""
    from sumexp._torch import shards

    return shards.run(name, group, arguments)
