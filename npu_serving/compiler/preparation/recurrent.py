"""Rewrites LSTM, GRU and RNN. Of the first two `atc` reads only `hidden_size` and `direction`.

A node that needs more, as every GRU from PyTorch does, is written out step by step.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from npu_serving.compiler.onnx_nodes import NodeBuilder, attributes_of
from npu_serving.compiler.preparation.facts import CannotRewrite, GraphFacts
from npu_serving.core.tensors import OPEN

Activation = Callable[[str], str]

_MOST_STEPS = 256
_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}
_FIRST_STATE = 5
"""The index of `initial_h` among the inputs. An LSTM's `initial_c` follows it."""


def rewrite_recurrent(node: NodeProto, facts: GraphFacts, graph: NodeBuilder) -> list[str] | None:
    settings = attributes_of(node)
    if settings.pop("layout", 0):
        return _with_steps_first(node, graph, settings)
    directions = 2 if settings.get("direction") == "bidirectional" else 1
    usual = _ACTIVATIONS[node.op_type] * directions
    names = [name.lower() for name in settings.get("activations", usual)][: len(usual)]
    dropped = [key for key in ("clip", "input_forget", "linear_before_reset") if settings.get(key)]
    dropped += ["activations"] * (names != usual)
    if not dropped and node.op_type != "RNN":
        return None
    steps = facts.size(node.input[0], 0)
    if steps == OPEN or steps > _MOST_STEPS:
        lack = f"has {dropped[0]}, which atc would ignore" if dropped else "has no parser in atc"
        raise CannotRewrite(f"{lack}, and its length is not fixed at {_MOST_STEPS} or less")
    activations = _activations(graph, settings, names)
    runs = [_Direction(node, facts, graph, n, activations).run(steps) for n in range(directions)]
    return [
        graph.op("Concat", *parts, axis=0 if index else 1)
        for index, parts in enumerate(zip(*runs, strict=True))
    ]


def _with_steps_first(node: NodeProto, graph: NodeBuilder, settings: dict[str, Any]) -> list[str]:
    inputs = [
        graph.op("Transpose", name, perm=[1, 0, 2]) if name and index in (0, 5, 6) else name
        for index, name in enumerate(node.input)
    ]
    every, *last = graph.many(node.op_type, len(node.output), *inputs, **settings)
    last = [graph.op("Transpose", each, perm=[1, 0, 2]) for each in last]
    return [graph.op("Transpose", every, perm=[2, 0, 1, 3]), *last]


def _activations(
    graph: NodeBuilder, settings: dict[str, Any], names: Sequence[str]
) -> Iterator[Activation]:
    numbers = {key: iter(settings.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    for name in names:
        if not (kind := next((each for each in _PARAMETERS if each.lower() == name), None)):
            raise CannotRewrite(f"has the activation {name}, which atc lacks")
        given = {key: next(numbers[key], None) for key in _PARAMETERS[kind]}
        yield lambda value, kind=kind, given=given: graph.op(kind, value, **given)  # type: ignore[misc]


class _Direction:
    """One direction of a recurrent node, as ONNX's operator reference defines its steps."""

    def __init__(
        self,
        node: NodeProto,
        facts: GraphFacts,
        graph: NodeBuilder,
        number: int,
        activations: Iterator[Activation],
    ) -> None:
        self._kind, self._settings, self._graph = node.op_type, attributes_of(node), graph
        self._inputs, self._number = [*node.input, *[""] * 8], number
        self._activations = [next(activations) for _ in _ACTIVATIONS[self._kind]]
        self._dtype, self._width = facts.dtype(node.input[0]), self._settings["hidden_size"]
        self._gates = {"LSTM": 4, "GRU": 3, "RNN": 1}[self._kind]
        self._weights, self._recurrence = (graph.op("Transpose", self._own(n)) for n in (1, 2))
        biases = self._own(3) or np.zeros(2 * self._gates * self._width, self._dtype)
        self._biases = graph.many("Split", 2, biases, split=[self._gates * self._width] * 2)

    def run(self, steps: int) -> list[str]:
        """The output of every step, and then each last state."""
        graph, source = self._graph, self._inputs[0]
        fed = graph.op("Add", graph.op("MatMul", source, self._weights), self._biases[0])
        zero = graph.constant(np.zeros((), self._dtype))
        shape = graph.op("Concat", graph.size(source, 1), [self._width], axis=0)
        zeros = graph.op("Expand", zero, shape)
        state = [self._own(_FIRST_STATE + n) or zeros for n in range(1 + (self._kind == "LSTM"))]
        step: Any = {"LSTM": self._lstm, "GRU": self._gru, "RNN": self._rnn}[self._kind]
        lengths = self._inputs[4] and graph.op("Cast", self._inputs[4], to=TensorProto.INT64)
        is_backward = self._number or self._settings.get("direction") == "reverse"
        outputs = [""] * steps
        for time in reversed(range(steps)) if is_backward else range(steps):
            new = step(graph.op("Gather", fed, time), *state)
            output = new[0]
            if lengths:
                is_real = graph.op("Greater", graph.op("Unsqueeze", lengths, axes=[1]), time)
                output = graph.op("Where", is_real, output, zero)
                new = [graph.op("Where", is_real, *pair) for pair in zip(new, state, strict=True)]
            state, outputs[time] = new, graph.op("Unsqueeze", output, axes=[0, 1])
        last = [graph.op("Unsqueeze", each, axes=[0]) for each in state]
        return [graph.op("Concat", *outputs, axis=0), *last]

    def _rnn(self, fed: str, hidden: str) -> list[str]:
        return [self._gate(0, self._graph.op("Add", fed, self._hidden_term(hidden)))]

    def _gru(self, fed: str, hidden: str) -> list[str]:
        op = self._graph.op
        new, old = self._parts(fed), self._parts(self._hidden_term(hidden))
        update, reset = (self._gate(0, op("Add", new[n], old[n])) for n in (0, 1))
        if self._settings.get("linear_before_reset"):
            term = op("Mul", reset, old[2])
        else:
            term = self._parts(self._hidden_term(op("Mul", reset, hidden)))[2]
        candidate = self._gate(1, op("Add", new[2], term))
        return [op("Add", candidate, op("Mul", update, op("Sub", hidden, candidate)))]

    def _lstm(self, fed: str, hidden: str, cell: str) -> list[str]:
        op = self._graph.op
        sums = self._parts(op("Add", fed, self._hidden_term(hidden)))
        peepholes = self._own(7) and self._graph.many(
            "Split", 3, self._own(7), split=[self._width] * 3
        )

        def gate(index: int, cell: str) -> str:
            seen = op("Add", sums[index], op("Mul", peepholes[index], cell)) if peepholes else None
            return self._gate(0, seen or sums[index])

        input_gate = gate(0, cell)
        is_coupled = self._settings.get("input_forget")
        forget = op("Sub", np.ones((), self._dtype), input_gate) if is_coupled else gate(2, cell)
        cell = op("Add", op("Mul", forget, cell), op("Mul", input_gate, self._gate(1, sums[3])))
        return [op("Mul", gate(1, cell), self._activations[2](cell)), cell]

    def _hidden_term(self, hidden: str) -> str:
        product = self._graph.op("MatMul", hidden, self._recurrence)
        return self._graph.op("Add", product, self._biases[1])

    def _parts(self, sums: str) -> list[str]:
        widths = [self._width] * self._gates
        return self._graph.many("Split", self._gates, sums, split=widths, axis=1)

    def _gate(self, activation: int, value: str) -> str:
        if limit := self._settings.get("clip"):
            value = self._graph.op("Clip", value, *np.array([-limit, limit], self._dtype))
        return self._activations[activation](value)

    def _own(self, index: int) -> str:
        """This direction's part of an input, or "" if the node lacks that input."""
        return self._inputs[index] and self._graph.op("Gather", self._inputs[index], self._number)
