"""patch and unpatch."""

from typing import TypeVar

from torch import nn

from sumexp.transformers._forward import forget_if_displaced, install, is_installed, language_model_in, uninstall
from sumexp.transformers._proof import prove

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model) -> Model:
    """Makes a causal language model take its loss without holding its logits, and returns the same model.

    In training mode and with labels, it then gives its stock loss and gradients, and `outputs.logits` is None. Any
    other call is untouched. `model` may be wrapped, as by PEFT, before or after this.

    Raises:
        UnsupportedModelError: With the reason. The model stays as it was.
    """
    inner = language_model_in(model)
    forget_if_displaced(inner)
    if not is_installed(inner):
        prove(inner)
        install(inner)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if it was applied, and returns the same model."""
    uninstall(language_model_in(model))
    return model
