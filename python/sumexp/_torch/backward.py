"""The Operation of a backward kernel that starts again from its forward call's inputs."""

from collections.abc import Callable, Sequence

from torch import Tensor

from sumexp._torch.autograd import composed_gradients
from sumexp._torch.layout import empty_places
from sumexp._torch.operation import Arguments, Operation, Role


class BackwardOf(Operation):
    """Takes the gradients in the results, then the forward call's arguments, and then any `more`."""

    def __init__(
        self,
        forward: Operation,
        grads: Sequence[str] = ("grad",),
        input_of: Callable[[Arguments], str] | None = None,
        **more: Role,
    ) -> None:
        super().__init__(f"{forward.name}_backward", **dict.fromkeys(grads, Role.ARRAY), **forward.parameters, **more)
        self.of, self.grad_count, self.lead = forward, len(grads), forward.lead
        self.input_of = input_of or (lambda _: next(iter(forward.parameters)))

    def empty(self, a: Arguments) -> Tensor:
        return empty_places(getattr(a, self.input_of(a)))

    def composed(self, a: Arguments) -> Tensor:
        name = self.input_of(a)
        return composed_gradients(self.of, self._forward_arguments(a), a[: self.grad_count], [name])[name]

    def batches_as_rows(self, a: Arguments) -> bool:
        return self.of.batches_as_rows(self._forward_arguments(a))

    def _forward_arguments(self, a: Arguments) -> Arguments:
        return self.of.arguments(a[self.grad_count : self.grad_count + len(self.of.parameters)])
