import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorCalls(TorchDispatchMode):
    """Records the calls of sumexp's operators, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "sumexp":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def runs_on_sumexp(result):
    """Whether the autograd graph behind a result has one of sumexp's nodes."""
    nodes, seen = [result.grad_fn], set()
    while nodes and not nodes[-1].name().startswith("Sumexp"):
        seen.add(node := nodes.pop())
        nodes += [each for each, _ in node.next_functions if each is not None and each not in seen]
    return bool(nodes)


def compiled_call(function, *arguments):
    """The result of the compiled function, and the names of sumexp's operators in its forward graph."""
    names = set()

    def compile_forward(graph, _inputs):
        targets = (node.target for node in graph.graph.nodes)
        names.update(
            each.name().removeprefix("sumexp::") for each in targets if getattr(each, "namespace", "") == "sumexp"
        )
        return graph

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=compile_forward, bw_compiler=lambda graph, _inputs: graph)
    return torch.compile(function, fullgraph=True, backend=backend)(*arguments), names
