"""Judging a graph by the names of its operators."""

from onnx import ModelProto

from npu_serving.compiler.onnx_nodes import operator_of
from npu_serving.tools.inspect import onnx_facts
from npu_serving.tools.inspect.remedies import remedy_for
from npu_serving.tools.inspect.tables import OperatorTable
from npu_serving.tools.inspect.verdict import Obstacle

NAMES_ONLY = "a table knows names only; the compiler may still refuse a type, shape or attribute"


def nodes_by_operator(model: ModelProto) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for node in onnx_facts.all_nodes(model):
        found.setdefault(operator_of(node), []).append(onnx_facts.label_of(node))
    return found


def opset_of(model: ModelProto, table: OperatorTable) -> int:
    return onnx_facts.opsets(model).get(onnx_facts.STANDARD, table.opsets[0])


def obstacles(model: ModelProto, table: OperatorTable) -> list[Obstacle]:
    return [
        Obstacle("the table lacks it", remedy_for(operator), operator, nodes)
        for operator, nodes in nodes_by_operator(model).items()
        if operator not in table.operators
    ]


def doubts(model: ModelProto, table: OperatorTable) -> list[str]:
    if (opset := opset_of(model, table)) in table.opsets:
        return [NAMES_ONLY]
    first, last = table.opsets[0], table.opsets[-1]
    return [f"the table covers opsets {first} to {last}, and the model has {opset}", NAMES_ONLY]
