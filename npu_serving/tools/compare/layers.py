"""Finds the error at each node of a graph, and searches for a few nodes to keep in fp32."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from npu_serving.compiler.accuracy import Deviation, Tolerance, deviation
from npu_serving.compiler.examples import Example
from npu_serving.core.tensors import Tensors
from npu_serving.tools.simulating import SimulatedGraph, SimulatedNode

log = logging.getLogger(__name__)

_MASKED = -1e9
"""Below this a value only hides a score from softmax, as minus infinity does too."""


_LARGEST_HALF = 65504
_MOST_ROUNDS = 40
_ROUNDS_BEFORE_DRIFT = 3
_FIRST_NODES_SHARES = (1 / 32, 1 / 16, 1 / 8, 1 / 4)
Passes = Callable[[Example, Tensors], bool]


@dataclass(frozen=True)
class Layer:
    node: SimulatedNode
    deviation: Deviation
    largest: float
    """In the reference. Past 65,504, fp16 cannot hold it."""
    objection: str | None


def live_floats(graph: SimulatedGraph, inputs: Tensors) -> Tensors:
    """The exact results that depend on the inputs. A compiler works the others out itself."""
    live, exact = set(inputs), graph.exact(inputs)
    for node in graph.nodes:
        if live.intersection(node.inputs) or node.operator in ("If", "Loop", "Scan"):
            live.update(node.outputs)
    return {n: v for n, v in exact.items() if n in live and v.dtype.kind == "f" and v.size}


def layers_of(
    nodes: list[SimulatedNode], exact: Tensors, actual: Tensors, tolerance: Tolerance
) -> list[Layer]:
    """In the graph's order, each node by its worst result."""
    layers = []
    for node in nodes:
        own = []
        for name in node.outputs:
            if name in exact and name in actual:
                wanted = np.where(exact[name] < _MASKED, np.nan, exact[name])
                found = deviation(name, [wanted], [actual[name]], ranks=False)
                largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
                own.append(Layer(node, found, largest, found.objection(tolerance)))
        if own:
            layers.append(max(own, key=lambda e: (bool(e.objection), e.deviation.relative)))
    return layers


def first_to_diverge(layers: list[Layer]) -> Layer | None:
    return next((layer for layer in layers if layer.objection), None)


class Fp32NodeSearch:
    def __init__(
        self, graph: SimulatedGraph, examples: list[Example], tolerance: Tolerance, passes: Passes
    ) -> None:
        self._graph, self._examples = graph, examples
        self._tolerance, self._passes = tolerance, passes
        self._producer_of = {name: node for node in graph.nodes for name in node.outputs}
        self._nodes = {node.name: node for node in graph.nodes}

    def nodes_to_keep(self, given: Sequence[str]) -> list[str] | None:
        """None if none were found. Each of them is needed, though a smaller set may exist."""
        kept = set(given)
        for done in range(_MOST_ROUNDS):
            if (failing := self._failing(kept)) is None:
                return self._pruned([name for name in self._nodes if name in kept])
            is_slow = done == _ROUNDS_BEFORE_DRIFT
            first_nodes = self._first_nodes(failing.inputs, kept) if is_slow else set()
            if not (more := first_nodes or self._suspects(failing.inputs, kept)):
                break
            kept |= more
            log.info("trying with %d in fp32", len(kept))
        return None

    def _failing(self, kept: set[str]) -> Example | None:
        run = self._graph.in_fp16(self._examples[0].inputs, kept)
        return next((e for e in self._examples if not self._passes(e, run(e.inputs))), None)

    def _first_nodes(self, inputs: Tensors, kept: set[str]) -> set[str]:
        """The first nodes, if they fix it. An error that builds up slowly has no single cause."""
        live = live_floats(self._graph, inputs)
        names = [node.name for node in self._graph.nodes if live.keys() & set(node.outputs)]
        prefixes = (set(names[: math.ceil(share * len(names))]) for share in _FIRST_NODES_SHARES)
        return next((each for each in prefixes if self._failing(kept | each) is None), set())

    def _suspects(self, inputs: Tensors, kept: set[str]) -> set[str]:
        exact = live_floats(self._graph, inputs)
        actual = self._graph.in_fp16(inputs, kept, shows_all=True)(inputs)
        layers = layers_of(self._graph.nodes, exact, actual, self._tolerance)
        if overflowing := self._overflowing(layers) - kept:
            return overflowing
        if (first := first_to_diverge(layers)) is None:
            return set()
        if first.node.name not in kept:
            return {first.node.name}
        # It is exact itself, so it magnifies an error from before: keep what is nearest above it.
        frontier, seen = {first.node.name}, set[str]()
        while frontier and frontier <= kept:
            seen |= frontier
            reads = {name for each in frontier for name in self._nodes[each].inputs}
            frontier = {self._producer_of[name].name for name in reads & exact.keys()} - seen
        return frontier - kept

    def _overflowing(self, layers: list[Layer]) -> set[str]:
        """Those that make a value too large for fp16, and those that read one."""
        large = [each for each in layers if each.largest > _LARGEST_HALF]
        values = {each.deviation.name for each in large}
        readers = {name for name, node in self._nodes.items() if values.intersection(node.inputs)}
        return {each.node.name for each in large} | readers

    def _pruned(self, kept: list[str]) -> list[str]:
        """Drops halves, then quarters, and at last single nodes."""
        size = len(kept)
        while size > 1:
            size, start = -(-size // 2), 0
            while start < len(kept):
                fewer = kept[:start] + kept[start + size :]
                if self._failing(set(fewer)) is None:
                    kept = fewer
                else:
                    start += size
        return kept
