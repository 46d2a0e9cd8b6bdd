"""Chooses the nodes that run on the host, after the card has run the others."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from onnx import GraphProto, NodeProto, TensorProto

from npu_serving.compiler.onnx_nodes import SHAPE_ONLY, all_nodes, inputs_of, is_sized_by_data
from npu_serving.compiler.preparation.facts import GraphFacts

_HEAVY = {"Attention", "DeformConv", "Einsum", "GRU", "Gemm", "LSTM", "RNN"}
_CANNOT_CROSS = {0, TensorProto.STRING, TensorProto.BFLOAT16}
"""Element types that AscendCL or NumPy lacks. 0 is a sequence, or a type that is not known."""


def is_heavy(node: NodeProto) -> bool:
    """Whether it multiplies matrices, which is nearly all of a model's work."""
    return node.op_type in _HEAVY or "Conv" in node.op_type or "MatMul" in node.op_type


class Splitter:
    """Sets of a graph's nodes, by their indices. The nodes are in the order that they run."""

    def __init__(
        self,
        nodes: Sequence[NodeProto],
        feeds: Iterable[str],
        outputs: list[str],
        facts: GraphFacts,
    ) -> None:
        self._nodes, self._feeds, self._outputs, self._facts = nodes, set(feeds), outputs, facts
        self._inputs = [inputs_of(node) for node in nodes]
        self._producers = {
            name: at for at, node in enumerate(nodes) for name in node.output if name
        }
        self._readers = defaultdict[str, list[int]](list)
        self._from_data = set(self._feeds)
        for at, node in enumerate(nodes):
            for name in self._inputs[at]:
                self._readers[name].append(at)
            if node.op_type not in SHAPE_ONLY and self._from_data.intersection(self._inputs[at]):
                self._from_data.update(filter(None, node.output))

    def sized_by_data(self) -> list[int]:
        return [
            at
            for at, node in enumerate(self._nodes)
            if is_sized_by_data(node, [name in self._from_data for name in node.input])
        ]

    def tail_from(self, first: Iterable[int]) -> set[int]:
        """These nodes and all that follow them, with what else is better left to the host."""
        if not (tail := self._after(first)):
            return tail
        has_products = self.weight_of(range(len(self._nodes)))
        for name in filter(self._is_small, self._feeds) if has_products else ():
            # An input that only scales the results, such as a picture's size, stays in fp32.
            if not self.weight_of(following := self._after(self._readers[name])):
                tail |= following
        while stuck := [name for name in self.crossing(tail) if not self._can_cross(name)]:
            tail |= self._after(self._producers_of(stuck))
        return tail & self.needed_for(self._outputs)

    def with_copies(self, tail: set[int]) -> set[int]:
        """The host works out constants and shapes again: a shape from the card has its padding."""

        def fixed(names: Iterable[str]) -> list[int]:
            return self._producers_of(set(names) - self._from_data)

        return _reached([*tail, *fixed(self._outputs)], lambda at: fixed(self._inputs[at]))

    def crossing(self, tail: set[int]) -> list[str]:
        """The tensors that the card gives, to the tail or as outputs of the model."""
        on_host = self.with_copies(tail)
        names = [*(name for at in sorted(on_host) for name in self._inputs[at]), *self._outputs]
        computed = (name for name in dict.fromkeys(names) if name in self._producers)
        return [name for name in computed if self._producers[name] not in on_host]

    def needed_for(self, names: Iterable[str]) -> set[int]:
        return _reached(self._producers_of(names), lambda at: self._producers_of(self._inputs[at]))

    def weight_of(self, part: Iterable[int]) -> int:
        return sum(map(is_heavy, all_nodes(GraphProto(node=[self._nodes[at] for at in part]))))

    def _after(self, first: Iterable[int]) -> set[int]:
        readers: Mapping[str, list[int]] = self._readers
        return _reached(first, lambda at: (r for n in self._nodes[at].output for r in readers[n]))

    def _producers_of(self, names: Iterable[str]) -> list[int]:
        return [self._producers[name] for name in names if name in self._producers]

    def _is_small(self, name: str) -> bool:
        shape = self._facts.shape(name)
        return shape is not None and len(shape) <= 2 and all(0 < size <= 4 for size in shape[1:])

    def _can_cross(self, name: str) -> bool:
        return self._facts.element_type(name) not in _CANNOT_CROSS


def _reached(first: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    found = set(first)
    pending = list(found)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found
