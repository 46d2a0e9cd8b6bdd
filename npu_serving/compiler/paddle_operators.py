"""Writes in ONNX the Paddle operators that paddle2onnx lacks or converts wrongly.

Each function returns the names of the operator's results, or nothing where the converter is right.
tests/compiler/sweep runs them, and the converter's own forms, against Paddle.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, helper

from npu_serving.compiler.onnx_nodes import NodeBuilder
from npu_serving.compiler.paddle_nms import nms
from npu_serving.compiler.preparation.deformable import rewrite_deformable_convolution
from npu_serving.compiler.preparation.facts import GraphFacts
from npu_serving.core.tensors import OPEN, Array
from npu_serving.formats.program import OperatorNode, Variable

_CELLS = {
    "LSTM": ("LSTM", [0, 3, 1, 2]),
    "GRU": ("GRU", [1, 0, 2]),
    "RNN_TANH": ("RNN", [0]),
    "RNN_RELU": ("RNN", [0]),
}
"""For each mode, the ONNX operator, and Paddle's gates in the order in which ONNX wants them."""


_RESULTS = {
    "deformable_conv": {"Output": 0},
    "matrix_nms": {"Out": 0, "Index": 1, "RoisNum": 2},
    "multiclass_nms3": {"Out": 0, "Index": 1, "NmsRoisNum": 2},
    "rnn": {"Out": 0, "State": 2},
}
"""The slots of the results, with their positions in PIR, where there is more than `Out`."""
_IGNORED_BY_THE_CONVERTER = 1e-6
"""It drops a bias below this, and a factor this near to 1."""


def rnn(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    """The outputs of the last layer, and then each kind of state for all the layers.

    paddle2onnx ignores the lengths of the sequences, gives only the last layer's state, and has no
    simple RNN.
    """
    op, mode, layers = graph.op, node.attributes["mode"], node.attributes["num_layers"]
    (kind, gates), ways = _CELLS[mode], 1 + node.attributes["is_bidirec"]
    settings = {"hidden_size": node.attributes["hidden_size"]}
    settings |= {"direction": "bidirectional"} if ways == 2 else {}
    settings |= {"linear_before_reset": 1} if mode == "GRU" else {}
    settings |= {"activations": ["Relu"] * ways} if mode == "RNN_RELU" else {}
    first_states = [each.name for each in node.operands("PreState", 1)]
    # The weights of every layer and direction come first, two each, and then the biases.
    stored = [each.name for each in node.operands("WeightList", 2)]
    values, lengths, last_states = node.x.name, "", []
    if given := node.operands("SequenceLength", 3):
        lengths = op("Cast", op("Reshape", given[0].name, [-1]), to=TensorProto.INT32)

    def stacked(start: int) -> str:
        parts = (
            graph.many("Split", len(gates), each, split=[settings["hidden_size"]] * len(gates))
            for each in stored[start : start + 2 * ways : 2]
        )
        ordered = (op("Concat", *(part[gate] for gate in gates), axis=0) for part in parts)
        return op("Concat", *(op("Unsqueeze", each, axes=[0]) for each in ordered), axis=0)

    for layer in range(layers):
        weight, bias = 2 * ways * layer, 2 * ways * (layers + layer)
        biases = op("Concat", stacked(bias), stacked(bias + 1), axis=1)
        first = [op("Slice", s, [ways * layer], [ways * (layer + 1)], [0]) for s in first_states]
        inputs = [values, stacked(weight), stacked(weight + 1), biases, lengths, *first]
        values, *states = graph.many(kind, 1 + len(first), *inputs, **settings)
        values = op("Reshape", op("Transpose", values, perm=[0, 2, 1, 3]), [0, 0, -1])
        last_states.append(states)
    finals = [op("Concat", *each, axis=0) for each in zip(*last_states, strict=True)]
    if lengths:  # An empty sequence keeps its first state, where ONNX Runtime gives zeros.
        is_empty = op("Unsqueeze", op("Equal", lengths, np.int32(0)), axes=[1])
        finals = [op("Where", is_empty, *pair) for pair in zip(first_states, finals, strict=True)]
    return [values, *finals]


def own_nodes(node: OperatorNode, graph: NodeBuilder) -> Sequence[str]:
    return _FORMS[node.kind](node, graph) if node.kind in _FORMS else ()


def results_of(node: OperatorNode) -> list[Variable | None]:
    """In the order of `own_nodes`. None stands for one that the program leaves out."""
    slots = _RESULTS.get(node.kind, {"Out": 0})
    return [each for slot in slots.items() for each in node.results(*slot) or [None]]


def _like(x: Variable, value: Any) -> Array:
    if x.is_integer and x.dtype:
        limits = np.iinfo(x.dtype)
        value = min(max(value, limits.min), limits.max)
    return np.array(value, x.dtype)


def _cast(graph: NodeBuilder, name: str, like: Variable) -> str:
    assert like.dtype
    return graph.op("Cast", name, to=helper.np_dtype_to_tensor_dtype(like.dtype))


def _scalar(
    node: OperatorNode, graph: NodeBuilder, name: str, slot: str, position: int
) -> str | Array:
    """An attribute, or the tensor that stands in its place, in the type of the first operand."""
    given = node.operands(slot, position)
    if given and given[0].value is None:
        return graph.op("Reshape", _cast(graph, given[0].name, node.x), np.zeros(0, np.int64))
    return _like(node.x, node.setting(name, position))


def _loses_digits(x: Variable) -> bool:
    """The converter does some arithmetic in float32. That is exact for sizes, and not for ids."""
    return x.dtype == np.float64 or (x.is_integer and x.is_data)


def _scale(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    x, bias, factor = node.x, node.attributes.get("bias", 0), node.setting("scale", 1)
    numbers = [bias, 0 if factor is None else factor - 1]
    is_dropped = any(0 < abs(each) < _IGNORED_BY_THE_CONVERTER for each in numbers)
    is_fraction = x.is_integer and any(each % 1 for each in numbers)
    if not (is_dropped or is_fraction or _loses_digits(x)):
        return []
    steps: list[tuple[str, str | Array]] = [("Add", _like(x, bias))] if bias else []
    if factor != 1 or node.inputs.get("ScaleTensor"):
        index = 0 if node.attributes.get("bias_after_scale", True) else 1
        steps.insert(index, ("Mul", _scalar(node, graph, "scale", "ScaleTensor", 1)))
    return [reduce(lambda value, step: graph.op(step[0], value, step[1]), steps, x.name)]


def _integer_constant(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    """A large one, such as the prime of a hash, is exact only in its text."""
    (out,), text = node.results("Out", 0), node.attributes.get("str_value", "")
    is_exact = not text.lstrip("-").isdigit() or int(text) == node.attributes.get("value")
    if is_exact or not out.is_integer or node.inputs.get("ValueTensor"):
        return []
    sizes = (*node.inputs.get("ShapeTensor", ()), *node.inputs.get("ShapeTensorList", ()))
    parts = [
        graph.op("Reshape", graph.op("Cast", s.name, to=TensorProto.INT64), [-1]) for s in sizes
    ]
    shape = graph.op("Concat", *parts, axis=0) if parts else np.int64(node.attributes["shape"])
    return [graph.op("Expand", _like(out, int(text)), shape)]


def _floor_divide(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    x, (y,) = node.x, node.operands("Y", 1)
    if not (x.is_integer and (x.is_data or y.is_data)):
        return []
    return [graph.op("Div", graph.op("Sub", x.name, graph.op("Mod", x.name, y.name)), y.name)]


def _clip(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    if not _loses_digits(node.x):
        return []
    low, high = _scalar(node, graph, "min", "Min", 1), _scalar(node, graph, "max", "Max", 2)
    return [graph.op("Clip", node.x.name, low, high)]


def _power(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    exponent = node.attributes.get("factor", node.attributes.get("y"))
    if not _loses_digits(node.x) or node.inputs.get("FactorTensor"):
        return []
    return [graph.op("Pow", node.x.name, _like(node.x, exponent))]


def _add_n(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    terms = node.operands("X", 0)
    if (node.kind == "sum" and 0 in node.inputs) or not any(map(_loses_digits, terms)):
        return []  # PIR's `sum` is a reduction.
    return [reduce(lambda a, b: graph.op("Add", a, b), [each.name for each in terms])]


def _hardtanh(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    limits = (_like(node.x, node.attributes[name]) for name in ("t_min", "t_max"))
    return [graph.op("Clip", node.x.name, *limits)]


def _hardshrink(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    x, threshold = node.x, _like(node.x, node.attributes.get("threshold", 0.5))
    is_small = graph.op("Less", graph.op("Abs", x.name), threshold)
    return [graph.op("Where", is_small, _like(x, 0), x.name)]


def _softplus(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    x, settings = node.x, node.attributes
    beta, threshold = settings.get("beta", 1), settings.get("threshold", 20)
    if (beta, threshold) == (1, 20):
        return []
    scaled = graph.op("Mul", x.name, _like(x, beta))
    smooth = graph.op("Div", graph.op("Softplus", scaled), _like(x, beta))
    return [graph.op("Where", graph.op("Greater", scaled, _like(x, threshold)), x.name, smooth)]


def _log_sigmoid(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    """The logarithm of a Sigmoid is -inf from about -18 down."""
    return [graph.op("Neg", graph.op("Softplus", graph.op("Neg", node.x.name)))]


def _log_softmax(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    """Paddle counts no value as more than 64 below the largest."""
    x, axis = node.x, node.attributes.get("axis", -1)
    shifted = graph.op("Sub", x.name, graph.op("ReduceMax", x.name, axes=[axis]))
    return [graph.op("LogSoftmax", graph.op("Max", shifted, _like(x, -64)), axis=axis)]


def _gelu(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    if not node.attributes.get("approximate"):
        return []
    x, op = node.x, graph.op
    cubic = op("Mul", op("Pow", x.name, _like(x, 3)), _like(x, 0.044715))
    inner = op("Mul", op("Add", x.name, cubic), _like(x, math.sqrt(2 / math.pi)))
    return [op("Mul", op("Mul", x.name, _like(x, 0.5)), op("Add", op("Tanh", inner), _like(x, 1)))]


def _l2_normalize(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    x, settings = node.x, node.attributes
    squares = graph.op("ReduceSumSquare", x.name, axes=[settings["axis"]])
    length = graph.op("Sqrt", graph.op("Add", squares, _like(x, settings.get("epsilon", 1e-10))))
    return [graph.op("Div", x.name, length)]


def _dot(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    products = graph.op("Mul", node.x.name, node.operands("Y", 1)[0].name)
    return [graph.op("ReduceSum", products, axes=[-1], keepdims=0)]


def _gather(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    """A column of indices counts as a vector."""
    (index,), axis = node.operands("Index", 1), node.setting("axis", 2)
    if len(index.shape) != 2 or axis is None or node.inputs.get("Axis") or axis > 0:
        return []
    return [graph.op("Gather", node.x.name, graph.op("Reshape", index.name, [-1]), axis=int(axis))]


def _roll(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    """The converter's form does nothing where the shift is longer than the axis."""
    x, shifts = node.x, node.setting("shifts", 1) or ()
    moves = list(zip(node.attributes.get("axis") or (), shifts, strict=False))
    if node.inputs.get("ShiftsTensor") or all(abs(by) <= x.shape[axis] for axis, by in moves):
        return []
    values = x.name
    for axis, by in moves:
        size = graph.op("Squeeze", graph.size(x.name, axis))
        positions = graph.op("Mod", graph.op("Sub", graph.op("Range", 0, size, 1), by), size)
        values = graph.op("Gather", values, positions, axis=axis)
    return [values]


def _expand_as(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    """The converter takes the target's shape as it was saved, with -1 for an open axis."""
    target = node.operands("Y", 1)
    if not target or OPEN not in target[0].shape:
        return []
    return [graph.op("Expand", node.x.name, graph.op("Shape", target[0].name))]


def has_uneven_windows(node: OperatorNode) -> bool:
    """Whether an adaptive pool's windows may differ in size, which no ONNX pool can express."""
    sizes = node.setting("ksize", 1) or node.attributes.get("kernel_size")
    if not node.attributes.get("adaptive") or node.attributes.get("global_pooling") or not sizes:
        return False
    pairs = zip(node.x.shape[2:], sizes, strict=False)
    return set(sizes) != {1} and any(old == OPEN or old % new for old, new in pairs)


def _adaptive_average(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    """A product with a matrix of weights, for each axis."""
    if node.attributes.get("pooling_type") != "avg" or not has_uneven_windows(node):
        return []
    x, op = node.x, graph.op
    values, rank = x.name, len(x.shape)
    for axis, new in enumerate(node.setting("ksize", 1) or node.attributes["kernel_size"], start=2):
        old = op("Gather", op("Shape", x.name), axis) if x.shape[axis] == OPEN else x.shape[axis]
        positions = op("Unsqueeze", op("Range", 0, old, 1), axes=[1])
        starts = op("Div", op("Mul", np.arange(new), old), new)
        ends = op("Div", op("Add", op("Mul", np.arange(1, new + 1), old), new - 1), new)
        inside = op("And", op("GreaterOrEqual", positions, starts), op("Less", positions, ends))
        weights = op("Div", _cast(graph, inside, x), _cast(graph, op("Sub", ends, starts), x))
        # The next axis goes last. After the last turn, all are in their places again.
        values = op("MatMul", op("Transpose", values, perm=[0, 1, *range(3, rank), 2]), weights)
    return [values]


def _deformable_convolution(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    """ONNX has DeformConv from opset 19, and the converter stops at 18."""
    slots = {"Input": 0, "Filter": 2, "Offset": 1, "Mask": 3}
    operands = [each for slot in slots.items() for each in node.operands(*slot)]
    settings, names = node.attributes, [each.name for each in operands]
    standard = helper.make_node(
        "DeformConv",
        [*names[:3], "", *names[3:]],
        ["result"],
        strides=settings["strides"],
        dilations=settings["dilations"],
        pads=settings["paddings"] * 2,
        group=settings["groups"],
        offset_group=settings["deformable_groups"],
    )
    inputs = [helper.make_tensor_value_info(v.name, TensorProto.FLOAT, v.shape) for v in operands]
    facts = GraphFacts(helper.make_model(GraphProto(input=inputs)))
    return rewrite_deformable_convolution(standard, facts, graph)


_FORMS: dict[str, Callable[[OperatorNode, NodeBuilder], Sequence[str]]] = {
    "add_n": _add_n,
    "clip": _clip,
    "deformable_conv": _deformable_convolution,
    "dot": _dot,
    "elementwise_floordiv": _floor_divide,
    "expand_as": _expand_as,
    "expand_as_v2": _expand_as,
    "fill_constant": _integer_constant,
    "floor_divide": _floor_divide,
    "gather": _gather,
    "gelu": _gelu,
    "hard_shrink": _hardshrink,
    "hardshrink": _hardshrink,
    "hardtanh": _hardtanh,
    "log_softmax": _log_softmax,
    "logsigmoid": _log_sigmoid,
    "matrix_nms": nms,
    "multiclass_nms3": nms,
    "norm": _l2_normalize,
    "pool2d": _adaptive_average,
    "pool3d": _adaptive_average,
    "pow": _power,
    "rnn": rnn,
    "roll": _roll,
    "scale": _scale,
    "softplus": _softplus,
    "sum": _add_n,
}
