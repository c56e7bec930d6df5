"""ONNX Runtime's CPU softmax, for the dense cases that it takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from workloads import Case

OPERATORS = {"softmax": "Softmax", "log_softmax": "LogSoftmax"}
DATA_TYPES = {"float32": 1, "float64": 11}


def build(case: Case) -> Callable[..., Any] | None:
    if case.op not in OPERATORS or case.view or case.mask or case.dtype not in DATA_TYPES:
        return None
    import onnxruntime
    from onnx import helper

    x, y = (helper.make_tensor_value_info(name, DATA_TYPES[case.dtype], case.shape) for name in "xy")
    graph = helper.make_graph([helper.make_node(OPERATORS[case.op], ["x"], ["y"], axis=case.axis)], case.name, [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    runner = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda tensor: runner.run(None, {"x": tensor.numpy()})
