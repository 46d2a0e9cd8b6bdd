"""Converts an ONNX graph to fp16. Its inputs and outputs keep their types.

A tensor's own name stays that of its float32 form. So two neighbours that are kept in fp32 pass
their values unrounded, and a subgraph finds what it reads from outside.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from npu_serving.compiler import onnx_nodes
from npu_serving.compiler.fp16 import shrink_masks, shrink_variances

_HALF = np.finfo(np.float16)
_AS_GOOD_AS_INFINITE = 1e9
_SMALLEST_WEIGHT = 1024
"""A constant with fewer values may be a setting, such as a scale."""
_ONLY_FIRST_INPUT = ("Resize", "Upsample")
_NEVER = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")

InputSlots = dict[str, list[int]]
"""For each node that runs in fp16, which of its inputs are narrowed."""


def types_in(model: ModelProto) -> dict[str, int]:
    """Of each tensor whose type can be inferred."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    return {name: kind for name, kind in types.items() if kind}


def fit_constants(graph: GraphProto) -> None:
    """A huge value used as infinity stays finite, and an epsilon stays above zero."""
    shrink_variances(graph)
    shrink_masks(graph)
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and math.prod(tensor.dims) == 1:
            value = numpy_helper.to_array(tensor)
            size = abs(value.item())
            if 0 < size < float(_HALF.smallest_subnormal):
                value = np.sign(value) * np.float32(_HALF.smallest_subnormal)
            elif _AS_GOOD_AS_INFINITE <= size < math.inf:
                value = np.sign(value) * np.float32(_HALF.max)
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(value), tensor.name))


def choose(model: ModelProto, types: Mapping[str, int], kept: Collection[str]) -> InputSlots:
    """Arithmetic on shapes stays in fp32 too, since fp16 cannot count past 2048."""
    graph = model.graph
    opset = onnx_nodes.opset_of(model)
    large = {each.name for each in graph.initializer if math.prod(each.dims) >= _SMALLEST_WEIGHT}
    large |= {value.name for value in graph.input}
    chosen = {}
    for node in graph.node:
        if large.isdisjoint(onnx_nodes.inputs_of(node)):
            continue
        if node.op_type not in ("Shape", "Size"):
            large.update(filter(None, node.output))
        if node.name not in kept and (slots := _narrowable(node, opset, types)):
            chosen[node.name] = slots
    return chosen


def narrow(graph: GraphProto, types: Mapping[str, int], chosen: InputSlots) -> None:
    rewriter = _Rewriter(graph)
    for node in graph.node:
        rewriter.add(node, chosen.get(node.name, []), types)
    for output in graph.output:
        rewriter.widen(output.name)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(rewriter.nodes)
    read = {name for node in onnx_nodes.all_nodes(graph) for name in node.input}
    read |= {output.name for output in graph.output}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in read:
            del graph.initializer[index]


def _narrowable(node: NodeProto, opset: int, types: Mapping[str, int]) -> list[int]:
    is_plain = not (node.domain or onnx_nodes.subgraphs(node))
    is_typed = all(name in types for name in (*node.input, *node.output) if name)
    if not (is_plain and is_typed and onnx.defs.has(node.op_type)) or node.op_type in _NEVER:
        return []
    schema = onnx.defs.get_schema(node.op_type, opset)
    may_be_half = {
        each.type_param_str
        for each in schema.type_constraints
        if "tensor(float16)" in each.allowed_type_strs
    }
    inputs, outputs = (
        {
            slot: formal[min(slot, len(formal) - 1)].type_str
            for slot, name in enumerate(names)
            if types.get(name) == TensorProto.FLOAT
        }
        for names, formal in ((node.input, schema.inputs), (node.output, schema.outputs))
    )
    slots = [slot for slot, kind in inputs.items() if kind in may_be_half]
    slots = slots[: 1 if node.op_type in _ONLY_FIRST_INPUT else None]
    outputs_follow = set(outputs.values()) <= {inputs[slot] for slot in slots}
    return slots if outputs_follow else []


class _Rewriter:
    def __init__(self, graph: GraphProto) -> None:
        self.nodes: list[NodeProto] = []
        self._graph = graph
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._halves: set[str] = set()
        self._only_half: set[str] = set()

    def add(self, original: NodeProto, slots: list[int], types: Mapping[str, int]) -> None:
        node = NodeProto()
        node.CopyFrom(original)
        for slot in slots:
            node.input[slot] = self._narrowed(node.input[slot])
        for name in onnx_nodes.inputs_of(node):
            self.widen(name)
        for slot, name in enumerate(node.output):
            if slots and types.get(name) == TensorProto.FLOAT:
                node.output[slot] = _half(name)
                self._halves.add(name)
                self._only_half.add(name)
        self.nodes.append(node)

    def widen(self, name: str) -> None:
        if name in self._only_half:
            self._only_half.remove(name)
            self._cast(_half(name), name, TensorProto.FLOAT)

    def _narrowed(self, name: str) -> str:
        if name in self._halves:
            return _half(name)
        self._halves.add(name)
        if name in self._weights:
            with np.errstate(over="ignore"):  # The check will show whether it matters.
                values = numpy_helper.to_array(self._weights[name]).astype(np.float16)
            self._graph.initializer.append(numpy_helper.from_array(values, _half(name)))
        else:
            self._cast(name, _half(name), TensorProto.FLOAT16)
        return _half(name)

    def _cast(self, source: str, target: str, kind: int) -> None:
        self.nodes.append(helper.make_node("Cast", [source], [target], f"{target}/cast", to=kind))


def _half(name: str) -> str:
    return f"{name}/fp16"
