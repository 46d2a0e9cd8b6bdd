"""Rewrites DeformConv, which PP-YOLO's larger backbones have and `atc` cannot parse.

Each tap of the kernel is sampled bilinearly with GatherElements, and a 1x1 convolution then sums
the taps. Positions stay whole numbers, so that fp16 rounds only the fraction of an offset.
"""

from itertools import product

import numpy as np
from onnx import NodeProto, TensorProto

from npu_serving.compiler.onnx_nodes import NodeBuilder, attributes_of
from npu_serving.compiler.preparation.facts import CannotRewrite, GraphFacts
from npu_serving.core.tensors import OPEN


def rewrite_deformable_convolution(
    node: NodeProto, facts: GraphFacts, graph: NodeBuilder
) -> list[str]:
    image, weights, offsets, bias, mask = [*node.input, "", ""][:5]
    kernel, settings, op = facts.shape(weights), attributes_of(node), graph.op
    if kernel is None or len(kernel) != 4 or OPEN in kernel:
        raise CannotRewrite("has no parser in atc, and is not a plain two-dimensional one")
    groups, taps = settings.get("offset_group", 1), kernel[2] * kernel[3]
    channels = kernel[1] * settings.get("group", 1)
    moves = op("Reshape", offsets, [0, groups, taps, 2, -1])
    rows, columns = (_neighbours(node, facts, graph, moves, axis) for axis in (0, 1))
    # With a border of zeros, every position outside the image can be moved onto the border.
    bordered = op("Pad", image, [0, 0, 1, 1, 0, 0, 1, 1])
    pixels = op("Reshape", bordered, [0, groups, channels // groups, -1])
    terms = []
    for (row, row_share), (column, column_share) in product(rows, columns):
        index = op("Add", op("Mul", row, graph.size(bordered, 3)), column)
        index = op("Expand", op("Reshape", index, [0, 0, 1, -1]), [1, 1, channels // groups, 1])
        share = op("Reshape", op("Mul", row_share, column_share), [0, 0, 1, -1])
        terms.append(op("Mul", op("GatherElements", pixels, index, axis=3), share))
    sampled = op("Sum", *terms)
    if mask:
        sampled = op("Mul", sampled, op("Reshape", mask, [0, groups, 1, -1]))
    shape = op("Concat", [0, channels * taps], op("Gather", op("Shape", offsets), [2, 3]), axis=0)
    inputs = [op("Reshape", sampled, shape), op("Reshape", weights, [kernel[0], -1, 1, 1])]
    plain = {"group": settings.get("group", 1), "kernel_shape": [1, 1]}
    return [op("Conv", *inputs, *filter(None, [bias]), **plain)]


def _neighbours(
    node: NodeProto, facts: GraphFacts, graph: NodeBuilder, moves: str, axis: int
) -> list[tuple[str, str]]:
    """Along one axis of the bordered image, the two positions around each sample, with weights."""
    op, settings, kernel = graph.op, attributes_of(node), (facts.shape(node.input[1]) or ())[2:]
    stride, dilation, pad = (
        settings.get(name, [usual] * 2)[axis]
        for name, usual in (("strides", 1), ("dilations", 1), ("pads", 0))
    )
    height, width = (graph.size(node.input[2], each) for each in (2, 3))
    positions = op("Range", 0, op("Squeeze", op("Mul", height, width), axes=[0]), 1)
    positions = op("Mod", positions, width, fmod=1) if axis else op("Div", positions, width)
    taps = np.indices(kernel)[axis].reshape(-1, 1) * dilation - pad + 1
    move = op("Gather", moves, axis, axis=3)
    whole = op("Floor", move)
    first = op("Add", op("Mul", positions, stride), taps)
    first = op("Add", first, op("Cast", whole, to=TensorProto.INT64))
    last, fraction = op("Add", graph.size(node.input[0], axis + 2), 1), op("Sub", move, whole)
    shares = (op("Sub", np.ones((), facts.dtype(node.input[0])), fraction), fraction)
    return [
        (op("Max", op("Min", op("Add", first, step), last), 0), share)
        for step, share in enumerate(shares)
    ]
