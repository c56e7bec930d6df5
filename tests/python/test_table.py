"""The package agrees with the table of operations, and its modules import each other in no circle."""

import ast
import graphlib
import inspect
import pydoc
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import sumexp
from sumexp._table import TABLE

PUBLIC = [name for name in TABLE if name in sumexp.__all__]


def test_every_operation_is_a_function_or_serves_autograd():
    heads = [name for name in PUBLIC if name.startswith("linear_") and TABLE[name].backward]
    for_autograd = {"cross_entropy_with_gradient", *(f"{name}_with_gradients" for name in heads)}
    assert TABLE.keys() - set(PUBLIC) == for_autograd | {"multiply_or_zero", "divide_or_zero"}
    assert all(definition.backward in PUBLIC for definition in TABLE.values() if definition.backward)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_signature_is_real_and_has_the_defaults_of_the_table(name):
    function = getattr(sumexp, name)
    signature = inspect.signature(function).parameters
    compiled = inspect.signature(function, follow_wrapped=False).parameters
    assert list(compiled.values()) == list(signature.values())
    for each in TABLE[name].parameters:
        if each.name in signature and signature[each.name].default is not inspect.Parameter.empty:
            assert signature[each.name].default == each.default
    shown = pydoc.plain(pydoc.render_doc(function))
    assert function.__doc__.splitlines()[0] in shown
    assert all(f"{parameter}:" in shown for parameter in signature)


def test_no_circle_of_imports():
    root = Path(sumexp.__file__).parent
    paths = {".".join(("sumexp", *p.relative_to(root).with_suffix("").parts)): p for p in root.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()} | {"sumexp._core": None}

    def imports(path):
        for node in ast.walk(ast.parse(path.read_text() if path else "")):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                whole = (f"{node.module}.{each.name}" for each in node.names)
                yield from (name if name in paths else node.module for name in whole)

    graph = {name: set(imports(path)) & paths.keys() for name, path in paths.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(paths)


LAYOUT_CALLS = [
    lambda x: sumexp.topk_softmax(x, 1, 1, dtype="float64"),
    lambda x: sumexp.topk_softmax(x.half(), 2, dtype="float32"),
    lambda x: sumexp.logsumexp(x, (0, 2), keepdims=True),
    lambda x: sumexp.cross_entropy(x, x, 1, reduction="none"),
    lambda x: sumexp.token_logprobs(x, torch.zeros_like(x, dtype=torch.int32)[..., :2], return_entropy=True),
    lambda x: sumexp.kl_divergence_backward(1.0, x.contiguous(), x.half(), "q"),
    lambda x: sumexp.linear_token_logprobs(x, x[0], torch.zeros_like(x, dtype=torch.int64), return_entropy=True),
    lambda x: sumexp.add(x[:, :1].int(), x),
    lambda x: sumexp.less(2, x),
    lambda x: sumexp.matmul(x[:, None], x.mT),
    lambda x: sumexp.matmul_backward(x[..., 0], x, x[0, 0]),
    lambda x: sumexp.sum_to(x, (x.shape[1], 1)),
    lambda x: sumexp.sum_to(x.int(), x.shape[1:]),
    lambda x: sumexp.astype(x, "int8"),
]


@pytest.mark.parametrize("call", LAYOUT_CALLS)
def test_shape_rules_give_the_real_layouts(call, device):
    def layouts():
        x = torch.zeros(4, 3, 5, device=device)
        views = x, x.permute(2, 0, 1), x[:, :1].expand(-1, 7, -1).mT, x[::2].transpose(0, 1)
        results = torch.utils._pytree.tree_leaves([call(view) for view in views])
        return [(each.shape, each.stride(), each.dtype) for each in results]

    expected = layouts()
    with FakeTensorMode():
        assert layouts() == expected


@pytest.mark.parametrize("grad", [1, 1.0])
def test_a_number_serves_as_the_gradient_on_any_device(grad, device):
    x, target = torch.zeros(2, 2, device=device), torch.tensor([0, 1], device=device)
    assert sumexp.cross_entropy_backward(grad, x, target).tolist() == [[-0.25, 0.25], [0.25, -0.25]]
    assert sumexp.logsumexp_backward([grad, 0.0], x).tolist() == [[0.5, 0.5], [0, 0]]


def test_sizes_that_depend_on_data(device):
    def step(x, target):
        kept = target >= 0
        rows = sumexp.log_softmax(x[kept], sink=0.5)
        return sumexp.cross_entropy(rows, target[kept]) + sumexp.logsumexp(rows, 0).sum()

    x, target = torch.randn(6, 5, device=device), torch.tensor([1, -1, 4, 0, -1, 2], device=device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(x, target), step(x, target))


def test_an_explanation_gives_the_workspace(device):
    hidden, weight = torch.zeros(1024, 8, device=device), torch.zeros(1000, 8, device=device)
    target = torch.zeros(1024, dtype=torch.int64, device=device)
    last = sumexp.explain("linear_cross_entropy", hidden, weight, target, workspace_bytes=2**21).splitlines()[-1]
    assert 2**20 < int(last.removeprefix("workspace: ").removesuffix(" bytes")) < 2**21 + 2**13
    assert "workspace" not in sumexp.explain("softmax", hidden)
