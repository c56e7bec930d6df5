"""Makes a model's head give stand-ins for the length of one call, on one thread."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sumexp import _torch_private as private
from sumexp.transformers._errors import refusal
from sumexp.transformers._logits import HeadInput, Logits


class _Call(threading.local):
    def __init__(self) -> None:
        self.layer_ids: tuple[int, ...] = ()  # the compiler fails on a module that it reaches in two ways
        self.copies_weight = False


_call = _Call()
_preparing = threading.Lock()


def output_layers(head: nn.Module | None) -> list[nn.Linear]:
    """The head's linear layers that give a value a class: itself, or an adapter's base layer and second factor."""
    layers = [] if head is None else [each for each in head.modules() if isinstance(each, nn.Linear)]
    return [each for each in layers if each.out_features == layers[-1].out_features]


def _stand_in_for_input(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not args or id(layer) not in _call.layer_ids:
        return None
    # An adapter's first factor looks like an output layer if its rank is the size of the vocabulary.
    hidden = args[0].computed() if isinstance(args[0], Logits) else args[0]
    return HeadInput(hidden, _call.copies_weight), *args[1:]


def _modules_above(head: nn.Module, module: nn.Module) -> list[nn.Module] | None:
    if head in module.children():
        return []
    for child in module.children():
        if (rest := _modules_above(head, child)) is not None:
            return [child, *rest]
    return None


def _is_of_fsdp(x: object) -> bool:
    return (getattr(x, "__module__", None) or "").startswith("torch.distributed.fsdp")


def _foreign_hooks_and_fsdp(model: Any, head: nn.Module) -> tuple[bool, bool]:
    layers = set(output_layers(head))
    givers = [each for each in head.modules() if not layers.isdisjoint(each.modules())]
    givers += _modules_above(head, model) or []
    hooks = [hook for each in givers for hook in private.output_hooks(each)]
    # FSDP2 hooks a module, and FSDP1 wraps it.
    return not all(map(_is_of_fsdp, hooks)), any(map(_is_of_fsdp, hooks + givers))


def objection_to_head(model: Any) -> str | None:
    head = model.get_output_embeddings()
    if not (layers := output_layers(head)):
        return f"its head, `get_output_embeddings()`, is {type(head).__name__} and has no nn.Linear"
    if any(not each.is_floating_point() or each.element_size() < 2 for layer in layers for each in layer.parameters()):
        return "its head is quantised"
    if _foreign_hooks_and_fsdp(model, head)[0]:
        return "its head has a forward or backward hook, which would get no logits"
    return None


def storage_address(x: Any) -> int:
    """0 for anything but a plain tensor with memory."""
    return x.untyped_storage().data_ptr() if type(x) in (torch.Tensor, nn.Parameter) else 0


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _prepare(model_id: int, head_id: int) -> tuple[str | None, tuple[int, ...], bool]:
    """Gives any objection, the output layers' ids, and whether FSDP may free the head's weight before the loss.

    It runs before every call, since the head may have been replaced, wrapped or hooked. torch.compile cannot trace the
    adding of a hook, and so runs it while tracing. That takes constants, hence the ids, which it also guards.
    """
    model, head = (ctypes.cast(each, ctypes.py_object).value for each in (model_id, head_id))
    if objection := objection_to_head(model):
        return objection, (), False
    with _preparing:
        for layer in output_layers(head):
            if private.input_hooks(layer)[-1:] != [_stand_in_for_input]:  # last, so that the others get tensors
                private.remove_input_hook(layer, _stand_in_for_input)
                layer.register_forward_pre_hook(_stand_in_for_input)
    return None, tuple(map(id, output_layers(head))), _foreign_hooks_and_fsdp(model, head)[1]


def call_without_logits(model: Any, forward: Callable[[], Any]) -> Any:
    head = model.get_output_embeddings()
    objection, layer_ids, copies_weight = _prepare(id(model), id(head))
    if objection:
        raise refusal(objection)
    before = _call.layer_ids, _call.copies_weight
    try:
        _call.layer_ids, _call.copies_weight = layer_ids, copies_weight
        return forward()
    finally:
        _call.layer_ids, _call.copies_weight = before


def hook_head(model: Any) -> None:
    """The compiler would not notice a hook that came after it had traced the head, as for an evaluation."""
    _prepare(id(model), id(model.get_output_embeddings()))


def release(model: nn.Module) -> None:
    for module in model.modules():
        private.remove_input_hook(module, _stand_in_for_input)


def logits_in(outputs: Any) -> Logits:
    parts = outputs.values() if isinstance(outputs, dict) else outputs if isinstance(outputs, tuple) else ()
    for each in parts:
        if isinstance(each, Logits):
            return each
    raise refusal("the logits that it returns do not come from calling an nn.Linear of `get_output_embeddings()`")


def without_logits(outputs: Any) -> Any:
    logits_in(outputs)
    if isinstance(outputs, tuple):
        return tuple(None if isinstance(each, Logits) else each for each in outputs)
    return type(outputs)(**{name: each for name, each in outputs.items() if not isinstance(each, Logits)})
