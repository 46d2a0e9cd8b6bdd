"""The error at each node of a graph, and the first at which it is too large."""

from dataclasses import dataclass

import numpy as np

from npu_serving.compiler.accuracy import Departure, Tolerance, departure
from npu_serving.core.tensors import Tensors
from npu_serving.tools.simulating import SimulatedNode

_MASKED = -1e9
"""Below this a value only hides a score from softmax, as minus infinity does too."""


@dataclass(frozen=True)
class Layer:
    node: SimulatedNode
    departure: Departure
    largest: float
    """In the reference. Past 65,504, fp16 cannot hold it."""
    objection: str | None


def of_live_floats(nodes: list[SimulatedNode], inputs: Tensors, exact: Tensors) -> Tensors:
    """The results that depend on the inputs. A compiler works the others out itself."""
    live = set(inputs)
    for node in nodes:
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
                found = departure(name, [wanted], [actual[name]], ranks=False)
                largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
                own.append(Layer(node, found, largest, found.objection(tolerance)))
        if own:
            layers.append(max(own, key=lambda e: (bool(e.objection), e.departure.relative)))
    return layers


def first_to_diverge(layers: list[Layer]) -> Layer | None:
    return next((layer for layer in layers if layer.objection), None)
