"""Rewrites each node of a graph into nodes that `atc` reads rightly, or finds why it cannot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from onnx import GraphProto, ModelProto, NodeProto

from npu_serving.compiler.onnx_nodes import STANDARD_DOMAINS, NodeBuilder, set_nodes, subgraphs
from npu_serving.compiler.preparation import opsets
from npu_serving.compiler.preparation.facts import CannotRewrite, GraphFacts
from npu_serving.compiler.preparation.rules import RULES, check_attributes

Change = Callable[[NodeProto], Sequence[NodeProto] | None]
"""The nodes that replace one; None if it stays."""


@dataclass
class Rewritten:
    """One of the model's own nodes, and what `atc` gets in its place."""

    original: NodeProto
    nodes: list[NodeProto]
    obstacle: str | None = None
    """Why `atc` cannot take it, as the end of a sentence about it."""


def rewrite(outline: ModelProto, opset: int) -> list[Rewritten]:
    """`outline` is a model whose weights are listed as inputs. It is left as it is."""
    working = ModelProto()
    working.CopyFrom(outline)
    results = [Rewritten(node, list(GraphProto(node=[node]).node)) for node in outline.graph.node]
    while True:
        # A replacement may need replacing too, and for that its own tensors' types are needed.
        facts = GraphFacts(working)
        if not _change_all(results, partial(_replacement, facts, opset)):
            break
        set_nodes(working.graph, (node for each in results for node in each.nodes))
    _change_all(results, lambda node: opsets.lower(node, facts, opset))
    return results


def _replacement(facts: GraphFacts, opset: int, node: NodeProto) -> Sequence[NodeProto] | None:
    if node.domain in STANDARD_DOMAINS and (rule := RULES.get(node.op_type)):
        graph = NodeBuilder(node.name, facts.opset)
        if values := rule(node, facts, graph):
            return graph.deliver(values, node.output)
    if not opsets.is_parsed(node, opset):
        return opsets.expand(node, facts)
    check_attributes(node)
    return None


def _change_all(results: Sequence[Rewritten], change: Change) -> bool:
    """Whether any node was replaced."""
    replaced = list[NodeProto]()
    for each in results:
        try:
            if not each.obstacle:
                each.nodes = _changed(each.nodes, change, each.original.name, replaced)
        except CannotRewrite as reason:
            each.nodes, each.obstacle = [each.original], str(reason)
    return bool(replaced)


def _changed(
    nodes: Sequence[NodeProto], change: Change, origin: str, replaced: list[NodeProto]
) -> list[NodeProto]:
    result: list[NodeProto] = []
    for node in nodes:
        # Tensors' names are unique, and a node in a subgraph may have no name.
        node.name = node.name or f"{origin}/{''.join(node.output[:1])}"
        try:
            new = change(node)
        except CannotRewrite as reason:
            if node.name == origin:
                raise
            raise CannotRewrite(f"needs a {node.op_type} node that {reason}") from None
        if new is None:
            for graph in subgraphs(node):
                set_nodes(graph, _changed(graph.node, change, origin, replaced))
        else:
            replaced.append(node)
        result += [node] if new is None else new
    return result
