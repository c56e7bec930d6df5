"""The softmax family, logsumexp and top-k."""

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from sumexp._call import call
from sumexp._core import execute
from sumexp._torch import formulas
from sumexp._torch.autograd import eager_function, is_plain
from sumexp._torch.backward import BackwardOf
from sumexp._torch.formulas import accumulator, reduced_dims
from sumexp._torch.operation import Arguments, Operation

_SIMPLE_OPTIONS = "axis", "temperature", "causal"


def _accumulator(a: Arguments, *arrays: Any) -> torch.dtype:
    """The kernels take a number in the place of a bias as a float64 array."""
    bias = torch.float64 if isinstance(a.bias, float | int) else a.bias
    return accumulator(*arrays, a.temperature, a.sink, bias, a.dtype)


def _scores(a: Arguments, sign: int = 1) -> tuple[formulas.Scores, list[int], Tensor | None]:
    """The scores, their axes and their visible places."""
    dims = reduced_dims(a.axis, a.x.dim())
    keep = formulas.visible(a.x, a, dims)
    x = sign * a.x.to(_accumulator(a, a.x) if a.x.is_floating_point() else torch.float64)
    return formulas.scores(x, dims, keep, a.temperature, a.softcap, a.bias), dims, keep


def _log_probabilities(scores: formulas.Scores, dims: Sequence[int], keep: Tensor | None, sink: Any) -> Tensor:
    if sink is None:
        return formulas.log_probabilities(scores.relative, dims, keep)
    total, share = formulas.with_sink(formulas.logsumexp(scores, dims), sink, dims)
    if keep is None:  # a row with nothing to sum, not even its sink, is then NaN
        keep, share = total.new_ones((), dtype=torch.bool), formulas.kept(total != -math.inf, share, math.nan)
    return formulas.kept(keep, formulas.log_probabilities(scores.relative, dims, keep) + share, -math.inf)


def _sink_probability(a: Arguments, x: Tensor) -> Tensor:
    """In each row."""
    total: Tensor = _LOGSUMEXP(*_LOGSUMEXP.taken_from(a, x=x, dtype=_accumulator(a, x), keepdims=False))
    return torch.where(a.sink.isinf(), a.sink > 0, (a.sink - total).exp())


def _summed_to(rows: Tensor, sink: Tensor) -> Tensor:
    return rows.sum_to_size(sink.shape).to(sink.dtype)


class Softmax(Operation):
    def __init__(self, name: str, sign: int = 1, is_log: bool = False) -> None:
        super().__init__(name)
        self.sign, self.is_log = sign, is_log
        of_gradient = SoftmaxBackward(self)
        pack = of_gradient.packer("grad", "y", "dtype", *_SIMPLE_OPTIONS)
        names = list(self.parameters)
        self._simple = operator.itemgetter(*map(names.index, _SIMPLE_OPTIONS))
        self._others = operator.itemgetter(*map(names.index, set(names) - {"x", "dtype", *_SIMPLE_OPTIONS}))

        def forward(ctx: Any, x: Tensor, arguments: tuple[Any, ...]) -> Any:
            y = execute(name, arguments)
            ctx.save_for_backward(y)
            ctx.options = x.dtype, *self._simple(arguments)
            return y

        def backward(ctx: Any, grad: Tensor) -> tuple[Any, None]:
            return call(of_gradient.name, pack((grad, *ctx.saved_tensors, *ctx.options))), None

        self._record_alone = eager_function(self, forward, backward)

    def record_quickly(self, arguments: tuple[Any, ...]) -> Any:
        for value in self._others(arguments):
            if value is not None:
                return None
        axis, temperature, causal = self._simple(arguments)
        is_fixed = type(axis) is int and type(temperature) is float and type(causal) is bool
        return self._record_alone(arguments[0], arguments) if is_fixed else None

    def composed(self, a: Arguments) -> Tensor:
        logs = _log_probabilities(*_scores(a, self.sign), a.sink)
        return (logs if self.is_log else logs.exp()).to(a.dtype or a.x.dtype)

    def unused_by_gradients(self, a: Arguments, needed: Collection[str]) -> Collection[str]:
        return ("x",) if a.softcap is None and "temperature" not in needed else ()

    def forward(self, ctx: Any, a: Arguments, needed: Collection[str]) -> Any:
        if "sink" not in needed:
            return execute(self.name, a)
        y, saved = execute(self.name, a, None, {"saves_for_sink": True})
        ctx.for_sink = saved["for_sink"]
        return y

    def kept(self, ctx: Any, a: Arguments, results: Sequence[Tensor], needed: Collection[str]) -> Sequence[Tensor]:
        """The result, and the sink's probability, which one less the sum of a rounded row would get wrong."""
        if "sink" not in needed:
            return results
        if hasattr(ctx, "for_sink"):
            return *results, vars(ctx).pop("for_sink")
        with torch.no_grad():
            return *results, _sink_probability(a, a.x if self.sign > 0 else -a.x)

    def backward(
        self, ctx: Any, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        if "sink" not in needed or not is_plain(grads[0]):
            return self.gradients(a, results, grads, needed)
        y, probability = results
        arguments = self._arguments_for_x(a, y, grads[0])
        in_x, saved = execute(self.backward_operation.name, arguments, None, {"saves_for_sink": True})
        in_sink = _summed_to(execute("multiply_or_zero", (probability, saved["for_sink"])), a.sink).neg_()
        return self.in_scores(a, y, grads[0], needed, {"x": in_x} if "x" in needed else {}) | {"sink": in_sink}

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        found = self.in_scores(a, results[0], grads[0], needed, {})
        return found | {"sink": self._in_sink(a, results[0], results[1], grads[0])} if "sink" in needed else found

    def in_scores(
        self, a: Arguments, y: Tensor, grad: Tensor, needed: Collection[str], found: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Adds the gradients in `x` and `bias` to those `found`."""
        if "x" in needed and "x" not in found:
            found["x"] = self.backward_operation(*self._arguments_for_x(a, y, grad))
        if "bias" in needed:
            is_unscaled = self.sign > 0 and a.softcap is None and type(a.temperature) is float and a.temperature == 1
            if is_unscaled and "x" in found and a.x.dtype == a.bias.dtype:
                whole = found["x"]
            else:
                backward = (self if self.sign > 0 else _SOFTMAX).backward_operation
                unscaled = {"x": None, "temperature": 1.0, "softcap": None, "sink": None, "dtype": a.bias.dtype}
                whole = backward(*backward.taken_from(a, grad=grad, y=y, **unscaled))
            found["bias"] = whole.sum_to_size(a.bias.shape)
        return found

    def _arguments_for_x(self, a: Arguments, y: Tensor, grad: Tensor) -> Arguments:
        x = None if a.softcap is None else a.x
        return self.backward_operation.taken_from(a, grad=grad, y=y, x=x, sink=None, dtype=a.x.dtype)

    def _in_sink(self, a: Arguments, y: Tensor, probability: Tensor, grad: Tensor) -> Tensor:
        dims = reduced_dims(a.axis, y.dim())
        y, grad = y.to(probability.dtype), formulas.kept(formulas.visible(y, a, dims), grad.to(probability.dtype))
        terms = grad if self.is_log else grad * formulas.kept(y.isfinite() | (grad != 0), y)
        total = formulas.row_sum(terms, dims).squeeze(dims)
        if torch.is_grad_enabled():  # for the probability's own derivative
            rest = formulas.row_sum(y.exp() if self.is_log else y, dims).squeeze(dims)
            probability = probability - (rest - rest.detach())
        return _summed_to(-total * formulas.kept(probability.isfinite() | (total != 0), probability), a.sink)


class SoftmaxBackward(BackwardOf):
    """It starts from the forward call's result."""

    of: Softmax

    def batches_as_rows(self, a: Arguments) -> bool:
        return True

    def composed(self, a: Arguments) -> Tensor:
        dims, wide = reduced_dims(a.axis, a.y.dim()), _accumulator(a, a.y, a.grad, a.x)
        keep = formulas.visible(a.y, a, dims)
        y, grad = a.y.to(wide), formulas.kept(keep, a.grad.to(wide))
        if self.of.is_log:
            total = formulas.row_sum(grad, dims)
            result = torch.where(y > -0.5, grad - total - y.expm1() * total, grad - y.exp() * total)
            result = formulas.kept(formulas.has_weight(y, dims), result)
        else:
            result = y * (grad - formulas.row_sum(grad * y, dims)) * self.of.sign
        if a.softcap is not None:
            x = formulas.kept(keep, a.x.to(wide))
            result = result * (1 - torch.tanh(x.masked_fill(x.isinf(), 0) / a.softcap) ** 2)
        result = result * formulas.inverse_temperature(a.temperature, dims, wide)
        return formulas.kept(keep, result).to(a.dtype or a.y.dtype)


class LogSumExp(Operation):
    def composed(self, a: Arguments) -> Tensor:
        scores, dims, _ = _scores(a)
        result = formulas.logsumexp(scores, dims)
        if a.sink is not None:
            result, _ = formulas.with_sink(result, a.sink, dims)
        return (result if a.keepdims else result.squeeze(dims)).to(a.dtype or a.x.dtype)


class TopK(Operation):
    def composed(self, a: Arguments) -> tuple[Tensor, Tensor]:
        scores, dims, keep = _scores(a)
        indices = scores.ranks.sort(stable=True, dim=dims[0], descending=True).indices.narrow(dims[0], 0, a.k)
        if a.renormalize:
            keep = None if keep is None else keep.expand_as(scores.relative).gather(dims[0], indices)
            logs = formulas.log_probabilities(scores.relative.gather(dims[0], indices), dims, keep)
        else:
            logs = _log_probabilities(scores, dims, keep, a.sink).gather(dims[0], indices)
        return (logs if a.log else logs.exp()).to(a.dtype or a.x.dtype), indices

    def kept(self, ctx: Any, a: Arguments, results: Sequence[Tensor], needed: Collection[str]) -> Sequence[Tensor]:
        return results[1:]  # only the indices, since routers rescale the values in place

    def gradients(
        self, a: Arguments, results: Sequence[Tensor], grads: Sequence[Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        """Those of a softmax over whole rows, in which renormalising hides the places that were not picked."""
        dim, indices, whole = reduced_dims(a.axis, a.x.dim())[0], results[0], _LOG_SOFTMAX if a.log else _SOFTMAX
        scatter = Tensor.scatter_ if is_plain(grads[0]) else Tensor.scatter
        hides_none = a.softcap is a.bias is a.mask is a.lengths is a.window is None and not a.causal
        if a.renormalize and "x" in needed and hides_none:
            y = whole(*whole.taken_from(a, x=a.x.gather(dim, indices), sink=None))  # of the k places alone
            return {"x": scatter(torch.zeros_like(a.x), dim, indices, whole.in_scores(a, y, grads[0], ["x"], {})["x"])}
        if a.renormalize:
            picked = torch.zeros_like(a.x, dtype=torch.bool).scatter(dim, indices, True)
            a = a._replace(mask=picked if a.mask is None else picked & (a.mask != 0), sink=None)
        y = whole(*whole.taken_from(a))
        return whole.in_scores(a, y, scatter(torch.zeros_like(y), dim, indices, grads[0]), needed, {})


_SOFTMAX, _LOG_SOFTMAX, _LOGSUMEXP = Softmax("softmax"), Softmax("log_softmax", is_log=True), LogSumExp("logsumexp")
Softmax("softmin", sign=-1)
TopK("topk_softmax")
