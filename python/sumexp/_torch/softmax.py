"""The softmax family, logsumexp and top-k."""

import math
import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from sumexp._call import call
from sumexp._core import run_kernel
from sumexp._torch import formulas
from sumexp._torch.autograd import eager_function, is_plain
from sumexp._torch.backward import BackwardOf
from sumexp._torch.layout import accumulator, empty_ordered, empty_places, empty_rows, reduced_dims
from sumexp._torch.operation import Arguments, Operation, Role

OPTIONS = {
    "axis": Role.AXES,
    "temperature": Role.NUMBERS,
    "softcap": Role.FLOAT,
    "bias": Role.BROADCAST,
    "mask": Role.BROADCAST,
    "lengths": Role.NUMBERS,
    "causal": Role.BOOL,
    "dtype": Role.DTYPE,
}


def _accumulator(a: Arguments, *arrays: Any) -> torch.dtype:
    """The kernels take a number in the place of a bias as a float64 array."""
    return accumulator(*arrays, a.temperature, torch.float64 if isinstance(a.bias, float | int) else a.bias, a.dtype)


def _scores(name: str, a: Arguments, sign: int = 1) -> tuple[formulas.Scores, list[int], Tensor | None]:
    """The scores, their axes and their visible places."""
    dims = reduced_dims(name, a.axis, a.x.dim())
    keep = formulas.visible(a.x, a, dims)
    x = sign * a.x.to(_accumulator(a, a.x) if a.x.is_floating_point() else torch.float64)
    return formulas.scores(x, dims, keep, a.temperature, a.softcap, a.bias), dims, keep


def _log_probabilities(scores: Tensor, dims: Sequence[int], keep: Tensor | None) -> Tensor:
    if keep is None:
        return formulas.log_softmax(scores, dims)
    live = formulas.has_weight(scores, dims)
    return formulas.kept(keep & live, formulas.log_softmax(formulas.kept(live, scores), dims), -math.inf)


def _gradients(name: str, a: Arguments, y: Tensor, grad: Tensor, needed: Collection[str]) -> dict[str, Tensor]:
    """Those in `x` and `bias`, of `y = name(x, ...)`."""
    found, hiding = {}, (a.bias, a.mask, a.lengths, a.causal)
    if "x" in needed:
        x = None if a.softcap is None else a.x
        found["x"] = call(f"{name}_backward", grad, y, x, a.axis, a.temperature, a.softcap, *hiding, a.x.dtype, None)
    if "bias" in needed:
        is_unscaled = name != "softmin" and a.softcap is None and type(a.temperature) is float and a.temperature == 1
        if is_unscaled and "x" in found and a.x.dtype == a.bias.dtype:
            in_scores = found["x"]
        else:
            kernel = "log_softmax_backward" if name == "log_softmax" else "softmax_backward"
            in_scores = call(kernel, grad, y, None, a.axis, 1.0, None, *hiding, a.bias.dtype, None)
        found["bias"] = in_scores.sum_to_size(a.bias.shape)
    return found


class Softmax(Operation):
    lead, takes_out, kept_results = "x", True, slice(1)

    def __init__(self, name: str) -> None:
        super().__init__(name, x=Role.ARRAY, **OPTIONS)
        kernel = sys.intern(f"{name}_backward")

        def forward(ctx: Any, x: Tensor, arguments: tuple[Any, ...]) -> Any:
            y = run_kernel(name, arguments)
            ctx.save_for_backward(y)
            ctx.options = *arguments[1:-2], x.dtype, None
            return y

        def backward(ctx: Any, grad: Tensor) -> tuple[Any, None]:
            return call(kernel, grad, ctx.saved_tensors[0], None, *ctx.options), None

        self._record_alone = eager_function(self, forward, backward)

    def record_quickly(self, arguments: tuple[Any, ...]) -> Any:
        x, axis, temperature, softcap, bias, mask, lengths, causal, _, out = arguments
        is_fixed = type(axis) is int and type(temperature) is float and type(causal) is bool
        is_alone = is_fixed and softcap is bias is mask is lengths is out is None
        return self._record_alone(x, arguments) if is_alone else None

    def empty(self, a: Arguments) -> Tensor:
        return empty_places(a.x, a.dtype)

    def composed(self, a: Arguments) -> Tensor:
        scores, dims, keep = _scores(self.name, a, -1 if self.name == "softmin" else 1)
        logs = _log_probabilities(scores.relative, dims, keep)
        return (logs if self.name == "log_softmax" else logs.exp()).to(a.dtype or a.x.dtype)

    def unused_by_gradients(self, a: Arguments, needed: Collection[str]) -> Collection[str]:
        return ("x",) if a.softcap is None and "temperature" not in needed else ()

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        return _gradients(self.name, a, results[0], grads[0], needed)


class SoftmaxBackward(Operation):
    lead, takes_out = "y", True

    def __init__(self, name: str) -> None:
        super().__init__(name, grad=Role.ARRAY, y=Role.ARRAY, x=Role.ARRAY, **OPTIONS)

    def empty(self, a: Arguments) -> Tensor:
        return empty_places(a.y, a.dtype)

    def composed(self, a: Arguments) -> Tensor:
        dims, wide = reduced_dims(self.name, a.axis, a.y.dim()), _accumulator(a, a.y, a.grad, a.x)
        keep = formulas.visible(a.y, a, dims)
        y, grad = a.y.to(wide), formulas.kept(keep, a.grad.to(wide))
        if self.name == "log_softmax_backward":
            total = formulas.row_sum(grad, dims)
            result = torch.where(y > -0.5, grad - total - y.expm1() * total, grad - y.exp() * total)
            result = formulas.kept(formulas.has_weight(y, dims), result)
        else:
            result = y * (grad - formulas.row_sum(grad * y, dims)) * (-1 if self.name == "softmin_backward" else 1)
        if a.softcap is not None:
            x = formulas.kept(keep, a.x.to(wide))
            result = result * (1 - torch.tanh(x.masked_fill(x.isinf(), 0) / a.softcap) ** 2)
        result = result * formulas.inverse_temperature(a.temperature, dims, wide)
        return formulas.kept(keep, result).to(a.dtype or a.y.dtype)


class LogSumExp(Operation):
    lead = "x"

    def empty(self, a: Arguments) -> Tensor:
        return empty_rows(a.x, reduced_dims(self.name, a.axis, a.x.dim()), a.dtype or a.x.dtype, a.keepdims)

    def composed(self, a: Arguments) -> Tensor:
        scores, dims, _ = _scores(self.name, a)
        result = formulas.logsumexp(scores, dims)
        return (result if a.keepdims else result.squeeze(dims)).to(a.dtype or a.x.dtype)

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        return {"x": call("logsumexp_backward", grads[0], *a)} if "x" in needed else {}


class TopK(Operation):
    lead, has_several_results = "x", True
    kept_results = slice(1, 2)  # only the indices, since routers rescale the values in place

    def empty(self, a: Arguments) -> tuple[Tensor, ...]:
        shape = list(a.x.shape)
        shape[self._dim(a)] = a.k
        return tuple(empty_ordered(a.x, shape, a.x.stride(), dtype) for dtype in (a.x.dtype, torch.int64))

    def composed(self, a: Arguments) -> tuple[Tensor, Tensor]:
        scores, dims, keep = _scores(self.name, a)
        indices = scores.ranks.sort(stable=True, dim=dims[0], descending=True).indices.narrow(dims[0], 0, a.k)
        if a.renormalize:
            keep = None if keep is None else keep.expand_as(scores.relative).gather(dims[0], indices)
            logs = _log_probabilities(scores.relative.gather(dims[0], indices), dims, keep)
        else:
            logs = _log_probabilities(scores.relative, dims, keep).gather(dims[0], indices)
        return (logs if a.log else logs.exp()).to(a.x.dtype), indices

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        """Those of a softmax over whole rows, in which renormalising hides the places that were not picked."""
        dim, indices, name = self._dim(a), results[0], "log_softmax" if a.log else "softmax"
        scatter = Tensor.scatter_ if is_plain(grads[0]) else Tensor.scatter
        if a.renormalize and "x" in needed and a.softcap is a.bias is a.mask is a.lengths is None and not a.causal:
            y = call(name, a.x.gather(dim, indices), *a[1 : 1 + len(OPTIONS)], None)  # of the k places alone
            return {"x": scatter(torch.zeros_like(a.x), dim, indices, _gradients(name, a, y, grads[0], ["x"])["x"])}
        if a.renormalize:
            picked = torch.zeros_like(a.x, dtype=torch.bool).scatter(dim, indices, True)
            a = a._replace(mask=picked if a.mask is None else picked & (a.mask != 0))
        y = call(name, *a[: 1 + len(OPTIONS)], None)
        return _gradients(name, a, y, scatter(torch.zeros_like(y), dim, indices, grads[0]), needed)

    def _dim(self, a: Arguments) -> int:
        return reduced_dims(self.name, a.axis, a.x.dim())[0]


_LOGSUMEXP = LogSumExp("logsumexp", x=Role.ARRAY, **OPTIONS, keepdims=Role.BOOL)

OPERATIONS = [
    *(Softmax(name) for name in ("softmax", "log_softmax", "softmin")),
    *(SoftmaxBackward(f"{name}_backward") for name in ("softmax", "log_softmax", "softmin")),
    _LOGSUMEXP,
    BackwardOf(_LOGSUMEXP),
    TopK("topk_softmax", x=Role.ARRAY, **OPTIONS, k=Role.INT, renormalize=Role.BOOL, log=Role.BOOL),
]
