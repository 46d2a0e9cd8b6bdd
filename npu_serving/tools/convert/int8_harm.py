"""How much each node's int8 rounding, alone, moves a model's outputs.

One graph has a switch on every tensor that would be rounded, so a trial costs a run and no load.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from npu_serving.compiler.onnx_nodes import set_nodes
from npu_serving.core.tensors import Array, Tensors

_STEPS = 127


def harm_of(
    model: ModelProto,
    rounded: Mapping[str, Sequence[str]],
    samples: Sequence[Tensors],
    open_session: Callable[[ModelProto], Any],
) -> dict[str, float]:
    """`rounded` has each node's tensors. `model` is changed."""
    tensors = {name for names in rounded.values() for name in names}
    outputs = [value.name for value in model.graph.output]
    _add_switches(model, tensors)
    session = open_session(model)

    def answers(names: Sequence[str]) -> list[Array]:
        switches = {f"{name}/switch": np.array(name in names) for name in tensors}
        return [each for sample in samples for each in session.run(outputs, {**sample, **switches})]

    exact = answers(())
    return {node: sum(map(_distance, exact, answers(names))) for node, names in rounded.items()}


def _add_switches(model: ModelProto, tensors: set[str]) -> None:
    graph, nodes, waiting = model.graph, [], set(tensors)
    for node in graph.node:
        for place, name in enumerate(node.input):
            if name in waiting:
                waiting.remove(name)
                nodes.append(_switch(name))
            if name in tensors:
                node.input[place] = f"{name}/switched"
        nodes.append(node)
    set_nodes(graph, nodes)
    graph.input.extend(
        helper.make_tensor_value_info(f"{name}/switch", TensorProto.BOOL, []) for name in tensors
    )


def _switch(name: str) -> NodeProto:
    def node(kind: str, result: str, *inputs: str, **attributes: Any) -> NodeProto:
        read = [f"{name}/{each}" if each else name for each in inputs]
        return helper.make_node(kind, read, [f"{name}/{result}"], **attributes)

    def branch(*nodes: NodeProto) -> Any:
        return helper.make_graph(nodes, "branch", [], [ValueInfoProto(name=nodes[-1].output[0])])

    rounding = branch(
        node("Abs", "sizes", ""),
        node("ReduceMax", "peak", "sizes", keepdims=0),
        node("Constant", "count", value_float=float(_STEPS)),
        node("Div", "step", "peak", "count"),
        node("Div", "steps", "", "step"),
        node("Round", "whole", "steps"),
        node("Mul", "rounded", "whole", "step"),
    )
    plain = branch(node("Identity", "same", ""))
    return node("If", "switched", "switch", then_branch=rounding, else_branch=plain)


def _distance(exact: Array, got: Array) -> float:
    if exact.shape != got.shape:
        return 1.0
    wanted = exact.astype(np.float64)
    error = np.nansum((got - wanted) ** 2)
    return float(error / (np.nansum(wanted**2) or 1))
