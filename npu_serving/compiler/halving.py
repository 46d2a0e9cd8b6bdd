"""fp16 worked out on the CPU: each node's inputs and results are rounded, and may overflow.

A card sums in more bits than this within a node, as ONNX Runtime does here. It also fuses nodes,
which this does not, so a card's own error is usually a little smaller.
"""

from collections.abc import Collection
from typing import Any

from onnx import TensorProto, helper

from npu_serving.compiler.onnx_nodes import set_nodes
from npu_serving.core.errors import bad_setup
from npu_serving.core.yaml_file import did_you_mean

_ONLY_FIRST_INPUT = ("Resize", "Upsample", "QuantizeLinear", "DequantizeLinear")
"""Their other inputs are settings."""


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
        for place, name in enumerate(
            node.input[: 1 if node.op_type in _ONLY_FIRST_INPUT else None]
        ):
            if name in floats and name not in rounded:
                round_trip(name, f"{name}/rounded")
            node.input[place] = rounded.get(name, name)
        nodes.append(node)
        for place, name in enumerate(node.output):
            if name in floats:
                node.output[place] = f"{name}/exact"
                round_trip(node.output[place], name)
    set_nodes(graph, nodes)
