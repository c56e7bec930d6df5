"""Tiny Hugging Face models, and the comparison of a patched one with its stock twin."""

import copy

import torch
import transformers
from torch.testing import assert_close

import sumexp.transformers

VOCABULARY = 67


def tiny(model_type="llama", **settings):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    others = {"use_cache": False, "initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | heads | others | settings)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def twins(model):
    """The model, patched, and a stock copy."""
    stock = copy.deepcopy(model)
    return sumexp.transformers.patch(model), stock


def batch(seed=0, device="cpu", shape=(2, 9), vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, vocabulary, shape, generator=generator)
    labels = tokens.masked_fill(torch.rand(shape, generator=generator) < 0.3, -100)
    return {"input_ids": tokens.to(device), "labels": labels.to(device)}


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def step(model, inputs):
    model.zero_grad()
    torch.manual_seed(1)
    outputs = model(**inputs)
    outputs.loss.backward()
    return outputs


def assert_same_gradients(found, expected, tolerance=1e-5):
    assert len(found) == len(expected) > 0
    for (name, stock), ours in zip(expected.items(), found.values(), strict=True):
        assert (ours - stock).norm() <= tolerance * stock.norm() + 1e-7, name


def assert_same_step(patched, stock, inputs=None, tolerance=1e-5):
    inputs = inputs or batch()
    found, expected = step(patched, inputs), step(stock, inputs)
    assert found.logits is None
    assert expected.logits is not None
    assert_close(found.loss, expected.loss, rtol=tolerance, atol=0)
    assert_same_gradients(gradients(patched), gradients(stock), tolerance)
    return found, expected
