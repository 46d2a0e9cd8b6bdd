"""Rewrites the nodes that `atc` would misread, since its parser drops one of their attributes.

A rule gives the values of the node's outputs, or None if the node is right as it is. What each
plug-in reads is in its `*_onnx_plugin.cpp`, in the repositories that `opsets.py` names.
"""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import NodeProto, TensorProto

from npu_serving.compiler.onnx_nodes import REDUCTIONS, NodeBuilder, attributes_of
from npu_serving.compiler.preparation.deformable import rewrite_deformable_convolution
from npu_serving.compiler.preparation.facts import CannotRewrite, GraphFacts
from npu_serving.compiler.preparation.recurrent import rewrite_recurrent
from npu_serving.compiler.preparation.resize import rewrite_resize
from npu_serving.core.tensors import OPEN

Rule = Callable[[NodeProto, GraphFacts, NodeBuilder], Sequence[str] | None]

_NO_END = 2**31 - 1
_ONLY_VALUES: dict[str, dict[str, object]] = {
    "LpPool": {"ceil_mode": 0, "dilations": 1},
    "MaxPool": {"storage_order": 0},
    "RoiAlign": {"mode": "avg"},
    "Unique": {"axis": None},
}
"""Attributes that the parser drops and that no rule replaces, each with the value that it gets."""
_PLAIN_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")


def check_attributes(node: NodeProto) -> None:
    settings = attributes_of(node)
    for name, only in _ONLY_VALUES.get(node.op_type, {}).items():
        if np.any(np.asarray(settings.get(name, only), object) != only):
            raise CannotRewrite(f"has {name}={settings[name]}, which atc would ignore")
    if node.op_type == "MaxPool" and any(node.output[1:]):
        raise CannotRewrite("gives indices, which atc lacks")
    if node.op_type == "Einsum" and len(node.input) != 2:
        raise CannotRewrite("does not have the two inputs that atc takes")


def _shape(node: NodeProto, facts: GraphFacts, graph: NodeBuilder) -> list[str] | None:
    if not (part := attributes_of(node)):
        return None
    whole = graph.op("Shape", node.input[0])
    return [graph.op("Slice", whole, [part.get("start", 0)], [part.get("end", _NO_END)])]


def _cast_like(node: NodeProto, facts: GraphFacts, graph: NodeBuilder) -> list[str] | None:
    """Only some toolkits have a parser for it, and function bodies are full of it."""
    kind = facts.element_type(node.input[1])
    return [graph.op("Cast", node.input[0], to=kind)] if kind else None


def _mod(node: NodeProto, facts: GraphFacts, graph: NodeBuilder) -> list[str] | None:
    """A card's remainder always has the dividend's sign. ONNX's default has the divisor's."""
    if attributes_of(node).get("fmod") or facts.dtype(node.input[1]).kind == "u":
        return None
    divisor, zero = node.input[1], np.zeros((), facts.dtype(node.input[1]))
    rest = graph.op("Mod", *node.input, fmod=1)
    signs_differ = graph.op("Xor", graph.op("Less", rest, zero), graph.op("Less", divisor, zero))
    is_off = graph.op("And", signs_differ, graph.op("Not", graph.op("Equal", rest, zero)))
    return [graph.op("Where", is_off, graph.op("Add", rest, divisor), rest)]


def _reduce(node: NodeProto, facts: GraphFacts, graph: NodeBuilder) -> list[str] | None:
    """With no axes, a card ignores `noop_with_empty_axes`, and its ReduceMin reduces nothing."""
    settings = attributes_of(node)
    if facts.element_type(node.input[0]) == TensorProto.BOOL:  # `any` and `all`, from opset 20.
        numbers = graph.op("Cast", node.input[0], to=TensorProto.INT32)
        reduced = graph.op(node.op_type, numbers, *node.input[1:], **settings)
        return [graph.op("Cast", reduced, to=TensorProto.BOOL)]
    if settings.get("axes") or (any(node.input[1:]) and facts.shape(node.input[1]) != (0,)):
        return None
    if settings.get("noop_with_empty_axes"):
        if node.op_type not in _PLAIN_REDUCTIONS:
            raise CannotRewrite("has noop_with_empty_axes=1, which atc would ignore")
        return [node.input[0]]
    if node.op_type != "ReduceMin" or not (axes := list(range(facts.rank(node.input[0])))):
        return None
    return [graph.op("ReduceMin", node.input[0], axes=axes, keepdims=settings.get("keepdims", 1))]


def _split(node: NodeProto, facts: GraphFacts, graph: NodeBuilder) -> list[str] | None:
    """With `num_outputs` the last part may be smaller, and a card makes only equal parts."""
    settings = attributes_of(node)
    axis, count = settings.get("axis", 0), settings.get("num_outputs")
    if not count or ((size := facts.size(node.input[0], axis)) != OPEN and size % count == 0):
        return None
    total = graph.size(node.input[0], axis)
    step = graph.op("Div", graph.op("Add", total, [count - 1]), [count])
    last = graph.op("Sub", total, graph.op("Mul", step, [count - 1]))
    sizes = graph.op("Concat", *[step] * (count - 1), last, axis=0)
    return graph.many("Split", count, node.input[0], sizes, axis=axis)


def _average_pool(node: NodeProto, facts: GraphFacts, graph: NodeBuilder) -> list[str] | None:
    """A card reads SAME_LOWER as SAME_UPPER, and so would put an odd pad at the other end."""
    settings = attributes_of(node)
    if settings.pop("auto_pad", None) != "SAME_LOWER":
        return None
    totals, kernel = [], settings["kernel_shape"]
    for axis, stride in enumerate(settings.get("strides", [1] * len(kernel))):
        if (size := facts.size(node.input[0], axis + 2)) == OPEN and stride > 1:
            raise CannotRewrite("has auto_pad=SAME_LOWER and a stride, on an axis of open size")
        totals.append(max(kernel[axis] - (size % stride or stride), 0))
    pads = [*(total - total // 2 for total in totals), *(total // 2 for total in totals)]
    return [graph.op("AveragePool", node.input[0], **settings, pads=pads)]


def _hardmax(node: NodeProto, facts: GraphFacts, graph: NodeBuilder) -> list[str] | None:
    """It has no kernel of its own, and compiles in only one precision mode."""
    source, is_flat = node.input[0], facts.opset < 13
    axis = attributes_of(node).get("axis", 1 if is_flat else -1)
    values = graph.op("Flatten", source, axis=axis) if is_flat else source
    axis, rank = (1, 2) if is_flat else (axis % facts.rank(source), facts.rank(source))
    positions = graph.op("Range", 0, graph.op("Squeeze", graph.size(values, axis), axes=[0]), 1)
    positions = graph.op("Reshape", positions, [-1] + [1] * (rank - axis - 1))
    is_first = graph.op("Equal", positions, graph.op("ArgMax", values, axis=axis))
    ones = graph.op("Cast", is_first, to=facts.element_type(source) or TensorProto.FLOAT)
    return [graph.op("Reshape", ones, graph.op("Shape", source))]


RULES: dict[str, Rule] = {
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), rewrite_recurrent),
    "AveragePool": _average_pool,
    "CastLike": _cast_like,
    "DeformConv": rewrite_deformable_convolution,
    "Hardmax": _hardmax,
    "Mod": _mod,
    "Resize": rewrite_resize,
    "Shape": _shape,
    "Split": _split,
}
