"""The Operation of a backward operation that starts again from its forward call's inputs."""

from typing import Any

from sumexp._torch.autograd import composed_gradients
from sumexp._torch.operation import Arguments, Operation


class BackwardOf(Operation):
    def __init__(self, forward: Operation) -> None:
        super().__init__(str(forward.definition.backward))
        self.of, forward.backward_operation = forward, self
        forward.pack_backward = self.packer(self.picker or "", *(*self.upstream, "")[:2], *forward.parameters)

    def differentiated(self, a: Arguments) -> list[str]:
        """The inputs whose gradients are this call's results."""
        return [self.of.definition.differentiates[bool(self.picker and getattr(a, self.picker))]]

    def composed(self, a: Arguments) -> Any:
        grads = [grad for name in self.upstream if (grad := getattr(a, name)) is not None]
        found = tuple(composed_gradients(self.of, self.of.taken_from(a), grads, self.differentiated(a)).values())
        return found[0] if len(found) == 1 else found

    def batches_as_rows(self, a: Arguments) -> bool:
        return self.of.batches_as_rows(self.of.taken_from(a))
