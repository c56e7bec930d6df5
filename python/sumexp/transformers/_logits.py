"""Stand-ins for a head's input and its logits. They record what a model does on the way to its loss.

Neither is a tensor, so nothing can read a value from them: an operation is either recorded here or refused.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

import sumexp
from sumexp import _torch_private as private
from sumexp._linear_head import DEFAULT_WORKSPACE_BYTES
from sumexp.transformers._errors import refusal

CHUNKS = 5
WIDTH_MULTIPLE = 8  # cuBLAS is several times slower on rows that are not aligned to 16 bytes
TENSOR_ATTRIBUTES = frozenset(name for name in dir(Tensor) if not name.startswith("_"))


class _StandIn:
    @staticmethod
    @abstractmethod
    def refuse(operation: str) -> NoReturn: ...

    def __getattr__(self, name: str) -> Any:
        if name in TENSOR_ATTRIBUTES:
            self.refuse(f"`{name}`")
        raise AttributeError(name)


def _refusing(operator: str) -> Callable[..., Any]:
    return lambda self, *_: self.refuse(f"`{operator}`")


# Python would turn `x *= 2` into `x = x * 2`, which others who hold x do not see.
for _name in "iadd isub imul itruediv setitem sub rsub neg pow rtruediv matmul lt le gt ge eq ne bool iter".split():  # noqa: SIM905
    setattr(_StandIn, f"__{_name}__", _refusing(f"__{_name}__"))


@dataclass(eq=False)
class HeadInput(_StandIn):
    """What a linear layer of the head is given. Its `F.linear` then gives Logits."""

    hidden: Tensor
    copies_weight: bool

    @staticmethod
    def refuse(operation: str) -> NoReturn:
        raise refusal(f"its head is no plain linear layer, and may be quantised: it applies {operation} to its input")

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device", "is_cuda", "shape"):
            return getattr(self.hidden, name)
        return super().__getattr__(name)

    def to(self, *args: Any, **kwargs: Any) -> HeadInput:
        return HeadInput(self.hidden.to(*args, **kwargs), self.copies_weight)

    def float(self) -> HeadInput:
        return self.to(torch.float32)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Logits:
        if type(weight) not in (Tensor, torch.nn.Parameter):
            raise refusal(f"its head's weight is a {type(weight).__name__}, not a plain tensor")
        if not (weight.is_cpu or weight.is_cuda or weight.is_meta):
            raise refusal(f"its head is on {weight.device}, where sumexp has no kernels")
        if self.copies_weight:
            weight, bias = weight.clone(), None if bias is None else bias.clone()
        device = self.hidden.device
        autocast = None if weight.dtype == torch.float64 else autocast_dtype(device)
        return Logits(
            (self.hidden,), (weight,), bias, torch.is_grad_enabled(), autocast, autocast or weight.dtype, device
        )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Logits:
        if function is not F.linear or not args or not isinstance(args[0], cls):
            cls.refuse(f"`{function.__name__}`")
        return args[0].linear(*args[1:], **(kwargs or {}))


@dataclass(eq=False)
class Logits(_StandIn):
    """`scale * z`, or with a cap `cap * tanh(scale * z)`, where z sums `bias` and each `hidden @ weight.T`.

    A second product is an adapter's. The two modes are those that the head ran in. `dtype` and `device` are
    what the tensor's would be.
    """

    hiddens: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    bias: Tensor | None
    is_grad_enabled: bool
    autocast: torch.dtype | None
    dtype: torch.dtype
    device: torch.device
    scale: float = 1.0
    cap: float | None = None

    def __post_init__(self) -> None:
        # Any step with gradients off would have cut a tensor from its graph.
        self.is_grad_enabled = self.is_grad_enabled and torch.is_grad_enabled()

    @staticmethod
    def refuse(operation: str) -> NoReturn:
        raise refusal(f"it applies {operation} to its logits, which needs all of them")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        if name in ("add", "mul") and not isinstance(args[0], cls):
            args = args[::-1]
        if name not in ("add", "mul", "div", "tanh", "reshape", "flatten", "cross_entropy"):
            cls.refuse(f"`{name}`")
        if not args or not isinstance(args[0], cls) or (kwargs and name != "cross_entropy"):
            cls.refuse(f"this form of `{name}`")
        return getattr(args[0], name)(*args[1:], **(kwargs or {}))

    # Shape and type

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hiddens[0].shape[:-1], self.weights[0].shape[0]))

    @property
    def ndim(self) -> int:
        return self.hiddens[0].ndim

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> Logits:
        return self

    def to(self, *args: Any, **kwargs: Any) -> Logits:
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not like.is_floating_point() or like.element_size() < 2:
            self.refuse(f"a cast to {like.dtype}")
        return replace(self, dtype=like.dtype, device=like.device)

    def float(self) -> Logits:
        return replace(self, dtype=torch.float32)

    def reshape(self, *sizes: Any) -> Logits:
        *rows, classes = sizes[0] if isinstance(sizes[0], tuple | list) else sizes
        if classes != self.shape[-1] and not (classes == -1 and math.prod(rows) == math.prod(self.shape[:-1])):
            self.refuse(f"a view that regroups their {self.shape[-1]} classes")
        return replace(self, hiddens=tuple(each.reshape(*rows, each.shape[-1]) for each in self.hiddens))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Logits:
        return self.reshape(*self.shape[:start_dim], -1, *self.shape[end_dim % self.ndim + 1 :])

    def __getitem__(self, index: Any) -> Logits:
        rows = index if isinstance(index, tuple) else (index,)
        classes = slice(None)
        if sum(map(_dimensions_taken, rows)) == self.ndim or any(each is ... for each in rows[:-1]):
            rows, classes = rows[:-1], rows[-1]
        if not isinstance(classes, slice):
            self.refuse("an index that picks classes")
        picked = replace(self, hiddens=tuple(each[(*rows, slice(None))] for each in self.hiddens))
        if classes == slice(None):  # a slice's gradient would be another copy of the weight
            return picked
        bias = None if self.bias is None else self.bias[classes]
        return replace(picked, weights=tuple(each[classes] for each in self.weights), bias=bias)

    # Arithmetic

    def mul(self, factor: Any) -> Logits:
        if isinstance(factor, int | float) and 0 < factor < math.inf:
            if self.cap is None:
                return replace(self, scale=self.scale * factor)
            return replace(self, cap=self.cap * factor)
        if self.cap is not None:
            self.refuse("a factor after their cap that is no positive number")
        if self._has_a_value_a_class(factor):
            weights = tuple((each * factor.reshape(-1, 1)).to(each.dtype) for each in self.weights)
            scaled = replace(self, weights=weights, dtype=torch.promote_types(self.dtype, factor.dtype))
            factor = factor.flatten()
        elif isinstance(factor, int | float) or (isinstance(factor, Tensor) and factor.ndim == 0):
            scaled = replace(self, hiddens=tuple(each * factor for each in self.hiddens))
        else:
            self.refuse("a factor that is neither one number nor one for each class")
        return replace(scaled, bias=None if self.bias is None else self.bias * factor)

    def div(self, divisor: Any) -> Logits:
        return self.mul(1 / divisor)

    def tanh(self) -> Logits:
        if self.cap is not None:
            self.refuse("a second cap")
        return replace(self, cap=1.0)

    def add(self, other: Any) -> Logits:
        total, bias = self, other
        if self.cap is not None:
            self.refuse("a sum after their cap")
        if isinstance(other, Logits) and other.cap is None and other.shape == self.shape:
            hiddens = tuple(each * (other.scale / self.scale) for each in other.hiddens)
            total = replace(self, hiddens=self.hiddens + hiddens, weights=self.weights + other.weights)
            total.is_grad_enabled = total.is_grad_enabled and other.is_grad_enabled
            bias = None if other.bias is None else other.bias * other.scale
        elif not self._has_a_value_a_class(other):
            self.refuse("a sum with something other than a bias for each class or a linear adapter")
        if bias is not None:
            bias = bias.flatten() / self.scale
            total = replace(total, bias=bias if self.bias is None else self.bias + bias)
        return replace(total, dtype=torch.promote_types(self.dtype, other.dtype))

    def _has_a_value_a_class(self, x: object) -> bool:
        return isinstance(x, Tensor) and 0 < x.ndim <= self.ndim and x.numel() == x.shape[-1] == self.shape[-1]

    __mul__ = __rmul__ = mul
    __truediv__ = div
    __add__ = __radd__ = add

    # Results

    def cross_entropy(
        self, target: Tensor, weight: Any = None, size_average: Any = None, reduce: Any = None, **options: Any
    ) -> Tensor:
        """As `F.cross_entropy`, whose other options sumexp has under the same names."""
        if self.ndim != 2 or target.is_floating_point() or any(x is not None for x in (weight, size_average, reduce)):
            self.refuse("a cross-entropy with class weights, with probabilities, or over another axis than the last")
        # The loss comes at the peak of a step's memory, and is as quick in a few chunks as in one.
        logit_bytes = self.shape[0] * self.shape[1] * (self.autocast or self.weights[0].dtype).itemsize
        options["workspace_bytes"] = min(
            max(logit_bytes // CHUNKS, DEFAULT_WORKSPACE_BYTES // 2), DEFAULT_WORKSPACE_BYTES
        )
        loss: Tensor = self._through(sumexp.linear_cross_entropy, target, **options)
        dtype = torch.promote_types(self.dtype, torch.float32) if autocast_dtype(self.device) else self.dtype
        return loss.to(self.device, dtype)

    def token_logprobs(self, target: Tensor, temperature: Any, return_entropy: bool) -> Any:
        found = self._through(sumexp.linear_token_logprobs, target, temperature, return_entropy=return_entropy)
        return tuple(each.to(self.device) for each in found) if return_entropy else found.to(self.device)

    def computed(self) -> Tensor:
        hidden, weight = self._operands()
        scaled = F.linear(hidden, weight, self.bias) * self.scale
        return (scaled if self.cap is None else self.cap * scaled.tanh()).to(self.device, self.dtype)

    def _operands(self) -> tuple[Tensor, Tensor]:
        if len(self.weights) == 1:
            return self.hiddens[0], self.weights[0]
        dtype = self.autocast or self.weights[0].dtype
        return _side_by_side(self.hiddens, dtype), _side_by_side(self.weights, dtype)

    def _through(self, function: Callable[..., Any], target: Tensor, temperature: Any = 1.0, **options: Any) -> Any:
        if torch.is_grad_enabled() and not self.is_grad_enabled:
            raise refusal("it makes its logits, or a part of them, with gradients off, and its loss with gradients on")
        hidden, weight = self._operands()
        options["temperature"] = temperature / (self.scale * (self.cap or 1.0))
        options["softcap"] = None if self.cap is None else 1 / self.scale
        # The head may have run under another autocast than the loss does.
        kind = "cuda" if hidden.is_cuda else "cpu"
        with torch.autocast(kind, self.autocast, enabled=self.autocast is not None):
            return function(hidden, weight, target.to(hidden.device), bias=self.bias, **options)


# FSDP looks through a module's output for the tensors whose gradients start its backward pass.
private.expose_tensors_of(Logits)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_enabled else None


def _dimensions_taken(index: Any) -> int:
    if isinstance(index, Tensor):
        return index.ndim if index.dtype == torch.bool else 1
    if isinstance(index, bool | list | tuple):
        Logits.refuse(f"an index that is a {type(index).__name__}")
    return 0 if index is None or index is ... else 1


def _side_by_side(parts: tuple[Tensor, ...], dtype: torch.dtype) -> Tensor:
    missing = -sum(each.shape[-1] for each in parts) % WIDTH_MULTIPLE
    padding = parts[0].new_zeros((*parts[0].shape[:-1], missing), dtype=dtype)
    return torch.cat([*(each.to(dtype) for each in parts), padding], -1)
