"""Unmodified Hugging Face models, with eager attention, give the same outputs under accelerate()."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import sumexp.torch
from operator_calls import OperatorCalls

TEXT = "The river rose through the night, and by morning the lower road was closed. Nobody in town was surprised."


@pytest.fixture(params=["seeded", pytest.param("pretrained", marks=pytest.mark.downloads)])
def weights(request):
    return request.param


def load(kind, name, config, weights, device):
    torch.manual_seed(0)
    if weights == "seeded":
        return kind.from_config(config, attn_implementation="eager").to(device).eval()
    return kind.from_pretrained(name, attn_implementation="eager").to(device).eval()


def tokenize(name, texts, weights, device):
    """Seeded weights come with no vocabulary, so they get the bytes of the text."""
    if weights == "seeded":
        tokens = pad_sequence([torch.tensor(list(text.encode())) for text in texts], batch_first=True).to(device)
        return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}
    return transformers.AutoTokenizer.from_pretrained(name)(texts, padding=len(texts) > 1, return_tensors="pt").to(
        device
    )


def accelerated_and_exact(model, step, expected_operators):
    """The reference is float64, since PyTorch's float32 is less accurate than ours on some processors."""
    with sumexp.torch.accelerate():
        with OperatorCalls() as seen:
            step()
        accelerated = step()
    assert {operator.name() for operator, _ in seen.calls} == {f"sumexp::{name}" for name in expected_operators}
    model.double()
    return accelerated, step()


def test_distilgpt2_perplexity_and_training_step(weights, device):
    name = "distilbert/distilgpt2"
    model = load(transformers.AutoModelForCausalLM, name, transformers.GPT2Config(n_layer=2), weights, device)
    tokens = tokenize(name, [TEXT], weights, device)["input_ids"]

    def step():
        logits = model(tokens).logits  # the model's own loss would narrow float64
        loss = F.cross_entropy(logits[0, :-1], tokens[0, 1:])
        return math.exp(loss.item()), torch.autograd.grad(loss, list(model.parameters()))

    operators = ["softmax", "softmax_backward", "cross_entropy", "cross_entropy_backward"]
    (perplexity, gradients), (expected_perplexity, expected_gradients) = accelerated_and_exact(model, step, operators)
    assert perplexity == pytest.approx(expected_perplexity, rel=1e-4)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert (gradient - expected).norm() <= 2e-4 * expected.norm()


@torch.no_grad()
def test_bert_with_padding(weights, device):
    name = "google-bert/bert-base-uncased"
    model = load(transformers.AutoModel, name, transformers.BertConfig(num_hidden_layers=2), weights, device)
    batch = tokenize(name, [TEXT, "It rained."], weights, device)
    assert not batch["attention_mask"].all()
    got, exact = accelerated_and_exact(model, lambda: model(**batch).last_hidden_state, ["softmax"])
    assert_close(got.double(), exact, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_vit(weights, device):
    name, config = "google/vit-base-patch16-224", transformers.ViTConfig(num_hidden_layers=2)
    model = load(transformers.AutoModelForImageClassification, name, config, weights, device)
    pixels = torch.rand(1, 3, 224, 224, device=device) * 2 - 1
    got, exact = accelerated_and_exact(model, lambda: model(pixels.to(model.dtype)).logits, ["softmax"])
    assert_close(got.double(), exact, rtol=1e-4, atol=1e-4)
