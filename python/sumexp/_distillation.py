"""The divergence between a teacher's distribution and a student's."""

from typing import Any

from sumexp._call import call, is_distributed, operation
from sumexp._types import Array, Group, Reduction

__all__ = ["distillation_loss", "distillation_loss_backward"]


def detached(array: Any) -> Any:
    """A teacher's array, which autograd is not to follow."""
    return array.detach() if getattr(array, "requires_grad", False) else array


def _run(name: str, arguments: tuple[Any, ...], out: Array, group: Group) -> Any:
    arguments = arguments[0], detached(arguments[1]), *arguments[2:]
    if group is not None or is_distributed(arguments[0]):
        from sumexp._torch import shards

        return shards.run(name, arguments, out, group)
    return call(name, arguments, out)


@operation(_run)
def distillation_loss(
    logits: Array,
    teacher_logits: Array,
    axis: int = -1,
    *,
    beta: float = 0.0,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    keep: Array | None = None,
    reduction: Reduction = "mean",
    normalizer: float | Array | None = None,
    group: Group = None,
    out: Array | None = None,
) -> Array:
    """The divergence between the teacher's distribution p and the student's q. The teacher gets no gradient.

    Args:
        logits: The student's.
        teacher_logits: Of the same shape, in any floating dtype.
        beta: 0 gives KL(p || q), and 1 gives KL(q || p). In between it is the Jensen-Shannon divergence
            `beta * KL(p || m) + (1 - beta) * KL(q || m)`, where `m = beta * p + (1 - beta) * q`.
        temperature: Divides both sides' logits. The loss gets no factor of its square.
        softcap: Caps the student's logits, as `teacher_softcap` does the teacher's.
        keep: A bool for each row. Other rows have loss and gradient 0, whatever they hold. The mean omits them.
        normalizer: A number or scalar array that replaces the divisor of the mean, for gradient accumulation.
        group: A torch.distributed group whose ranks each hold the same slice of both sides' classes. Logits that are a
            DTensor need no group.
    """


@operation()
def distillation_loss_backward(
    grad: float | Array,
    logits: Array,
    teacher_logits: Array,
    axis: int = -1,
    *,
    beta: float = 0.0,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    keep: Array | None = None,
    reduction: Reduction = "mean",
    normalizer: float | Array | None = None,
    out: Array | None = None,
) -> Array:
    """The gradient in `logits` of `distillation_loss(logits, ...)`, from that in the loss. `out` may be `logits`."""
