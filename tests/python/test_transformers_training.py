"""A patched model among the libraries that train it: Trainer, Accelerate and PEFT."""

import copy

import accelerate
import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from sumexp.transformers import UnsupportedModelError, patch, token_logprobs, unpatch
from tiny_models import assert_same_gradients, assert_same_step, batch, gradients, step, tiny, twins


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def train(model, folder, device, **settings):
    rows = batch(shape=(12, 9))
    data = [{"input_ids": x, "labels": y, "unused": "text"} for x, y in zip(*rows.values(), strict=True)]
    arguments = transformers.TrainingArguments(
        folder, max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2, optim="sgd",
        learning_rate=0.1, logging_steps=1, save_strategy="no", report_to=[], use_cpu=device == "cpu",
        disable_tqdm=True, **settings,
    )  # fmt: skip
    held = []
    model.register_forward_hook(lambda module, _, outputs: held.append(outputs.logits is not None))
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    return any(held), torch.tensor(losses), torch.tensor(trainer.predict(data).predictions)


@pytest.mark.parametrize("settings", [{}, {"gradient_checkpointing": True}, {"bf16": True}], ids=" ".join)
def test_trainer_with_accumulation(settings, tmp_path, device):
    patched, stock = twins(tiny())
    found, expected = (train(each, tmp_path, device, **settings) for each in (patched, stock))
    assert (found[0], expected[0]) == (False, True)
    tolerance = 5e-2 if "bf16" in settings else 1e-4
    assert_close(found[1], expected[1], rtol=tolerance / 5, atol=0)
    assert (found[2] - expected[2]).norm() <= tolerance / 2 * expected[2].norm()  # single logits stray in bfloat16
    assert_close(patched.state_dict(), stock.state_dict(), rtol=0, atol=tolerance / 10)


def test_trainer_that_takes_the_loss_itself_gets_logits(tmp_path):
    found, expected = (train(each, tmp_path, "cpu", label_smoothing_factor=0.1) for each in twins(tiny()))
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("is_before", [True, False], ids=["before", "after"])
def test_accelerate_wraps_forward_for_mixed_precision(is_before):
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    model, stock = tiny(), accelerator.prepare(tiny())
    model = accelerator.prepare(patch(model)) if is_before else patch(accelerator.prepare(model))
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert_same_step(twin, stock, tolerance=3e-2)
    assert torch.equal(unpatch(twin)(**batch()).logits, stock(**batch()).logits)
    assert_same_step(patch(twin), stock, tolerance=3e-2)


def test_the_hooks_of_a_device_map():
    model, stock = tiny(), tiny()
    for module in (model, model.lm_head):
        hook = accelerate.hooks.AlignDevicesHook("cpu", io_same_device=module is model)
        accelerate.hooks.add_hook_to_module(module, hook)
    assert_same_step(patch(model), stock)


def without_mixed_precision(model):
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    return accelerator.unwrap_model(patch(accelerator.prepare(model)), keep_fp32_wrapper=False)


def without_a_device_map(model):
    accelerate.hooks.add_hook_to_module(model, accelerate.hooks.ModelHook())
    return accelerate.hooks.remove_hook_from_module(patch(model))


@pytest.mark.parametrize("unwrapped", [without_mixed_precision, without_a_device_map])
def test_undoing_an_earlier_wrapper_takes_the_patch_off(unwrapped):
    model = unwrapped(tiny())
    assert torch.equal(model(**batch()).logits, tiny()(**batch()).logits)
    with pytest.raises(ValueError, match="replaced after patch"):
        token_logprobs(model, batch()["input_ids"])
    assert_same_step(patch(model), tiny())


def test_regional_compilation_runs_its_own_copy():
    torch.compiler.reset()
    patched, stock = twins(tiny(num_hidden_layers=2))
    compiled = accelerate.utils.compile_regions(patched, backend="eager")
    for _ in range(2):
        assert_close(compiled.eval()(**batch()).logits, stock.eval()(**batch()).logits)
        assert_same_step(compiled.train(), stock.train())


def adapted(model, **settings):
    torch.manual_seed(3)
    defaults = {"target_modules": ["q_proj", "lm_head"], "r": 3, "lora_alpha": 5, "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **defaults | settings))


def untied(**settings):
    return tiny("gemma2", final_logit_softcapping=2.0, tie_word_embeddings=False, **settings)


@pytest.mark.parametrize("is_before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj"]},
        {"lora_dropout": 0.3},
        {"lora_bias": True},
        {"r": 67},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=" ".join,
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_lora(settings, is_before, device):
    model = untied().to(device)
    if is_before:
        step(patch(model), batch(device=device))
    patched, stock = patch(adapted(model, **settings)), adapted(untied().to(device), **settings)
    assert_same_step(patched, stock, batch(device=device))
    assert any("lm_head" in name for name in gradients(patched)) == (settings != {"target_modules": ["q_proj"]})


def test_adapters_of_the_head_added_disabled_and_merged():
    models = twins(adapted(untied()))
    for model in models:
        torch.manual_seed(4)
        model.add_adapter("second", peft.LoraConfig(target_modules=["lm_head"], r=2, init_lora_weights=False))
        model.base_model.set_adapter(["default", "second"])
        model.base_model.train()
    assert_same_step(*models)
    tokens = batch()["input_ids"]
    with models[0].disable_adapter():
        assert_close(token_logprobs(models[0], tokens), token_logprobs(patch(untied()), tokens))
    assert_same_step(*(each.merge_and_unload().requires_grad_() for each in models))


def test_a_float32_adapter_on_a_head_in_halves(device):
    patched, stock = twins(adapted(untied().to(device, torch.bfloat16), target_modules=["lm_head"]))
    assert_same_step(patched, stock, batch(device=device), 3e-2)


def test_an_adapter_added_after_patch_compiles_as_one_graph():
    torch.compiler.reset()
    compiled = torch.compile(adapted(patch(untied())), fullgraph=True, backend="aot_eager")
    assert_same_step(compiled, adapted(untied()))


def test_prompt_tuning_keeps_tokens_aligned():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    patched, stock = twins(peft.get_peft_model(untied(), config))
    assert_same_step(patched, stock)
    tokens = batch()["input_ids"]
    expected = stock(tokens).logits[:, 3:-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    for model, logprobs in ((patched, token_logprobs(patched, tokens)), (stock, expected)):
        assert_close(logprobs, expected)
        model.zero_grad()
        logprobs.sum().backward()
    assert_same_gradients(gradients(patched), gradients(stock))


@pytest.mark.parametrize(
    "settings", [{"use_dora": True}, {"target_modules": ["q_proj"], "trainable_token_indices": [5]}], ids=" ".join
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_other_adapters_of_the_head_are_refused(settings):
    with pytest.raises(UnsupportedModelError):
        patch(adapted(tiny(tie_word_embeddings=True), **settings))
    with pytest.raises(UnsupportedModelError):
        adapted(patch(tiny(tie_word_embeddings=True)), **settings)(**batch())
