"""Simulates fp16 on the CPU by rounding at each node, and shrinks constants to fit in fp16.

A card sums in more bits than this within a node, as ONNX Runtime does here. It also fuses nodes,
which this does not, so a card's own error is usually a little smaller.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from npu_serving.compiler.onnx_nodes import set_nodes
from npu_serving.core.errors import bad_setup
from npu_serving.core.tensors import Array
from npu_serving.core.yaml_file import did_you_mean

_ONLY_FIRST_INPUT = ("Resize", "Upsample", "QuantizeLinear", "DequantizeLinear")
"""Their other inputs are settings."""


_LARGEST_VARIANCE = 16384
_DEFAULT_EPSILON = 1e-5
_MASKED = -30000.0


def name_nodes(graph: Any) -> None:
    """So that each has a name of its own, the same every time, that a line of text can hold."""
    taken = {""}
    for index, node in enumerate(graph.node):
        if node.name in taken or not node.name.isprintable() or node.name != node.name.strip():
            node.name = f"{node.op_type}_at_{index}"
        taken.add(node.name)


def check_nodes(graph: Any, names: Collection[str]) -> None:
    known = [node.name for node in graph.node]
    for name in sorted(set(names).difference(known)):
        raise bad_setup(f"keep_fp32 names {name!r}, which is no node{did_you_mean(name, known)}")


def round_to_half(graph: Any, floats: Collection[str], kept: Collection[str]) -> None:
    """`floats` are the float32 tensors. The nodes in `kept` round nothing."""
    nodes, rounded = [], dict[str, str]()

    def round_trip(source: str, target: str) -> None:
        nodes.append(helper.make_node("Cast", [source], [f"{target}/16"], to=TensorProto.FLOAT16))
        nodes.append(helper.make_node("Cast", [f"{target}/16"], [target], to=TensorProto.FLOAT))
        rounded[source] = rounded[target] = target

    for node in graph.node:
        if node.name in kept or node.op_type == "Constant":
            nodes.append(node)
            continue
        for slot, name in enumerate(node.input[: 1 if node.op_type in _ONLY_FIRST_INPUT else None]):
            if name in floats and name not in rounded:
                round_trip(name, f"{name}/rounded")
            node.input[slot] = rounded.get(name, name)
        nodes.append(node)
        for slot, name in enumerate(node.output):
            if name in floats:
                node.output[slot] = f"{name}/exact"
                round_trip(node.output[slot], name)
    set_nodes(graph, nodes)


def shrink_variances(graph: Any) -> None:
    """With a variance past float16, as one of PP-OCRv4's is, a layer gives only its bias.

    It uses no more than scale / sqrt(variance + epsilon), so both can shrink together.
    """
    constants = _constants(graph)
    for index, node in enumerate(graph.node):
        is_inference = node.op_type == "BatchNormalization" and len(node.output) == 1
        tensors = [constants.get(name) for name in node.input[1::3]] if is_inference else [None]
        if any(tensor is None or tensor.external_data for tensor in tensors):
            continue
        scale, variance = (numpy_helper.to_array(tensor) for tensor in tensors if tensor)
        if variance.max(initial=0) <= _LARGEST_VARIANCE:
            continue
        epsilon = next((a.f for a in node.attribute if a.name == "epsilon"), _DEFAULT_EPSILON)
        shrunk = np.minimum(variance, _LARGEST_VARIANCE)
        factor = np.sqrt((shrunk.astype(float) + epsilon) / (variance.astype(float) + epsilon))
        _replace_input(graph, index, 1, (scale * factor).astype(scale.dtype))
        _replace_input(graph, index, 4, shrunk)


def shrink_masks(graph: Any) -> None:
    """Transformers mask a score by adding (1 - mask) times float32's lowest value.

    In float16 that is 0 times infinity wherever nothing is masked. Softmax needs far less.
    """
    constants = _constants(graph)
    if not any(node.op_type == "Softmax" for node in graph.node):
        return
    for index, node in enumerate(graph.node):
        for slot, name in enumerate(node.input if node.op_type == "Mul" else ()):
            tensor = constants.get(name)
            if tensor is None or tensor.external_data or np.prod(tensor.dims) != 1:
                continue
            value = numpy_helper.to_array(tensor)
            if value.dtype == np.float32 and value.item() <= -1e9:
                _replace_input(graph, index, slot, np.full_like(value, _MASKED))


def _replace_input(graph: Any, index: int, slot: int, values: Array) -> None:
    """Under a new name, since another node may read the old one."""
    graph.node[index].input[slot] = name = f"npu_serving_shrunk_{index}_{slot}"
    graph.initializer.append(numpy_helper.from_array(values, name))


def _constants(graph: Any) -> dict[str, Any]:
    return {tensor.name: tensor for tensor in graph.initializer} | {
        node.output[0]: node.attribute[0].t
        for node in graph.node
        if node.op_type == "Constant" and node.attribute[0].HasField("t")
    }
