"""A program gives the same under accelerate() as without it."""

import contextlib
import functools
import io

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import lookup_backend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sumexp.torch
from operator_calls import compiled_call, runs_on_sumexp
from sumexp.torch import accelerate


class Rerun(torch.autograd.Function):
    """Checkpointing as training frameworks write it themselves."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block = block
        ctx.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.block(x), x, grad)


CHECKPOINTS = {
    "plain": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "own": Rerun.apply,
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("inside", ["forward", "backward", "both"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_checkpointed_router_picks_the_same_experts_twice(device, kind, inside, compiled):
    x = torch.randn(32768, 8, device=device).half().requires_grad_()
    gate = (torch.randn(8, 8, device=device) * 0.01).half()

    def route(x):
        return F.softmax(x @ gate, -1), x.logsumexp(-1)

    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return lookup_backend("aot_eager")(graph, inputs)

    route = torch.compile(route, backend=backend, fullgraph=True) if compiled else route
    with accelerate():
        outside_a_checkpoint = route(x)[0]
    assert "route_in_graph" in graphs[0] if compiled else runs_on_sumexp(outside_a_checkpoint)
    runs = []

    def block(x):
        probabilities, totals = route(x)
        runs.append((probabilities.detach(), totals.detach()))
        weights, experts = probabilities.topk(2)
        return (weights * experts).float().sum() + totals.float().sum()

    def context(part):
        return accelerate() if inside in (part, "both") else contextlib.nullcontext()

    with context("forward"):
        loss = CHECKPOINTS[kind](block, x)
    with context("backward"):
        torch.autograd.backward(loss)
    assert len(runs) == 2
    assert_close(runs[0], runs[1], rtol=0, atol=0)
    assert_close(x.grad, torch.autograd.grad(block(x), x)[0], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("hooks", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("how", ["accelerate", "direct"])
def test_logits_may_change_before_the_backward_pass(device, dtype, reduction, hooks, create_graph, how):
    leaf = torch.zeros(1, 2, device=device, dtype=dtype, requires_grad=True)
    logits, target = leaf.clone(), torch.zeros(1, dtype=torch.long, device=device)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x) if hooks else contextlib.nullcontext():
        if how == "direct":
            loss = sumexp.torch.cross_entropy(logits, target, reduction=reduction)
        else:
            with accelerate():
                loss = F.cross_entropy(logits, target, reduction=reduction)
    assert runs_on_sumexp(loss) == (how == "direct" or not hooks)
    logits[0, 0] -= 1
    (gradient,) = torch.autograd.grad(loss.sum(), leaf, create_graph=create_graph)
    assert gradient.tolist() == [[-0.5, 0.5]]
    if create_graph:
        assert torch.autograd.grad(gradient[0, 0], leaf)[0].tolist() == [[0.25, -0.25]]


def test_logits_may_change_under_a_transform_or_with_learned_targets(device):
    def loss_of(x, target):
        logits = x.clone()
        loss = F.cross_entropy(logits, target)
        logits -= 1
        return loss

    x, target = torch.randn(3, 4, device=device), torch.rand(3, 4, device=device, requires_grad=True)

    def gradients():
        return torch.func.grad(loss_of)(x, target.detach()), torch.autograd.grad(loss_of(x, target), target)

    with accelerate():
        got = gradients()
    assert_close(got, gradients())


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("inside", [False, True])
def test_logits_may_change_around_a_compiled_loss(device, reduction, inside):
    def loss_of(logits):
        logits = logits * 1 if inside else logits
        loss = F.cross_entropy(logits, torch.zeros(1, dtype=torch.long, device=device), reduction=reduction)
        return loss.sum(), logits.sub_(1) if inside else None

    leaf = torch.zeros(1, 2, device=device, requires_grad=True)
    logits = leaf.clone()
    with accelerate():
        (loss, _), operators = compiled_call(loss_of, logits)
    logits[0, 0] -= 1
    assert torch.autograd.grad(loss, leaf)[0].tolist() == [[-0.5, 0.5]]
    assert operators == ({"cross_entropy_with_gradient"} if reduction == "mean" else {"astype", "cross_entropy"})


@pytest.mark.parametrize("kind", ["shifted", "smoothed", "teacher's", "weight"])
def test_other_operands_may_change_where_pytorch_holds_copies(kind):
    x = torch.randn(2, 5, 3, requires_grad=True)

    def gradient():
        torch.manual_seed(1)
        with torch.inference_mode(kind == "teacher's"):
            target = torch.randint(5, (2, 4))[:, 1:] if kind == "shifted" else torch.rand_like(x)
        weight = torch.rand(5).bfloat16() if kind == "weight" else None
        with torch.autocast("cpu", torch.bfloat16, enabled=kind == "weight"):
            loss = F.cross_entropy(x.bfloat16() if kind == "weight" else x, target, weight, label_smoothing=0.1)
        if kind != "teacher's":
            (target if weight is None else weight).zero_()
        return torch.autograd.grad(loss, x)[0]

    with accelerate():
        got = gradient()
    assert_close(got, gradient(), rtol=0.02, atol=0.01)


def test_a_list_of_axes_may_change_and_an_upstream_gradient_may_be_sparse(device):
    x, index = torch.randn(4, 4, device=device, requires_grad=True), torch.tensor([1, 3], device=device)
    with accelerate():
        totals = x.logsumexp(axes := [0])
    axes[0] = 1
    torch.gather(totals, 0, index, sparse_grad=True).sum().backward()
    assert_close(x.grad, x.softmax(0) * x.new_tensor([0, 1, 0, 1]))


class SoftBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].softmax(-1)


@pytest.mark.filterwarnings("ignore:size_average", "ignore:Implicit dimension")
@pytest.mark.parametrize(
    "program",
    [
        lambda x, t: F.cross_entropy(x[(kept := (t > 0).nonzero()[:, 0])], t[kept]),
        lambda x, t: SoftBackward.apply(x),
        lambda x, t: F.softmax(x),
        lambda x, t: F.cross_entropy(x, t, size_average=False),
        lambda x, t: F.cross_entropy(x, t, label_smoothing=-0.1),
        lambda x, t: x[(None,) * 16].softmax(-1),
        lambda x, t: torch.func.jvp(lambda x: x.softmax(0), (x.detach(),), (x.detach(),))[1] * x,
    ],
)
def test_what_compiles_as_one_graph_still_does(program):
    x, target = torch.randn(4, 5, requires_grad=True), torch.arange(4)

    def value_and_gradient():
        torch.compiler.reset()
        value = torch.compile(program, fullgraph=True, backend="aot_eager")(x, target)
        return value, torch.autograd.grad(value.square().sum(), x)

    with accelerate():
        got = value_and_gradient()
    assert_close(got, value_and_gradient())


def test_a_freed_view_raises_where_the_loss_would_copy_it():
    whole = torch.ones(8, 5, dtype=torch.float16, requires_grad=True)
    view = whole[4:]
    whole.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        sumexp.torch.cross_entropy(view, torch.arange(4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("library", [torch.nn, sumexp.torch])
@pytest.mark.parametrize("context", [accelerate, contextlib.nullcontext])
def test_onnx_export(library, context):
    class Model(torch.nn.Module):
        def forward(self, x, target):
            weights = library.Softmax(-1)(x) + library.LogSoftmax(0)(x) + sumexp.torch.logsumexp(x, 0)
            return library.CrossEntropyLoss()(weights, target)

    file = io.BytesIO()
    with context():
        torch.onnx.export(Model(), (torch.randn(3, 5), torch.arange(3)), file, dynamo=False)
    operators = {node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node}
    assert operators >= {"Softmax", "LogSoftmax", "ReduceLogSumExp", "SoftmaxCrossEntropyLoss"}


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_does_not_need_sumexp(strict):
    with accelerate():
        program = torch.export.export(torch.nn.Softmax(-1), (torch.randn(3, 5),), strict=strict)
    assert "sumexp" not in str(program.graph)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_fused_inference_stays_fused(device):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = torch.nn.TransformerEncoder(layer, 2).to(device).eval(), torch.randn(2, 5, 8, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    nested = torch.nested.nested_tensor([x[0], x[1, :3]])

    def calls():
        attended = encoder.layers[0].self_attn(nested, nested, nested, need_weights=False)[0]
        return encoder(x, src_key_padding_mask=padding), attended.to_padded_tensor(0)

    expected = calls()
    with accelerate():
        assert_close(calls(), expected, rtol=0, atol=0)
        with torch.enable_grad():
            assert runs_on_sumexp(x.requires_grad_().softmax(0))
    assert not expected[0][1, 3:].any()
    torch.compiler.reset()
    assert_close(torch.compile(encoder, backend="eager", fullgraph=True)(x), encoder(x), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Named tensors")
def test_named_tensors_keep_their_names():
    x = torch.randn(2, 3, names=("row", "class"))
    with accelerate():
        assert x.softmax("class").names == x.softmax(1).names == x.names
        assert x.logsumexp(0).names == ("class",)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.softmax(2),
        lambda x: F.softmax(x, (0, 1)),
        lambda x: x.softmax(0, torch.int32),
        lambda x: x.logsumexp((0, 0)),
        lambda x: F.cross_entropy(x, torch.tensor([0, 3])),
        lambda x: F.cross_entropy(x, torch.tensor([0, 1]), reduction="avg"),
    ],
)
def test_a_bad_call_gets_pytorchs_own_error(call):
    with pytest.raises((IndexError, RuntimeError, TypeError, ValueError)) as expected:
        call(torch.zeros(2, 3))
    with accelerate(), pytest.raises(expected.type) as got:
        call(torch.zeros(2, 3))
    assert str(got.value) == str(expected.value)


@pytest.mark.gpu
def test_a_gpu_that_sumexp_cannot_use_is_left_to_pytorch(monkeypatch):
    x = torch.randn(4, 3, device="cuda", requires_grad=True)
    monkeypatch.setattr(sumexp._core, "cuda_unusable_reason", lambda index: "its driver is too old")
    with accelerate():
        assert not runs_on_sumexp(x.T.softmax(0))
