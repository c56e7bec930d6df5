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
