"""Tries a few tokens on a model, patched and stock, and compares. Only copies run, so the model cannot change."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sumexp import _torch_private as private
from sumexp.transformers._errors import UnsupportedModelError, refusal
from sumexp.transformers._forward import install, uninstall
from sumexp.transformers._head import objection_to_head, output_layers, storage_address
from sumexp.transformers._logits import autocast_dtype

TOKENS = 8
LOGIT_SPREAD = 2.0  # a trained model's larger logits would lose too much to rounding on the stock path, in halves
HALF_TOLERANCE, TOLERANCE = 5e-2, 5e-3  # the second allows for TF32
LARGEST_COPIED_BUFFER = 1 << 20


class _CannotRunError(Exception):
    """The stock model cannot run here, so a failure says nothing about the patch."""


def prove(model: Any) -> None:
    """Raises UnsupportedModelError unless the patched model gives the stock loss and gradients."""
    if objection := objection_to_head(model):
        raise refusal(objection)
    has_weights = not any(each.is_meta or hasattr(each, "device_mesh") for each in model.parameters())
    failures: list[str] = []  # an exception would keep its copy of the model
    # Without weights, or with kernels that wait for a GPU, a twin still shows what the model does to its logits.
    for make in (_sharing_weights, _without_weights) if has_weights else (_without_weights,):
        try:
            # A compiled part would keep the stock copy's graph for the patched one.
            with torch.compiler.set_stance("force_eager"):
                return _compare(functools.partial(make, model))
        except _CannotRunError as error:
            failures.append(str(error))
    reason = f"a trial on {TOKENS} tokens with labels fails before any patch ({failures[0]})"
    if has_weights:
        raise refusal(reason)
    warnings.warn(f"sumexp.transformers: {reason}, so any refusal will come from the first step", stacklevel=3)
    return None


def _large_buffers(model: nn.Module) -> list[Tensor]:
    """Such as quantised weights."""
    return [each for each in model.buffers() if each.numel() > LARGEST_COPIED_BUFFER]


def _alias(parameter: nn.Parameter, learns: bool) -> Tensor:
    """Another parameter on the same memory. A quantised layer changes its parameter's attributes as it runs."""
    alias = private.as_parameter_of_type(type(parameter), parameter.detach(), learns)
    vars(alias).update({name: x if isinstance(x, Tensor) else copy.copy(x) for name, x in vars(parameter).items()})
    return alias


def _sharing_weights(model: Any) -> Any:
    """A copy with its own modes, settings, buffers and gradients. Only its head learns."""
    learned = {id(each) for each in model.get_output_embeddings().parameters() if each.requires_grad}
    shared: dict[int, Any] = {id(each): each for each in _large_buffers(model)}
    shared |= {id(each): _alias(each, id(each) in learned) for each in model.parameters()}
    twin = copy.deepcopy(model, shared)
    if inspect.isfunction(vars(twin).get("forward")):  # a closure, which would run the original
        del twin.forward
    return twin


def _without_weights(model: Any) -> Any:
    config = copy.deepcopy(model.config)
    with torch.device("meta"):
        return type(model)._from_config(config, attn_implementation="eager", experts_implementation="batched_mm")


class _ReadOnly(TorchFunctionMode):
    """Stops a copy from writing to weights that it shares, as a model that rescales them for inference would."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.addresses = {storage_address(each) for each in (*model.parameters(), *_large_buffers(model))} - {0}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        is_write = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if is_write and args and storage_address(args[0]) in self.addresses:
            raise RuntimeError("it changes its weights as it runs")
        return function(*args, **(kwargs or {}))


def _compare(make: Callable[[], Any]) -> None:
    try:
        expected, tolerance = _trial(make, is_patched=False)
        if not all(each.isfinite().all() for each in expected.values()):  # as with weights that are not yet loaded
            raise ArithmeticError("its loss or gradient is not finite")
    except UnsupportedModelError:
        raise
    except Exception as error:
        raise _CannotRunError(f"{type(error).__name__}: {error}") from error
    try:
        found, _ = _trial(make, is_patched=True)
    except UnsupportedModelError:
        raise
    except Exception as error:
        raise refusal(f"it fails without its logits ({type(error).__name__}: {error})") from error
    for name, stock in expected.items():
        if not (found[name] - stock).norm() <= tolerance * stock.norm() + 1e-6:
            raise refusal(f"its {name} would differ from the stock model's")


@torch.inference_mode(False)
@torch.enable_grad()
def _trial(make: Callable[[], Any], is_patched: bool) -> tuple[dict[str, Tensor], float]:
    """The loss and the gradients at the head, on hidden states of our own, and how closely they can be matched."""
    model = make().eval()  # many backbones train only on certain lengths, or with further inputs
    head = model.get_output_embeddings().train()
    model.training = True
    if is_patched:
        install(model)
    weight = output_layers(head)[0].weight
    generator, hiddens, dtypes = torch.Generator().manual_seed(0), [], {weight.dtype}

    def drawn_like(x: Tensor) -> Tensor:
        return torch.randn(x.shape, generator=generator, device="cpu").to(x.device)

    def replace_hidden(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        row_norm = weight[:256].detach().float().norm(dim=1).mean().clamp(min=0.01).to(args[0].device)
        hiddens.append((drawn_like(args[0]) * LOGIT_SPREAD / row_norm).to(args[0].dtype).requires_grad_())
        dtypes.add(autocast_dtype(weight.device) or weight.dtype)
        return hiddens[-1], *args[1:]

    head.register_forward_pre_hook(replace_hidden, prepend=True)
    gpus = {each.device for each in model.parameters() if each.is_cuda}
    # transformers skips its checks of values for fake tensors, but not for meta ones.
    with torch.random.fork_rng(gpus), private.fake_tensor_mode() if weight.is_meta else _ReadOnly(model):
        tokens = torch.arange(3, 3 + TOKENS, device=model.device)[None] % weight.shape[0]
        try:
            outputs = model(input_ids=tokens, labels=tokens.clone())
        finally:
            uninstall(model)  # or the copy would refer to itself, and keep the weights that it shares
    loss = outputs.get("loss") if isinstance(outputs, dict) else outputs[0]
    if not isinstance(loss, Tensor) or loss.ndim != 0:
        raise refusal("it returns no loss for `labels`")
    if not hiddens:
        raise refusal("it does not call its head, `get_output_embeddings()`")
    if weight.is_meta:
        return {}, 0.0

    sources = {f"gradient of the head's {name}": each for name, each in head.named_parameters() if each.requires_grad}
    sources["gradient of the hidden states"] = hiddens[-1]
    gradients = torch.autograd.grad(loss, list(sources.values()), allow_unused=True, materialize_grads=True)
    # A random projection stands for the weight's gradient, so that two of those are never held at once.
    results = [each @ drawn_like(each[0]).to(each.dtype) if each.shape == weight.shape else each for each in gradients]
    named = dict(zip(["loss", *sources], [each.detach().float() for each in (loss, *results)], strict=True))
    return named, HALF_TOLERANCE if any(each.itemsize == 2 for each in dtypes) else TOLERANCE
