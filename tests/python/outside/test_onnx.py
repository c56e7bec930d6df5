"""ONNX's node tests, from the installed package."""

import importlib
import pkgutil
import re

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case import node as node_tests

import sumexp

BINARY = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Pow": "power",
    "Max": "maximum",
    "Min": "minimum",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Equal": "equal",
}


def cross_entropy(scores, labels, weights=None, reduction=b"mean", ignore_index=-100):
    options = {"class_weight": weights, "ignore_index": ignore_index, "reduction": reduction.decode()}
    return sumexp.cross_entropy(scores, labels, 1, **options).to(scores.dtype), sumexp.log_softmax(scores, 1)


def logsumexp(x, axes=None, keepdims=1, noop_with_empty_axes=0):
    axes = [] if axes is None else axes.tolist()
    return [sumexp.logsumexp(x, axes if axes or noop_with_empty_axes else None, keepdims=keepdims)]


def fold(name):
    def run(first, *others):
        result = first
        for other in others:
            result = getattr(sumexp, name)(result, other)
        return [result]

    return run


def expand(x, shape):
    return [sumexp.contiguous(sumexp.broadcast_to(x, np.broadcast_shapes(x.shape, shape.tolist())))]


OPERATORS = {
    "Softmax": lambda x, axis=-1: [sumexp.softmax(x, axis)],
    "LogSoftmax": lambda x, axis=-1: [sumexp.log_softmax(x, axis)],
    "SoftmaxCrossEntropyLoss": cross_entropy,
    "ReduceLogSumExp": logsumexp,
    "MatMul": lambda a, b: [sumexp.matmul(a, b)],
    "Transpose": lambda x, perm=None: [
        torch.from_dlpack(sumexp.contiguous(sumexp.from_dlpack(x).transpose(perm or range(x.dim())[::-1])))
    ],
    "Expand": expand,
    **{operator: fold(name) for operator, name in BINARY.items()},
}


def collect():
    """Importing a module of ONNX's adds its cases. Importing them all takes minutes."""
    wanted = {re.sub("or(?=equal)|loss", "", operator.lower()) for operator in OPERATORS}
    for module in pkgutil.iter_modules(node_tests.__path__):
        if re.sub("_or(?=_equal)|_loss|_", "", module.name) in wanted:
            with np.errstate(all="ignore"):
                importlib.import_module(f"{node_tests.__name__}.{module.name}")
    # The "expanded" twins have the same data, with the operator spelt out in others.
    return [case for case in node_tests._NodeTestCases if "_expanded" not in case.name]


CASES = collect()


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(OPERATORS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case, device):
    (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    if any(np.asarray(each).dtype.kind not in "biuf" for each in inputs):
        pytest.skip("sumexp has no strings")
    if node.op_type == "Div" and inputs[0].dtype.kind != "f":
        pytest.skip("ONNX's integer division truncates, where sumexp's and NumPy's is true division")
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    results = OPERATORS[node.op_type](*(torch.tensor(each, device=device) for each in inputs), **attributes)
    for result, expected in zip(results, outputs, strict=False):
        result = result.cpu().numpy()
        if node.op_type == "Pow":  # ONNX keeps the base's type, where NumPy promotes
            result = result.astype(expected.dtype)
        np.testing.assert_allclose(result, expected, rtol=case.rtol, atol=case.atol, strict=True)
