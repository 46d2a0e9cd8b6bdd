"""Reads the facts of an ONNX model that need none of its weights' values."""

import math
import re
from collections.abc import Iterator

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from npu_serving.compiler import onnx_nodes
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import OPEN, Shape
from npu_serving.tools.inspect.description import Weights

STANDARD = "ai.onnx"
_USUAL_NAMES = {"float": "float32", "double": "float64"}
_BOOL_BITS = 8


def opsets(model: ModelProto) -> dict[str, int]:
    """Exporters declare domains that they do not use, and those are left out."""
    used = {STANDARD, *(node.domain for node in all_nodes(model))}
    declared = {opset.domain or STANDARD: opset.version for opset in model.opset_import}
    return {domain: version for domain, version in declared.items() if domain in used}


def is_garbled(model: ModelProto) -> bool:
    """Protobuf gives bytes for text that is not UTF-8. No engine can use such a name."""
    names = [
        *(name for node in all_nodes(model) for name in (node.op_type, node.domain)),
        *(value.name for value in (*model.graph.input, *model.graph.output)),
        *(entry.value for tensor in _tensors(model) for entry in tensor.external_data),
    ]
    return not all(isinstance(name, str) for name in names)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Those of subgraphs and of the model's own functions too."""
    yield from onnx_nodes.all_nodes(model.graph)
    for function in model.functions:
        yield from onnx_nodes.all_nodes(GraphProto(node=function.node))


def label_of(node: NodeProto) -> str:
    """Names are optional, and a graph viewer also finds a node by what it gives."""
    return str(node.name) or f"the one that gives {next(iter(node.output), 'nothing')}"


def nodes_by_operator(model: ModelProto) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for node in all_nodes(model):
        found.setdefault(onnx_nodes.operator_of(node), []).append(label_of(node))
    return found


def axis_names(model: ModelProto) -> dict[str, dict[int, str]]:
    """For each input and output, by position."""
    return {
        value.name: {
            index: str(axis.dim_param)
            for index, axis in enumerate(value.type.tensor_type.shape.dim)
            if axis.dim_param
        }
        for value in (*model.graph.input, *model.graph.output)
    }


def signature_of(graph: GraphProto) -> Signature:
    """Of a graph that we built, in which every shape is given."""

    def spec(value: ValueInfoProto) -> TensorSpec:
        kind = value.type.tensor_type
        shape = tuple(axis.dim_value or OPEN for axis in kind.shape.dim)
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(kind.elem_type))
        return TensorSpec(value.name, dtype, shape)

    return Signature(tuple(map(spec, graph.input)), tuple(map(spec, graph.output)))


def weights_of(model: ModelProto) -> Weights:
    return Weights.of(map(_measured, _tensors(model)))


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    attributes = [attribute for node in all_nodes(model) for attribute in node.attribute]
    for graph in (model.graph, *(each.g for each in attributes if each.HasField("g"))):
        yield from graph.initializer
        yield from (sparse.values for sparse in graph.sparse_initializer)
    yield from (each.t for each in attributes if each.HasField("t"))


def _measured(tensor: TensorProto) -> tuple[str, Shape, int]:
    is_known = tensor.data_type in TensorProto.DataType.values()
    name = TensorProto.DataType.Name(tensor.data_type).lower() if is_known else "undefined"
    name = _USUAL_NAMES.get(name, name)
    # The first number in a type's name is its width, as in int4 and float8e4m3fn.
    width = re.search(r"\d+", name)
    bits = int(width[0]) if width else _BOOL_BITS * (name == "bool")
    return name, tuple(tensor.dims), -(-math.prod(tensor.dims) * bits // 8)
