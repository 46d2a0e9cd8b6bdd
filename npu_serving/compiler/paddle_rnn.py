"""Paddle's `rnn` operator, written in ONNX operators.

paddle2onnx ignores the lengths of the sequences, gives only the last layer's state, and has no
simple RNN.
"""

import numpy as np
from onnx import TensorProto

from npu_serving.compiler.onnx_nodes import NodeBuilder
from npu_serving.formats.program import OperatorNode

_CELLS = {
    "LSTM": ("LSTM", [0, 3, 1, 2]),
    "GRU": ("GRU", [1, 0, 2]),
    "RNN_TANH": ("RNN", [0]),
    "RNN_RELU": ("RNN", [0]),
}
"""For each mode, the ONNX operator, and Paddle's gates in the order in which ONNX wants them."""


def rnn(node: OperatorNode, graph: NodeBuilder) -> list[str]:
    """The outputs of the last layer, and then each kind of state for all the layers."""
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
