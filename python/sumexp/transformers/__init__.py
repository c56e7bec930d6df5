"""Trains Hugging Face language models without holding their logits: `sumexp.transformers.patch(model)`."""

from sumexp.transformers._errors import UnsupportedModelError
from sumexp.transformers._logprobs import token_logprobs
from sumexp.transformers._patch import patch, unpatch

__all__ = ["UnsupportedModelError", "patch", "token_logprobs", "unpatch"]
