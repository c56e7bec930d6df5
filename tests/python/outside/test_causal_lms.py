"""A sample of causal_lm_survey.py, which has all of transformers' causal language models."""

import random

import pytest
from causal_lm_survey import MODEL_TYPES, verdict

# One for each way to a loss: a cap, a scale, a bias, a slice, a factor a class, experts, and nn.CrossEntropyLoss.
KINDS = ["llama", "gemma2", "cohere", "granite", "bert", "inkling_text", "dory", "mixtral", "bart", "mamba"]


@pytest.mark.parametrize("model_type", [each for each in KINDS if each in MODEL_TYPES])
def test_each_way_to_a_loss_is_served(model_type):
    assert verdict(model_type) == ("served", "")


def test_a_seeded_sample_is_served_or_refused():
    verdicts = {each: verdict(each) for each in random.Random(0).sample(MODEL_TYPES, 30)}
    outcomes = [outcome for outcome, _ in verdicts.values()]
    assert "differs" not in outcomes, verdicts
    assert outcomes.count("served") >= max(24, 9 * outcomes.count("refused")), verdicts


def test_a_loss_that_needs_all_logits_is_refused():
    outcome, reason = verdict("prophetnet")
    assert outcome == "refused"
    assert "to its logits" in reason
