"""The forward method of a patched model, and how it is put on and taken off."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from sumexp import _torch_private as private
from sumexp.transformers._head import call_without_logits, hook_head, logits_in, release, without_logits

STATE = "_sumexp_patch"
# A keyword of a call, which wrappers such as DDP pass on. The call returns this function of the logits.
READER = "sumexp_reader"


@dataclass
class _State:
    own_forward: Callable[..., Any] | None  # that the instance had before, such as a device map's
    labels_position: int | None
    is_on: bool = True


def language_model_in(model: object) -> Any:
    """The model itself, or the one inside PEFT's, DDP's or the compiler's wrapper."""
    for each in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(each, PreTrainedModel):
            return each
    raise TypeError(f"expected a model of transformers, or a wrapper of one, not {type(model).__name__}")


def _forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    state, reader = getattr(model, STATE), kwargs.pop(READER, None)

    def stock() -> Any:
        if state.own_forward is not None:
            return state.own_forward(*args, **kwargs)
        return type(model).forward(model, *args, **kwargs)

    if reader is not None:
        return reader(logits_in(call_without_logits(model, stock)))
    is_positional = state.labels_position is not None and state.labels_position < len(args)
    labels = args[state.labels_position] if is_positional else kwargs.get("labels")
    if state.is_on and model.training and labels is not None and not private.is_exporting:
        return without_logits(call_without_logits(model, stock))
    return stock()


class _Method(functools.partial[Any]):
    """`_forward`, bound to a model and with the stock signature.

    A true bound method would not survive pickling. Accelerate knows to bind a partial anew in its shallow copies.
    """

    @property
    def __self__(self) -> Any:
        return self.args[0]

    def __getattr__(self, name: str) -> Any:
        if name in ("__code__", "__name__", "__qualname__"):  # which torch.export, for one, takes for granted
            return getattr(type(self.__self__).forward, name)
        if name == "__wrapped__" and (own := getattr(self.__self__, STATE).own_forward) is not None:
            return own  # Accelerate follows these to take its mixed precision off
        raise AttributeError(name)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.__self__).forward.__get__(self.__self__))

    @property
    def __func__(self) -> Callable[..., Any]:
        """Accelerate wraps this for mixed precision. Without it, copies of the model would run the original."""

        def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return _forward(model, *args, **kwargs)

        forward.__signature__ = inspect.signature(type(self.__self__).forward)  # type: ignore[attr-defined]
        return forward


def _replicate(model: Any) -> Any:
    """DataParallel's replicas are shallow copies, whose forward would be the original's."""
    replica = getattr(type(model), private.REPLICATE_METHOD)(model)
    if isinstance(replica.forward, _Method):
        replica.forward = _Method(_forward, replica)
    return replica


def is_installed(model: Any) -> bool:
    return STATE in vars(model) and getattr(model, STATE).is_on


def forget_if_displaced(model: Any) -> None:
    """A library that undoes its own earlier wrapping of `forward` puts the stock method back, over ours."""
    inner = inspect.unwrap(model.forward, stop=lambda each: isinstance(each, _Method))
    if getattr(inner, "__func__", inner) is inspect.unwrap(type(model).forward):
        for name in (STATE, private.REPLICATE_METHOD):
            vars(model).pop(name, None)


def install(model: Any) -> None:
    hook_head(model)
    if STATE in vars(model):
        getattr(model, STATE).is_on = True
        return
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    setattr(model, STATE, _State(vars(model).get("forward"), names.index("labels") if "labels" in names else None))
    setattr(model, private.REPLICATE_METHOD, functools.partial(_replicate, model))
    model.forward = _Method(_forward, model)


def uninstall(model: Any) -> None:
    if not is_installed(model):
        return
    release(model)
    state = getattr(model, STATE)
    state.is_on = False
    if isinstance(model.forward, _Method):  # otherwise it stays inside a later wrapper, and passes every call on
        for name in (STATE, private.REPLICATE_METHOD, "forward"):
            delattr(model, name)
        if state.own_forward is not None:
            model.forward = state.own_forward
