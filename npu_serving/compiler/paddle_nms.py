"""Writes Paddle's two kinds of non-maximum suppression (NMS) in ONNX operators.

paddle2onnx has no `matrix_nms`. Its `multiclass_nms3` takes one image, gives another meaning to
`nms_top_k`, and orders the boxes differently. These give Paddle's rows in Paddle's order.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from npu_serving.compiler.onnx_nodes import NodeBuilder
from npu_serving.compiler.preparation.facts import CannotRewrite
from npu_serving.core.tensors import Array
from npu_serving.formats.program import OperatorNode

Settings = Mapping[str, Any]
Select = Callable[[NodeBuilder, Settings, str, str], Sequence[str]]
"""From one image's boxes [M, 4] and scores [C, M] to the class, box and score of each result."""

_NO_LIMIT = 2**31 - 1
_FLOAT, _INT32, _INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64


def nms(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    """The outputs are rows of [class, score, x1, y1, x2, y2], their indices, and their counts."""
    operands = (*node.operands("BBoxes", 0), *node.operands("Scores", 1))
    settings, select = node.attributes, _SELECT[node.kind]
    if settings.get("nms_eta", 1) < 1:
        raise CannotRewrite("has an nms_eta below 1")
    if any(each.dtype != np.float32 or len(each.shape) != 3 for each in operands):
        raise CannotRewrite("has inputs that are not float32 with three axes")
    boxes, scores = (each.name for each in operands)

    def one_image(graph: NodeBuilder, image: str) -> list[str]:
        own_boxes, own_scores = (graph.op("Gather", each, image) for each in (boxes, scores))
        own_scores = _without_background(graph, settings, own_scores)
        # Few boxes have any score above the threshold, and the rest need not be sorted.
        best = graph.op("ReduceMax", own_scores, axes=[0], keepdims=0)
        likely = _positions(graph, graph.op("Greater", best, settings["score_threshold"]))
        own_boxes = graph.op("Gather", own_boxes, likely)
        own_scores = graph.op("Gather", own_scores, likely, axis=1)
        classes, positions, values = select(graph, settings, own_boxes, own_scores)
        columns = [_column(graph, each) for each in (graph.op("Cast", classes, to=_FLOAT), values)]
        rows = graph.op("Concat", *columns, graph.op("Gather", own_boxes, positions), axis=1)
        first = graph.op("Mul", image, graph.size(boxes, 1))
        indices = _column(graph, graph.op("Add", first, graph.op("Gather", likely, positions)))
        return [rows, *(graph.op("Cast", n, to=_INT32) for n in (indices, graph.size(rows, 0)))]

    empty = [np.zeros((0, 6), np.float32), np.zeros((0, 1), np.int32), np.zeros(0, np.int32)]
    return _joined(graph, graph.size(boxes, 0), one_image, empty)


def _without_background(graph: NodeBuilder, settings: Settings, scores: str) -> str:
    if settings["background_label"] < 0:
        return scores
    classes = graph.op("Range", 0, graph.op("Squeeze", graph.size(scores, 0)), 1)
    is_background = graph.op("Equal", _column(graph, classes), settings["background_label"])
    return graph.op("Where", is_background, -np.inf, scores)


def _greedy(graph: NodeBuilder, settings: Settings, boxes: str, scores: str) -> list[str]:
    """Results come class by class."""
    if settings["nms_top_k"] >= 0:
        values, positions = _highest(graph, scores, settings["nms_top_k"])
        nothing = graph.op("Expand", -np.inf, graph.op("Shape", scores))
        scores = graph.op("ScatterElements", nothing, positions, values, axis=1)
    low, high = graph.many("Split", 2, boxes, split=[2, 2], axis=1)
    # ONNX would turn a box round where its corners are swapped. To Paddle it is empty.
    high = graph.op("Where", graph.op("Less", high, low), low, _end(graph, settings, high))
    corners = graph.op("Concat", low, high, axis=1)
    found = graph.op(
        "NonMaxSuppression",
        *(graph.op("Unsqueeze", each, axes=[0]) for each in (corners, scores)),
        *([_NO_LIMIT], [settings["nms_threshold"]], [settings["score_threshold"]]),
    )
    classes, positions = (graph.op("Gather", found, column, axis=1) for column in (1, 2))
    flat = graph.op("Add", graph.op("Mul", classes, graph.size(scores, 1)), positions)
    values = graph.op("Gather", graph.op("Reshape", scores, [-1]), flat)
    _, kept = _highest(graph, values, settings["keep_top_k"])
    in_order, _ = graph.many("TopK", 2, kept, graph.size(kept, 0), largest=0)
    return [graph.op("Gather", each, in_order) for each in (classes, positions, values)]


def _matrix(graph: NodeBuilder, settings: Settings, boxes: str, scores: str) -> list[str]:
    """Each score falls by its box's overlap with better boxes. Results come best first."""
    passes = graph.op("Greater", scores, settings["score_threshold"])
    counts = graph.op("ReduceSum", graph.op("Cast", passes, to=_INT64), axes=[1], keepdims=0)
    present = _positions(graph, graph.op("Greater", counts, 0))

    def one_class(graph: NodeBuilder, number: str) -> list[str]:
        label = graph.op("Gather", present, number)
        positions = _positions(graph, graph.op("Gather", passes, label))
        own = graph.op("Gather", graph.op("Gather", scores, label), positions)
        values, order = _highest(graph, own, settings["nms_top_k"])
        positions = graph.op("Gather", positions, order)
        decay = _decay(graph, settings, graph.op("Gather", boxes, positions))
        values = graph.op("Mul", values, decay)
        kept = _positions(graph, graph.op("Greater", values, settings["post_threshold"]))
        labels = graph.op("Expand", label, graph.size(kept, 0))
        return [labels, *(graph.op("Gather", each, kept) for each in (positions, values))]

    empty = [np.zeros(0, kind) for kind in (np.int64, np.int64, np.float32)]
    found = _joined(graph, graph.size(present, 0), one_class, empty)
    _, kept = _highest(graph, found[2], settings["keep_top_k"])
    return [graph.op("Gather", each, kept) for each in found]


def _decay(graph: NodeBuilder, settings: Settings, boxes: str) -> str:
    """The factor for each box's score. The boxes are sorted, best first."""
    ranks = graph.op("Range", 0, graph.op("Squeeze", graph.size(boxes, 0)), 1)
    is_better = graph.op("Less", ranks, _column(graph, ranks))
    overlaps = _overlaps(graph, settings, boxes)
    # A NaN, which two empty boxes give, fails each comparison and so changes nothing.
    overlaps = graph.op("Where", is_better, overlaps, 0.0)
    positive = graph.op("Where", graph.op("Greater", overlaps, 0.0), overlaps, 0.0)
    worst = graph.op("ReduceMax", positive, axes=[1], keepdims=0)
    if settings["use_gaussian"]:
        squares = (graph.op("Mul", each, each) for each in (worst, overlaps))
        exponent = graph.op("Mul", graph.op("Sub", *squares), settings["gaussian_sigma"])
        decay = graph.op("Exp", exponent)
    else:
        decay = graph.op("Div", *(graph.op("Sub", 1.0, each) for each in (overlaps, worst)))
    decay = graph.op("Where", graph.op("And", is_better, graph.op("Less", decay, 1.0)), decay, 1.0)
    return graph.op("ReduceMin", decay, axes=[1], keepdims=0)


def _overlaps(graph: NodeBuilder, settings: Settings, boxes: str) -> str:
    """Intersection over union, for each pair."""
    x1, y1, x2, y2 = (graph.op("Gather", boxes, column, axis=1) for column in range(4))
    shared, own = [], []
    for low, high in ((x1, x2), (y1, y2)):
        start, stop = graph.op("Max", low, _column(graph, low)), _column(graph, high)
        length = graph.op("Sub", graph.op("Min", high, stop), start)
        is_past = graph.op("Greater", low, stop)
        is_apart = graph.op("Or", is_past, graph.op("Transpose", is_past))
        shared.append(graph.op("Where", is_apart, 0.0, _end(graph, settings, length)))
        side = _end(graph, settings, graph.op("Sub", high, low))
        own.append(graph.op("Where", graph.op("Less", high, low), 0.0, side))
    both, areas = graph.op("Mul", *shared), graph.op("Mul", *own)
    either = graph.op("Sub", graph.op("Add", areas, _column(graph, areas)), both)
    return graph.op("Div", both, either)


def _end(graph: NodeBuilder, settings: Settings, value: str) -> str:
    """A box that is measured in pixels includes its last row and column."""
    return value if settings["normalized"] else graph.op("Add", value, 1.0)


def _highest(graph: NodeBuilder, values: str, most: int) -> list[str]:
    """Along the last axis, sorted, with their positions. A negative `most` is no limit."""
    count = graph.op("Min", graph.size(values, -1), [most if most >= 0 else _NO_LIMIT])
    return graph.many("TopK", 2, values, count)


def _positions(graph: NodeBuilder, flags: str) -> str:
    return graph.op("Squeeze", graph.op("NonZero", flags), axes=[0])


def _column(graph: NodeBuilder, values: str) -> str:
    return graph.op("Unsqueeze", values, axes=[1])


def _joined(
    graph: NodeBuilder,
    count: str,
    step: Callable[[NodeBuilder, str], Sequence[str]],
    empty: Sequence[Array],
) -> list[str]:
    """A Loop that runs `step` for each number below `count`, and joins the rows of its results."""
    body = NodeBuilder(f"{graph.prefix}/loop_{len(graph.nodes)}", graph.opset)
    number, going, *so_far = (f"{body.prefix}/input_{n}" for n in range(len(empty) + 2))
    pairs = zip(so_far, step(body, number), strict=True)
    results = [body.op("Identity", going), *(body.op("Concat", *pair, axis=0) for pair in pairs)]

    def described(names: Sequence[str]) -> list[ValueInfoProto]:
        kinds = [TensorProto.BOOL, *(helper.np_dtype_to_tensor_dtype(e.dtype) for e in empty)]
        shapes = [[], *([None, *each.shape[1:]] for each in empty)]
        return list(map(helper.make_tensor_value_info, names, kinds, shapes))

    inputs = [helper.make_tensor_value_info(number, _INT64, []), *described([going, *so_far])]
    loop = helper.make_graph(body.nodes, body.prefix, inputs, described(results))
    return graph.many("Loop", len(empty), graph.op("Squeeze", count), True, *empty, body=loop)


_SELECT: dict[str, Select] = {"multiclass_nms3": _greedy, "matrix_nms": _matrix}
