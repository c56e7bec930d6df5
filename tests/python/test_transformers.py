"""A patched model gives the stock loss and gradients, and is otherwise the model that it was."""

import copy
import gc
import inspect
import math
import pickle
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import sumexp.torch
from sumexp import _torch_private as private
from sumexp.transformers import patch, token_logprobs, unpatch
from tiny_models import VOCABULARY, assert_same_gradients, assert_same_step, batch, gradients, step, tiny, twins

# One takes transformers' loss function, and the other nn.CrossEntropyLoss.
SETTINGS = {"gemma2": {"final_logit_softcapping": 2.0}, "bart": {"decoder_layers": 1, "decoder_ffn_dim": 24}}


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.seen.add(tuple(result.shape))
        return result


def test_no_tensor_has_the_shape_of_the_logits():
    for model, holds_logits in zip(twins(tiny("gemma2")), (False, True), strict=True):
        with Shapes() as shapes:
            step(model, batch())
        assert bool(shapes.seen & {(2, 9, VOCABULARY), (18, VOCABULARY)}) == holds_logits


def test_the_trial_keeps_no_weight_alive():
    model = tiny()
    storage = weakref.ref(model.lm_head.weight.untyped_storage())
    gc.disable()
    try:
        patch(model).bfloat16()
        assert storage() is None
    finally:
        gc.enable()


class Quantised(torch.nn.Parameter):
    pass


class TakesItsScale(torch.nn.Linear):
    """As an 8-bit layer of bitsandbytes does in its first call."""

    def forward(self, x):
        if self.weight.scale is not None:
            self.scale, self.weight.scale = self.weight.scale, None
        return super().forward(x) * getattr(self, "scale", 1)


def test_the_trial_leaves_a_quantised_body_as_it_was():
    model = tiny()
    layer = model.model.layers[0].mlp.up_proj
    layer.__class__, layer.weight = TakesItsScale, Quantised(layer.weight.detach(), requires_grad=False)
    layer.weight.scale = 3.0
    patch(model)
    assert layer.weight.scale == 3.0


def test_a_head_of_zeros():
    model = tiny(vocab_size=8)
    torch.nn.init.zeros_(model.lm_head.weight)
    tokens = torch.tensor([[0, 1, 2, 3]])
    outputs = patch(model)(tokens, labels=tokens, shift_labels=tokens + 1, num_items_in_batch=4)
    assert outputs.loss.item() == pytest.approx(math.log(8))


def test_a_logit_scale():
    model = tiny("cohere", vocab_size=2, logit_scale=0.0625, tie_word_embeddings=False, eos_token_id=1)
    model.model.norm.register_forward_hook(lambda module, args, hidden: torch.ones_like(hidden))
    model.lm_head.weight.data = torch.tensor([[0.0], [1.0]]).repeat(1, 16)
    tokens = torch.zeros(1, 2, dtype=torch.long)
    assert patch(model)(tokens, labels=tokens).loss.item() == pytest.approx(1.3133, abs=1e-4)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"num_items_in_batch": 31},
        {"num_items_in_batch": torch.tensor(31)},
        {"shift_labels": batch(5)["labels"]},
        {"labels": batch(5)["labels"].clamp(min=7), "ignore_index": 7},
        {"logits_to_keep": 4, "shift_labels": batch(5, shape=(2, 4))["labels"]},
    ],
    ids=" ".join,
)
def test_arguments_of_the_loss(more, is_tied, device):
    more = {name: x.to(device) if torch.is_tensor(x) else x for name, x in more.items()}
    assert_same_step(*twins(tiny(tie_word_embeddings=is_tied).to(device)), batch(device=device) | more)


def test_every_token_ignored():
    inputs = batch() | {"labels": torch.full((2, 9), -100)}
    for model in twins(tiny()):
        assert model(**inputs).loss.isnan()
        assert step(model, inputs | {"num_items_in_batch": 5}).loss == 0
        assert not any(each.any() for each in gradients(model).values())


def test_positional_labels_and_a_tuple():
    patched, stock = twins(tiny())
    position = list(inspect.signature(stock.forward).parameters).index("labels")
    arguments = [batch()["input_ids"], *[None] * (position - 1), batch()["labels"]]
    loss, logits = patched(*arguments, return_dict=False)
    assert logits is None
    assert_close(loss, stock(*arguments).loss)


def test_auxiliary_loss_of_experts():
    model = tiny("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5)
    found, expected = assert_same_step(*twins(model))
    assert found.aux_loss == expected.aux_loss > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", ["gemma2", "bart"])
def test_autocast_and_halves(model_type, dtype, device):
    patched, stock = twins(tiny(model_type, **SETTINGS[model_type]).to(device))
    inputs = batch(device=device)

    def compare(is_autocast):
        losses = []
        for model in (patched, stock):
            model.zero_grad()
            torch.manual_seed(0)
            with torch.autocast(device, dtype, enabled=is_autocast):
                losses.append(model(**inputs).loss)
            losses[-1].backward()
        assert_close(*losses, rtol=1e-2, atol=0)  # and the same dtype
        joined = [{"all": torch.cat([x.flatten() for x in gradients(each).values()])} for each in (patched, stock)]
        assert_same_gradients(*joined, 3e-2)

    compare(is_autocast=True)
    patched, stock = twins(stock.to(dtype))
    compare(is_autocast=False)


def test_a_head_that_turns_autocast_off():
    class Float32Head(torch.nn.Linear):
        def forward(self, hidden):
            with torch.autocast("cpu", enabled=False):
                return super().forward(hidden.float())

    model = tiny()
    model.lm_head = Float32Head(16, VOCABULARY)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(*(each(**batch()).loss for each in twins(model)), rtol=1e-6, atol=0)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")  # older releases have no other name
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant):
    models = twins(tiny(attention_dropout=0.2))
    models[0].gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_same_step(*models)


def test_under_accelerate():
    patched, stock = twins(tiny())
    with sumexp.torch.accelerate():
        assert_same_step(patched, stock)


def test_compiles_as_one_graph(device):
    torch.compiler.reset()
    patched, stock = twins(tiny("gemma2", **SETTINGS["gemma2"]).to(device))
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    for length, count in ((9, 11), (6, 7), (5, 13)):
        inputs = batch(device=device, shape=(2, length)) | {"num_items_in_batch": torch.tensor(count)}
        with torch.compiler.set_stance("fail_on_recompile" if length == 5 else "default"):
            assert_same_step(compiled, stock, inputs, 1e-4)


def test_a_compiled_model_follows_later_changes():
    torch.compiler.reset()
    patched, stock = twins(tiny("cohere"))
    compiled = torch.compile(patched, fullgraph=True, backend="eager")
    assert_same_step(compiled, stock)
    for model in (patched, stock):
        torch.manual_seed(0)
        model.logit_scale, model.lm_head = 0.7, torch.nn.Linear(16, VOCABULARY)
    assert_same_step(compiled, stock)
    assert_close(compiled.eval()(**batch()).logits, stock.eval()(**batch()).logits)


@pytest.mark.parametrize("is_before", [True, False], ids=["before", "after"])
def test_a_head_that_is_compiled_alone(is_before):
    torch.compiler.reset()
    model = patch(tiny()) if is_before else tiny()
    model.lm_head = torch.compile(model.lm_head, backend="aot_eager")
    assert_same_step(patch(model), tiny())
    assert_close(model.eval()(**batch()).logits, tiny()(**batch()).logits)


def test_a_graph_break_between_head_and_loss():
    """The compiler's own form of nn.CrossEntropyLoss takes only tensors."""
    torch.compiler.reset()
    patched, stock = twins(tiny("bart", **SETTINGS["bart"]))
    for model in (patched, stock):
        model.model.eval()  # no layer drop, which breaks the graph many times more
    compiled = torch.compile(patched, backend="eager")
    assert_same_step(compiled, stock)
    assert_close(compiled(batch()["input_ids"]).logits, stock(batch()["input_ids"]).logits)
    assert_same_step(compiled, stock, batch(1))


def test_an_exported_program_needs_no_sumexp():
    patched, stock = twins(tiny())
    step(patched, batch())
    program = torch.export.export(patched, (), batch())
    assert not any("sumexp" in str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(**batch()).loss, stock(**batch()).loss)


def test_a_weight_at_an_odd_address():
    """As from_pretrained leaves one, mapped from a file."""
    model, stock = tiny(), tiny()
    memory = bytearray(b"\0" + model.lm_head.weight.detach().numpy().tobytes())
    model.lm_head.weight.data = torch.frombuffer(memory, dtype=torch.float32, offset=1).view(VOCABULARY, 16)
    assert_same_step(patch(model), stock)


def test_other_calls_are_untouched():
    patched, stock = twins(tiny("gemma2"))
    tokens = batch()["input_ids"]
    step(patched, batch())
    assert torch.equal(patched(tokens).logits, stock(tokens).logits)
    assert torch.equal(patched.lm_head(torch.ones(16)), stock.lm_head(torch.ones(16)))
    assert torch.equal(*(each.generate(tokens, max_new_tokens=4, do_sample=False) for each in (patched, stock)))
    assert_close(dict(patched.eval()(**batch())), dict(stock.eval()(**batch())), rtol=0, atol=0)
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)
    assert type(patched) is type(stock)


def test_a_failed_call_leaves_nothing_behind():
    model = patch(tiny())
    with pytest.raises(IndexError, match="target"):
        model(**batch() | {"labels": torch.full((2, 9), VOCABULARY)})
    assert model(batch()["input_ids"]).logits.shape == (2, 9, VOCABULARY)


def test_another_thread_gets_its_logits_during_a_training_call():
    patched, stock = twins(tiny())
    tokens, found = batch()["input_ids"], []

    def infer_meanwhile(*_):
        handle.remove()
        thread = threading.Thread(target=lambda: found.append(patched(tokens).logits))
        thread.start()
        thread.join()

    handle = patched.model.norm.register_forward_hook(infer_meanwhile)
    assert_same_step(patched, stock)
    assert torch.equal(found[0], stock(tokens).logits)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)
def test_a_copy_is_patched_and_has_its_own_weights(duplicate):
    patched, stock = twins(tiny())
    step(patched, batch())
    twin = duplicate(patched)
    torch.nn.init.zeros_(patched.lm_head.weight)
    assert_same_step(twin, stock)
    assert unpatch(twin)(**batch()).logits is not None
    assert patched(**batch()).logits is None


def test_a_replica_for_data_parallel_runs_its_own_modules():
    patched, stock = twins(tiny())
    replica = getattr(patched, private.REPLICATE_METHOD)()
    replica.lm_head = stock.lm_head = torch.nn.Linear(16, VOCABULARY)
    outputs = replica(**batch())
    assert outputs.logits is None
    assert_close(outputs.loss, stock(**batch()).loss)


def test_saved_files_are_the_stock_ones(tmp_path):
    files = []
    for index, model in enumerate(twins(tiny(tie_word_embeddings=True))):
        step(model, batch())
        model.save_pretrained(tmp_path / str(index))
        files.append({path.name: path.read_bytes() for path in (tmp_path / str(index)).iterdir()})
    assert files[0] == files[1]


def test_unpatch_leaves_no_trace():
    patched, stock = twins(tiny())
    assert patch(patched) is patched
    step(patched, batch())
    assert unpatch(unpatch(patched)) is patched
    assert vars(patched).keys() == vars(stock).keys()
    assert b"sumexp" not in pickle.dumps(patched)


def test_importing_sumexp_imports_no_framework():
    code = "import sys, sumexp; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def stock_logprobs(model, tokens, temperature=1.0, **inputs):
    logprobs = (model(tokens, **inputs).logits[:, :-1].double() / temperature).log_softmax(-1)
    return logprobs.gather(-1, tokens[:, 1:, None])[..., 0].float(), -(logprobs.exp() * logprobs).sum(-1).float()


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("model_type", ["gemma2", "cohere"])
def test_token_logprobs_and_entropy(model_type, is_training, device):
    model = tiny(model_type, final_logit_softcapping=2.0, logit_scale=0.6).to(device).train(is_training)
    patched, stock = twins(model)
    tokens, upstream = batch(device=device)["input_ids"], torch.randn(2, 2, 8, device=device).unbind()
    found = token_logprobs(patched, tokens, temperature=0.7, return_entropy=True)
    expected = stock_logprobs(stock, tokens, 0.7)
    assert_close(found, expected)
    torch.autograd.backward([*found, *expected], upstream * 2)
    assert_same_gradients(gradients(patched), gradients(stock))


def test_token_logprobs_of_a_padded_completion():
    patched, stock = twins(tiny())
    tokens, mask = batch()["input_ids"], torch.tensor([[0] * 2 + [1] * 7, [1] * 7 + [0] * 2])
    expected = stock_logprobs(stock, tokens, attention_mask=mask)[0]
    expected[0, :2] = expected[1, -2:] = 0
    assert_close(token_logprobs(patched, tokens, attention_mask=mask), expected)
    completion = tokens[:, -4:].clone()
    completion[0, 1], expected[0, -3] = -100, 0
    torch.compiler.reset()
    for function in (token_logprobs, torch.compile(token_logprobs, fullgraph=True, backend="aot_eager")):
        assert_close(function(patched, tokens, completion, attention_mask=mask), expected[:, -4:])


def test_token_logprobs_of_embeddings():
    model, tokens = patch(tiny()), batch()["input_ids"]
    embeddings = model.get_input_embeddings()(tokens)
    found = token_logprobs(model, None, tokens[:, -3:], inputs_embeds=embeddings, logits_to_keep=4)
    assert_close(found, token_logprobs(model, tokens)[:, -3:])
    with pytest.raises(TypeError, match="and `target`"):
        token_logprobs(model, None, inputs_embeds=embeddings)


@pytest.mark.parametrize("kept", [3, torch.arange(4)], ids=["too few", "others"])
def test_token_logprobs_needs_the_last_logits(kept):
    tokens = batch()["input_ids"]
    with pytest.raises(ValueError, match="logits_to_keep"):
        token_logprobs(patch(tiny()), tokens, tokens[:, -3:], logits_to_keep=kept)


def test_bad_calls():
    model, tokens = tiny(), batch()["input_ids"]
    with pytest.raises(TypeError, match="not Linear"):
        patch(model.lm_head)
    with pytest.raises(ValueError, match="not patched"):
        token_logprobs(model, tokens)
    patch(model)
    with pytest.raises(ValueError, match="be shorter"):
        token_logprobs(model, tokens, tokens)
    with pytest.raises(ValueError, match=r"\(batch, length\)"):
        token_logprobs(model, tokens[0])
    with pytest.raises(TypeError, match="not `labels`"):
        token_logprobs(model, tokens, labels=tokens)
