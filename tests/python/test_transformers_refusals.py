"""Whatever is done to a model, before or after `patch`, it gives the stock loss or says why not."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from sumexp.transformers import UnsupportedModelError, patch
from tiny_models import VOCABULARY, assert_same_step, batch, gradients, step, tiny

PER_CLASS = torch.linspace(-1, 2, VOCABULARY)


class Then(nn.Module):
    def __init__(self, head, function):
        super().__init__()
        self.head, self.function = head, function

    def forward(self, hidden):
        return self.function(self.head(hidden))


class Int8Head(nn.Linear):
    def __init__(self):
        super().__init__(16, VOCABULARY, bias=False)
        self.weight = nn.Parameter((self.weight * 400).to(torch.int8), requires_grad=False)

    def forward(self, hidden):
        return F.linear(hidden, self.weight / 400)


class MatmulHead(nn.Linear):
    def forward(self, hidden):
        return hidden @ self.weight.T


class OtherWeight(nn.Parameter):
    pass


def after_head(function):
    return lambda model: setattr(model, "lm_head", Then(model.lm_head, function))


def loss_of(function):
    return lambda model: setattr(model, "loss_function", lambda logits, labels, *_, **__: function(logits, labels))


def double_in_place(logits):
    alias = logits
    alias *= 2
    return logits


def double_tensors(module, args, output):
    return output * 2 if torch.is_tensor(output) else output


SERVED = {
    "a new cap": lambda model: setattr(model.config, "final_logit_softcapping", 0.5),
    "a new head": lambda model: setattr(model, "lm_head", nn.Linear(16, VOCABULARY)),
    "a larger vocabulary": lambda model: model.resize_token_embeddings(VOCABULARY + 6, mean_resizing=False),
    "spectral norm": lambda model: nn.utils.parametrizations.spectral_norm(model.lm_head),
    "two layers": lambda model: setattr(model, "lm_head", nn.Sequential(nn.Linear(16, 16), nn.GELU(), model.lm_head)),
    "a hook on the input": lambda model: model.lm_head.register_forward_pre_hook(lambda _, args: args[0].sin()),
    "scales and biases": after_head(lambda x: PER_CLASS + 3 * (x / 2 + PER_CLASS[None]) * PER_CLASS),
    "a negative scale": after_head(lambda x: (x + PER_CLASS) * -0.5),
    "a tensor scale": after_head(lambda x: torch.tensor(0.3) * x),
    "smoothing": loss_of(lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten(), label_smoothing=0.1)),
    "a shift": loss_of(lambda x, y: nn.CrossEntropyLoss()(x[..., :-1, :].reshape(-1, x.size(-1)), y[:, 1:].flatten())),
    "picked tokens": loss_of(lambda x, y: F.cross_entropy(x[y >= 0], y[y >= 0], reduction="none").square().mean()),
    "fewer classes": loss_of(lambda x, y: F.cross_entropy(x[y >= 0, 2:60:2], y[y >= 0] % 29, reduction="sum")),
    "a cap of its own": loss_of(lambda x, y: F.cross_entropy((3 * x.tanh() / 0.7).view(-1, VOCABULARY), y.view(-1))),
}
REFUSED = {
    "forward or backward hook": lambda model: model.lm_head.register_forward_hook(double_tensors),
    "backward hook": lambda model: model.lm_head.register_full_backward_hook(lambda _, grads, __: (grads[0] * 2,)),
    "is quantised": lambda model: setattr(model, "lm_head", Int8Head()),
    "no plain linear layer": lambda model: setattr(model, "lm_head", MatmulHead(16, VOCABULARY)),
    "OtherWeight": lambda model: setattr(model.lm_head, "weight", OtherWeight(model.lm_head.weight.data)),
    "has no nn.Linear": lambda model: setattr(model, "lm_head", nn.Identity()),
    "`clamp`": after_head(lambda x: x.clamp(-1, 1)),
    "`__imul__`": after_head(double_in_place),
    "second cap": after_head(lambda x: x.tanh().tanh()),
    "sum after their cap": after_head(lambda x: x.tanh() + PER_CLASS),
    "a sum with something other": after_head(lambda x: x + torch.randn(x.shape)),
    "neither one number": after_head(lambda x: x * torch.rand(x.shape[1], 1)),
    "`logsumexp`": loss_of(lambda x, y: torch.logsumexp(x, -1).mean()),
    "class weights": loss_of(lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten(), PER_CLASS.abs())),
    "regroups": loss_of(lambda x, y: F.cross_entropy(x.flatten(1), y[:, 0])),
    "picks classes": loss_of(lambda x, y: x[..., 0].sum()),
}


@pytest.mark.parametrize("is_before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("change", SERVED)
def test_served(change, is_before):
    patched, stock = (tiny("gemma2", final_logit_softcapping=None, tie_word_embeddings=False) for _ in range(2))
    if not is_before:
        step(patch(patched), batch())
    for model in (patched, stock):
        torch.manual_seed(2)
        SERVED[change](model)
    assert_same_step(patch(patched), stock, batch(vocabulary=stock.config.vocab_size))


@pytest.mark.parametrize("reason", REFUSED)
def test_refused_by_patch(reason):
    model = tiny()
    REFUSED[reason](model)
    before = [(set(vars(each)), len(each._forward_pre_hooks)) for each in model.modules()]
    with pytest.raises(UnsupportedModelError, match=reason):
        patch(model)
    assert [(set(vars(each)), len(each._forward_pre_hooks)) for each in model.modules()] == before


@pytest.mark.parametrize("reason", REFUSED)
def test_refused_by_the_next_step(reason):
    model = patch(tiny())
    step(model, batch())
    REFUSED[reason](model)
    with pytest.raises(UnsupportedModelError, match=reason):
        model(**batch())


def test_a_hook_on_a_module_around_the_head():
    model = patch(tiny("bert", is_decoder=True))
    model.cls.register_forward_hook(double_tensors)
    with pytest.raises(UnsupportedModelError, match="hook"):
        model(**batch())


def test_a_forward_that_goes_around_the_head():
    model = patch(tiny())
    model.get_output_embeddings = lambda: model.spare
    model.spare = nn.Linear(16, VOCABULARY)
    with pytest.raises(UnsupportedModelError, match="do not come from calling"):
        model(**batch())


def test_a_head_that_runs_without_gradients():
    model = patch(tiny())
    model.lm_head.forward = torch.no_grad()(model.lm_head.forward)
    with pytest.raises(UnsupportedModelError, match="gradients off"):
        model(**batch())


@pytest.mark.parametrize(
    "function", [torch.no_grad()(lambda x: x * 2), lambda x: x + torch.no_grad()(lambda: x * 2)()], ids=["all", "part"]
)
def test_logits_that_are_cut_from_their_graph_after_the_head(function):
    model = patch(tiny())
    after_head(function)(model)
    with pytest.raises(UnsupportedModelError, match="gradients off"):
        model(**batch())


class HalfGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: grad / 2)


@pytest.mark.parametrize(
    ("function", "reason"),
    [(lambda x: double_tensors(None, None, x), "its loss would differ"), (HalfGradient.apply, "gradient .* differ")],
)
def test_the_trial_finds_what_a_stand_in_cannot_see(function, reason):
    model = tiny()
    after_head(function)(model)
    with pytest.raises(UnsupportedModelError, match=reason):
        patch(model)


def test_the_trial_changes_nothing():
    model = tiny(attention_dropout=0.5)
    model.model.norm = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(8))
    model.lm_head = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(8), model.lm_head)
    step(model, batch(shape=(2, 8)))
    model.model.layers.eval()

    def state():
        modes = [each.training for each in model.modules()]
        return copy.deepcopy([model.state_dict(), gradients(model), modes, torch.get_rng_state()])

    before = state()
    with torch.inference_mode():
        patch(model)
    assert_close(state(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_type", "settings"), [("rwkv", {"rescale_every": 1}), ("big_bird", {"is_decoder": True})]
)
def test_models_that_change_themselves_in_a_call(model_type, settings):
    """RWKV rescales its weights for evaluation, and BigBird gives up sparse attention after a short input."""
    model = tiny(model_type, num_hidden_layers=2, **settings)
    before = repr(model), copy.deepcopy(model.state_dict())
    patch(model)
    assert repr(model) == before[0]
    assert_close(model.state_dict(), before[1], rtol=0, atol=0)


def test_a_model_on_the_meta_device():
    model = patch(tiny("gemma2", tie_word_embeddings=False).to("meta")).to_empty(device="cpu")
    stock = tiny("gemma2", tie_word_embeddings=False)
    for ours, theirs in zip(
        [*model.parameters(), *model.buffers()], [*stock.parameters(), *stock.buffers()], strict=True
    ):
        ours.data = theirs.data
    assert_close(model(**batch()).loss, stock(**batch()).loss)
    with pytest.raises(UnsupportedModelError, match="`logsumexp`"):
        patch(tiny("bamba", mamba_n_heads=2, z_loss_coefficient=0.1).to("meta"))


def test_weights_that_are_loaded_after_patch():
    model, stock = tiny(), tiny()
    nn.init.constant_(model.lm_head.weight, torch.nan)
    patch(model).load_state_dict(stock.state_dict())
    assert_same_step(model, stock)


def test_a_model_that_cannot_run_yet():
    """As with attention kernels that need a GPU, before Trainer has moved the model there."""

    def fail(*_):
        raise RuntimeError("needs a GPU")

    model, stock = tiny(), tiny()
    handle = model.model.register_forward_pre_hook(fail)
    patch(model)
    handle.remove()
    assert_same_step(model, stock)
