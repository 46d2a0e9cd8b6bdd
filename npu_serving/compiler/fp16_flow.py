"""Finds which nodes of a graph must avoid fp16, and which inputs are rounded to it."""

from collections.abc import Callable, Collection, Iterable, Sequence

from onnx import ModelProto, NodeProto, TensorProto

from npu_serving.compiler.onnx_nodes import FLOATS
from npu_serving.compiler.proofs.shapes import SymbolicShapes, input_shapes
from npu_serving.compiler.proofs.tensors import TracedNode, TracedTensor

_PASSING = """
    Cast Concat Expand Flatten Gather GatherElements GatherND Identity Pad Reshape Slice Split
    Squeeze Tile Transpose Unsqueeze Where
"""
_COUNTING = "Abs Add Ceil Clip CumSum Div Floor Max Min Mod Mul Neg Round Sub"
_NOT_NUMBERS = (0, TensorProto.BOOL)
_MOST_EXACT = 2048
_INDEXED = ("Gather", "GatherElements", "GatherND", "OneHot")


class Fp16Flow:
    """Follows ids through a graph, since fp16 holds whole numbers only up to 2,048."""

    def __init__(self, model: ModelProto) -> None:
        self._feeds = input_shapes(model)
        shapes = SymbolicShapes(model, self._feeds)
        self._tensors, self._outputs = shapes.tensors, {each.name for each in model.graph.output}
        self._steps = [step for step in shapes.steps if step.outputs[0].value is None]
        self._passing = set(_PASSING.split())
        self._counting = self._passing | set(_COUNTING.split())

    def nodes_for_ids(self) -> list[str]:
        """The nodes that carry ids or indices as floats."""
        casts = [step for step in self._steps if step.kind == "Cast"]
        to_whole = [s for s in casts if _is_float(s.input(0)) and _is_whole(s.outputs[0])]
        from_whole = [s for s in casts if _is_whole(s.input(0)) and _is_float(s.outputs[0])]
        passed_on = self._forward((n for s in from_whole for n in s.node.output), self._passing)
        # A whole number that is an output as a float, as a detector's class is.
        labels = [s for s in (*from_whole, *passed_on) if self._outputs.intersection(s.node.output)]
        carrying = {id(step) for step in (*from_whole, *passed_on)}
        matching = [s for s in self._steps if s.kind == "Equal" and _may_match_large_ids(s)]
        found = [
            *self._backward([*to_whole, *matching], lambda step: step.kind in self._counting),
            *self._backward(labels, lambda step: id(step) in carrying),
        ]
        return list(dict.fromkeys(step.node.name for step in found if step.node.name))

    def rounded_inputs(self, rounds: Callable[[NodeProto], bool]) -> tuple[str, ...]:
        """The inputs whose values reach, as they are, a node that `rounds` them."""

        def is_rounded(name: str) -> bool:
            passes = self._passing if _is_float(self._tensors[name]) else self._counting
            steps = self._forward([name], passes)
            names = {name, *(output for step in steps for output in step.node.output)}
            return any(
                rounds(step.node)
                and any(_is_float(each) for each in (*step.outputs, *step.inputs) if each)
                for step in self._steps
                if names.intersection(_values_read(step))
            )

        numeric = (name for name in self._feeds if self._tensors[name].kind not in _NOT_NUMBERS)
        return tuple(filter(is_rounded, numeric))

    def _forward(self, names: Iterable[str], kinds: Collection[str]) -> list[TracedNode]:
        reached, steps = set(names), []
        for step in self._steps:
            if step.kind in kinds and reached.intersection(_values_read(step)):
                steps.append(step)
                reached.update(step.node.output)
        return steps

    def _backward(
        self, last: Sequence[TracedNode], passes: Callable[[TracedNode], bool]
    ) -> list[TracedNode]:
        """`last`, and the steps that pass floats on to them."""
        steps, needed = list(last), {name for step in last for name in step.node.input}
        for step in reversed(self._steps):
            is_needed = needed.intersection(step.node.output)
            if is_needed and passes(step) and _is_float(step.outputs[0]):
                steps.append(step)
                needed.update(step.node.input)
        return steps


def _values_read(step: TracedNode) -> Sequence[str]:
    """An index selects values, and is not one."""
    if step.kind in _INDEXED:
        return step.node.input[1:] if step.kind == "OneHot" else step.node.input[:1]
    return step.node.input


def _may_match_large_ids(step: TracedNode) -> bool:
    known = (each.numbers for each in step.inputs if each and each.numbers)
    return _is_float(step.input(0)) and all(max(map(abs, each)) >= _MOST_EXACT for each in known)


def _is_float(tensor: TracedTensor) -> bool:
    return tensor.kind in FLOATS


def _is_whole(tensor: TracedTensor) -> bool:
    return tensor.kind not in (*FLOATS, *_NOT_NUMBERS)
