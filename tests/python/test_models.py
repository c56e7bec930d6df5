"""Unmodified Hugging Face models, with eager attention, give the same outputs under accelerate()."""

import math

import pytest
import torch
import transformers
from torch.testing import assert_close

import sumexp.torch
from operator_calls import OperatorCalls

pytestmark = pytest.mark.downloads

TEXT = "The river rose through the night, and by morning the lower road was closed. Nobody in town was surprised."


def load(kind, name, device):
    return kind.from_pretrained(name, attn_implementation="eager").to(device).eval()


def with_and_without(step, expected_operators):
    with sumexp.torch.accelerate():
        with OperatorCalls() as seen:
            step()
        accelerated = step()
    assert {operator.name() for operator, _ in seen.calls} == {f"sumexp::{name}" for name in expected_operators}
    return accelerated, step()


def test_distilgpt2_perplexity_and_training_step(device):
    model = load(transformers.AutoModelForCausalLM, "distilbert/distilgpt2", device)
    tokens = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(TEXT, return_tensors="pt").input_ids

    def step():
        loss = model(tokens.to(device), labels=tokens.to(device)).loss
        return math.exp(loss.item()), torch.autograd.grad(loss, list(model.parameters()))

    operators = ["softmax", "softmax_backward", "cross_entropy", "cross_entropy_backward"]
    (perplexity, gradients), (expected_perplexity, expected_gradients) = with_and_without(step, operators)
    assert perplexity == pytest.approx(expected_perplexity, rel=1e-4)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert (gradient - expected).norm() <= 1e-3 * expected.norm()


@torch.no_grad()
def test_bert_with_padding(device):
    model = load(transformers.AutoModel, "google-bert/bert-base-uncased", device)
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    batch = tokenizer([TEXT, "It rained."], padding=True, return_tensors="pt").to(device)
    assert not batch.attention_mask.all()
    assert_close(*with_and_without(lambda: model(**batch).last_hidden_state, ["softmax"]), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_vit(device):
    model = load(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224", device)
    pixels = torch.rand(1, 3, 224, 224, device=device) * 2 - 1
    assert_close(*with_and_without(lambda: model(pixels).logits, ["softmax"]), rtol=1e-4, atol=1e-4)
