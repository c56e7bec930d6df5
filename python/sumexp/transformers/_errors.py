"""The refusal of a model."""


class UnsupportedModelError(ValueError):
    """A model's loss cannot be had without its logits. The message gives the reason."""


def refusal(reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"sumexp.transformers cannot serve this model: {reason}")
