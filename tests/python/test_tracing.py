"""Every row operation under torch.compile, torch.func and PyTorch's other modes."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sumexp
import sumexp.torch
from cases import build, every_case
from operator_calls import OperatorCalls


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def value_and_gradients(function, inputs):
    value = function(*inputs)
    return value, torch.autograd.grad(value.square().sum(), inputs)


@every_case
def test_opcheck_of_each_operator_that_a_call_and_its_backward_use(name, device):
    case = build(name, device)
    with OperatorCalls() as seen:
        value_and_gradients(case.function, case.requiring_grad())
    assert seen.calls
    for operator, args in seen.calls:
        leaves = [a.detach().requires_grad_(a.requires_grad) if isinstance(a, torch.Tensor) else a for a in args]
        torch.library.opcheck(operator, tuple(leaves))


@every_case
def test_whole_graph_with_dynamic_shapes(name, device):
    case = build(name, device)
    compiled = torch.compile(case.function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(
        value_and_gradients(compiled, case.requiring_grad()), value_and_gradients(case.function, case.requiring_grad())
    )


def test_inductor_compiles_once_for_all_sizes(device):
    def step(x, target):
        attention = sumexp.softmax(x.mT * 2, temperature=x.shape[0] ** 0.5, lengths=x.shape[0] - 1, causal=True)
        routed, _ = sumexp.topk_softmax(attention, 2)
        return sumexp.cross_entropy(attention.mT, target) + sumexp.torch.logsumexp(routed, 0).sum()

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for stance, shape in (("default", (6, 9)), ("fail_on_recompile", (6, 20))):
        x, target = torch.randn(shape, device=device, requires_grad=True), torch.arange(shape[0], device=device)
        with torch.compiler.set_stance(stance):
            got = value_and_gradients(lambda x, target=target: compiled(x, target), (x,))
        assert_close(got, value_and_gradients(lambda x, target=target: step(x, target), (x,)))


def test_out_under_compile(device):
    x = torch.randn(3, 5, device=device)
    expected = x.softmax(-1)
    torch.compile(lambda x: sumexp.softmax(x, out=x), fullgraph=True, backend="aot_eager")(x)
    assert_close(x, expected)


def test_export_keeps_the_operator(device):
    class Model(torch.nn.Module):
        def forward(self, x):
            return sumexp.log_softmax(x, 0, temperature=2.0)

    program = torch.export.export(Model(), (torch.randn(3, 5, device=device),))
    x = torch.randn(3, 5, device=device)
    assert "sumexp.log_softmax" in str(program.graph)
    assert_close(program.module()(x), (x / 2).log_softmax(0))


@every_case
def test_func_grad_and_hessian(name, device):
    case = build(name, device)

    def loss(*inputs):
        return case.function(*inputs).square().sum()

    got = torch.func.grad(loss, tuple(range(len(case.inputs))))(*case.inputs)
    assert_close(got, value_and_gradients(case.function, case.requiring_grad())[1])
    by_reverse_twice = torch.func.jacrev(torch.func.grad(loss))(*case.inputs)
    assert_close(by_reverse_twice, torch.func.hessian(loss)(*case.inputs))


@every_case
def test_vmap_over_each_input_in_turn(name, device):
    case = build(name, device)
    gradient = torch.func.grad(lambda *inputs: case.function(*inputs).square().sum())
    for i, each in enumerate(case.inputs):
        calls = [(*case.inputs[:i], each * scale, *case.inputs[i + 1 :]) for scale in (1, 0.5, 2)]
        batched = (*case.inputs[:i], torch.stack([call[i] for call in calls], -1), *case.inputs[i + 1 :])
        dims = tuple(-1 if j == i else None for j in range(len(batched)))
        for function in (case.function, gradient):
            assert_close(torch.vmap(function, dims)(*batched), torch.stack([function(*call) for call in calls]))


@every_case
def test_inference_mode_and_autocast_change_nothing(name, device):
    case = build(name, device, torch.float32)
    expected = case.function(*case.inputs)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        assert_close(case.function(*(each.clone() for each in case.inputs)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(4, 3, 5), (4, 1, 5), (0, 3, 5)])
def test_fake_and_meta_tensors_get_the_real_layout(shape, device):
    def layouts(x):
        views = (x, x.permute(2, 0, 1), x[:, :1].expand(-1, 7, -1).mT, x[::2].transpose(0, 1))
        results = [f(view, 1) for view in views for f in (sumexp.softmax, sumexp.logsumexp)]
        return [(result.shape, result.stride(), result.dtype) for result in results]

    expected = layouts(torch.zeros(shape, device=device))
    assert layouts(torch.zeros(shape, device="meta")) == expected
    with FakeTensorMode():
        assert layouts(torch.zeros(shape, device=device)) == expected


def test_a_subclass_stays_a_subclass(device):
    class Logits(torch.Tensor):
        pass

    x = torch.randn(3, 5, device=device)
    result = sumexp.softmax(x.as_subclass(Logits))
    assert type(result) is Logits
    assert_close(result.as_subclass(torch.Tensor), x.softmax(-1))


@every_case
def test_a_pull_back_used_after_its_transform_has_ended(name, device):
    case = build(name, device)
    value, pull_back = torch.func.vjp(case.function, *case.inputs)
    assert_close((value, pull_back(2 * value)), value_and_gradients(case.function, case.requiring_grad()))


@every_case
def test_backward_under_saved_tensor_hooks(name, device):
    case = build(name, device)
    with torch.autograd.graph.save_on_cpu():
        got = value_and_gradients(case.function, case.requiring_grad())
    assert_close(got, value_and_gradients(case.function, case.requiring_grad()))


def test_transforms_and_accelerate_inside_a_compiled_function(device):
    def step(x):
        with sumexp.torch.accelerate():
            weights = checkpoint(torch.softmax, x, 0, use_reentrant=False)
        return weights + torch.vmap(torch.func.grad(sumexp.logsumexp))(x)

    x = torch.randn(3, 5, device=device)
    assert_close(torch.compile(step, fullgraph=True, backend="aot_eager")(x), x.softmax(0) + x.softmax(1))


def test_functionalize(device):
    x = torch.randn(3, 5, device=device)
    assert_close(torch.func.functionalize(sumexp.softmax)(x), x.softmax(-1))


@pytest.mark.gpu
def test_compiled_cuda_graphs():
    compiled = torch.compile(lambda x: sumexp.logsumexp(sumexp.log_softmax(x, 0)), mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(3, 200_000, device="cuda")
        assert_close(compiled(x), x.log_softmax(0).logsumexp(-1))
