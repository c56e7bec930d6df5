"""A model's log-probability of each token, for reinforcement learning and preference training."""

from typing import Any

from torch import Tensor, nn

from sumexp.transformers._errors import refusal
from sumexp.transformers._forward import READER, is_installed, language_model_in
from sumexp.transformers._logits import Logits

IGNORED = -100


def token_logprobs(
    model: nn.Module,
    input_ids: Tensor | None,
    target: Tensor | None = None,
    *,
    attention_mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    return_entropy: bool = False,
    **inputs: Any,
) -> Any:
    """Each token's log-probability given those before it, in float32 and with gradients, without holding the logits.

    Args:
        model: A patched model or a wrapper of one, in either mode.
        input_ids: (batch, length), or None with `inputs_embeds` and a `target`.
        target: (batch, count), the last `count` tokens of each sequence, such as its completion, with -100 for any to
            leave out. By default `input_ids[:, 1:]`. The result has its shape.
        attention_mask: Goes to the model. Padding, and a token that follows padding, are left out: their results are 0.
        temperature: Divides the model's logits, after its own scale and cap.
        return_entropy: Gives (log-probabilities, entropies).
        inputs: Go to the model.
    """
    inner = language_model_in(model)
    if not is_installed(inner):
        raise ValueError("token_logprobs: the model is not patched; call sumexp.transformers.patch(model) first")
    if inner.config.is_encoder_decoder:
        raise refusal("it has an encoder, so its logits do not follow `input_ids`")
    if "labels" in inputs:
        raise TypeError("token_logprobs: takes `target`, not `labels`; pass target=labels[:, 1:]")
    if input_ids is not None:
        if input_ids.ndim != 2:
            raise ValueError(f"token_logprobs: input_ids must be (batch, length), not {tuple(input_ids.shape)}")
        shape, scored = input_ids.shape, input_ids[:, 1:] if target is None else target
    elif target is not None and inputs.get("inputs_embeds") is not None:
        shape, scored = inputs["inputs_embeds"].shape[:2], target
    else:
        raise TypeError("token_logprobs: takes `input_ids`, or `inputs_embeds` and `target`")
    if scored.ndim != 2 or scored.shape[0] != shape[0] or scored.shape[1] >= shape[1]:
        raise ValueError(
            f"token_logprobs: target {tuple(scored.shape)} must have the batch of the input {tuple(shape)} "
            "and be shorter, since nothing predicts the first token"
        )
    count, was_read = scored.shape[1], False
    if not isinstance(kept := inputs.get("logits_to_keep", 0), int) or 0 < kept <= count:
        raise ValueError(f"token_logprobs: leave out logits_to_keep, or give an int above the target's {count} tokens")
    if attention_mask is not None and attention_mask.ndim == 2:
        is_padding = attention_mask[:, -count - 1 :] == 0
        scored = scored.masked_fill(is_padding[:, 1:] | is_padding[:, :-1], IGNORED)

    # This runs inside the model's call, where FSDP has gathered the weights and DDP sees the results.
    def read(logits: Logits) -> Any:
        nonlocal was_read
        was_read = True
        return logits[:, -count - 1 : -1].token_logprobs(scored, temperature, return_entropy)

    results = model(input_ids=input_ids, attention_mask=attention_mask, **{"use_cache": False, **inputs, READER: read})
    if not was_read:
        raise ValueError("token_logprobs: the model's forward method was replaced after patch, which must come later")
    return results
