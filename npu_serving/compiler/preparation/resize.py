"""Rewrites Resize, of which `atc` reads only `mode` and `coordinate_transformation_mode`.

What a card cannot be told is written out: as a Gather for each axis in the nearest mode, and as a
product with a matrix of weights in the others.
"""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from npu_serving.compiler.onnx_nodes import NodeBuilder, attributes_of
from npu_serving.compiler.preparation.facts import CannotRewrite, GraphFacts
from npu_serving.core.onnxruntime_import import import_onnxruntime
from npu_serving.core.tensors import OPEN, Array

_DEFAULTS = {
    "antialias": 0,
    "coordinate_transformation_mode": "half_pixel",
    "cubic_coeff_a": -0.75,
    "exclude_outside": 0,
    "keep_aspect_ratio_policy": "stretch",
    "mode": "nearest",
    "nearest_mode": "round_prefer_floor",
}
_CARDS_ROUNDING = {
    "align_corners": "round_prefer_ceil",
    "asymmetric": "floor",
    "half_pixel": "round_prefer_ceil",
    "pytorch_half_pixel": "round_prefer_ceil",
}
"""The nearest mode becomes TensorFlow's ResizeNearestNeighbor, which rounds like this."""


def rewrite_resize(node: NodeProto, facts: GraphFacts, graph: NodeBuilder) -> list[str] | None:
    settings = _DEFAULTS | attributes_of(node)
    coordinates = settings["coordinate_transformation_mode"]
    for name, value in settings.items():
        if value in ("tf_crop_and_resize", "not_larger", "not_smaller"):
            raise CannotRewrite(f"has {name}={value}, which atc would ignore")
    if "axes" in settings:
        return [_for_all_axes(node, facts, graph)]
    if settings["mode"] == "nearest":
        if _card_picks_the_same(node, facts, settings):
            return None
        return [_gathered(node, facts, graph, settings)]
    names = ["antialias", *(["cubic_coeff_a", "exclude_outside"] * (settings["mode"] == "cubic"))]
    if coordinates in _CARDS_ROUNDING and all(settings[name] == _DEFAULTS[name] for name in names):
        return None
    return [_multiplied(node, facts, graph)]


def _for_all_axes(node: NodeProto, facts: GraphFacts, graph: NodeBuilder) -> str:
    settings, source, rank = attributes_of(node), node.input[0], facts.rank(node.input[0])
    axes = [axis % rank for axis in settings.pop("axes")]
    order = [rank + axes.index(axis) if axis in axes else axis for axis in range(rank)]
    has_sizes = any(node.input[3:])
    unchanged = graph.op("Shape", source) if has_sizes else [1.0] * rank
    both = graph.op("Concat", unchanged, node.input[2 + has_sizes], axis=0)
    whole = graph.op("Gather", both, order)
    return graph.op("Resize", source, *[""] * (1 + has_sizes), whole, **settings)


def _scales(node: NodeProto, facts: GraphFacts) -> Array | None:
    """None if the node has sizes instead."""
    if any(node.input[3:]):
        return None
    if (scales := facts.value(node.input[2])) is None:
        raise CannotRewrite("has computed scales, and attributes that atc would ignore")
    return scales


def _card_picks_the_same(node: NodeProto, facts: GraphFacts, settings: dict[str, Any]) -> bool:
    coordinates, rounding = settings["coordinate_transformation_mode"], settings["nearest_mode"]
    scales = None if any(node.input[3:]) else facts.value(node.input[2])
    is_whole = scales is not None and not np.any(scales % 1)
    if is_whole and coordinates == "half_pixel" and rounding == "round_prefer_floor":
        rounding = "round_prefer_ceil"  # With whole factors there is never a tie.
    # The card goes by the ratio of the sizes, which a fractional scale need not equal.
    has_same_ratio = is_whole or scales is None or coordinates == "align_corners"
    is_image = facts.shape(node.input[0]) is None or facts.rank(node.input[0]) == 4
    return is_image and has_same_ratio and _CARDS_ROUNDING.get(coordinates) == rounding


def _resized_axes(node: NodeProto, facts: GraphFacts) -> list[int]:
    scales, source = _scales(node, facts), node.input[0]
    if scales is not None:
        return [axis for axis, scale in enumerate(scales) if scale != 1]
    axes = range(facts.rank(source))
    return [axis for axis in axes if not facts.has_same_size(source, node.output[0], axis)]


def _gathered(
    node: NodeProto, facts: GraphFacts, graph: NodeBuilder, settings: dict[str, Any]
) -> str:
    values = node.input[0]
    for axis in _resized_axes(node, facts):
        positions = _resized(node, facts, axis, lambda size: np.arange(size)[None])
        if positions is not None:
            index = graph.constant(positions[0].astype(np.int64))
        else:
            index = _computed_index(node, _scales(node, facts), graph, axis, settings)
        values = graph.op("Gather", values, index, axis=axis)
    return values


def _computed_index(
    node: NodeProto, scales: Array | None, graph: NodeBuilder, axis: int, settings: dict[str, Any]
) -> str:
    """For an axis of open size. It is worked out in whole numbers, which fp16 never rounds."""
    old = graph.size(node.input[0], axis)
    if scales is None:
        new = graph.op("Gather", node.input[3], [axis])
        ratio = (new, old)
    else:
        scale = Fraction(float(scales[axis])).limit_denominator(1000)
        ratio = (graph.constant([scale.numerator]), graph.constant([scale.denominator]))
        new = graph.op("Div", graph.op("Mul", old, ratio[0]), ratio[1])
    position = _position(graph, settings["coordinate_transformation_mode"], old, new, *ratio)
    index = _rounded(graph, settings["nearest_mode"], *position)
    return _larger(graph, _smaller(graph, index, graph.op("Sub", old, 1)), 0)


def _smaller(graph: NodeBuilder, first: str, second: str | int) -> str:
    """Min and Max take integers only from opset 12."""
    return graph.op("Where", graph.op("Less", first, second), first, second)


def _larger(graph: NodeBuilder, first: str, second: int) -> str:
    return graph.op("Where", graph.op("Less", first, second), second, first)


def _position(graph: NodeBuilder, mode: str, old: str, new: str, up: str, down: str) -> list[str]:
    """Where each output element lies in the input, as a numerator and a denominator."""
    index = graph.op("Range", 0, graph.op("Squeeze", new, axes=[0]), 1)
    if mode == "asymmetric":
        return [graph.op("Mul", index, down), up]
    if mode == "align_corners":
        steps = _larger(graph, graph.op("Sub", new, 1), 1)
        return [graph.op("Mul", index, graph.op("Sub", old, 1)), steps]
    if mode not in ("half_pixel", "pytorch_half_pixel"):
        raise CannotRewrite(f"has coordinate_transformation_mode={mode}, which atc lacks")
    centre = graph.op("Mul", graph.op("Add", graph.op("Mul", index, 2), 1), down)
    position = graph.op("Sub", centre, up)
    if mode == "pytorch_half_pixel":  # A lone output element is the first input element.
        position = graph.op("Mul", position, _smaller(graph, graph.op("Sub", new, 1), 1))
    return [position, graph.op("Mul", up, 2)]


def _rounded(graph: NodeBuilder, mode: str, top: str, bottom: str) -> str:
    if mode.startswith("round"):
        top, bottom = graph.op("Add", graph.op("Mul", top, 2), bottom), graph.op("Mul", bottom, 2)
    if mode == "ceil":
        top = graph.op("Add", top, bottom)
    if mode in ("ceil", "round_prefer_floor"):
        top = graph.op("Sub", top, 1)
    return graph.op("Div", top, bottom)


def _multiplied(node: NodeProto, facts: GraphFacts, graph: NodeBuilder) -> str:
    values = node.input[0]
    for axis in _resized_axes(node, facts):
        if (weights := _resized(node, facts, axis, np.eye)) is None:
            raise CannotRewrite("has attributes that atc would ignore, on an axis of open size")
        order = [*range(facts.rank(node.input[0]))]
        order[axis], order[-1] = order[-1], axis
        turned = graph.op("Transpose", values, perm=order)
        product = graph.op("MatMul", turned, weights.astype(facts.dtype(node.input[0])))
        values = graph.op("Transpose", product, perm=order)
    return values


def _resized(
    node: NodeProto, facts: GraphFacts, axis: int, make: Callable[[int], Array]
) -> Array | None:
    """What ONNX Runtime's Resize makes of some rows along one axis. None if its size is open."""
    old, new = facts.size(node.input[0], axis), facts.size(node.output[0], axis)
    if OPEN in (old, new):
        return None
    rows, scales = make(old).astype(np.float32), _scales(node, facts)
    target = ("", "", [len(rows), new]) if scales is None else ("", [1.0, float(scales[axis])])
    onnxruntime, graph = import_onnxruntime(), NodeBuilder("", max(facts.opset, 13))
    result = graph.op("Resize", rows, *target, **attributes_of(node))
    output = helper.make_tensor_value_info(result, TensorProto.FLOAT, None)
    model = helper.make_model(
        helper.make_graph(graph.nodes, "weights", [], [output]),
        opset_imports=[helper.make_opsetid("", graph.opset)],
        ir_version=8,
    )
    return np.asarray(onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})[0])
