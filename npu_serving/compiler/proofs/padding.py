"""Proves that values appended along an axis change nothing in the positions before them.

A padded position may reach a real one only as a neutral value: as a zero in a sum or a product of
matrices, or as a score so low that Softmax gives it no weight. So the proof follows what the
padded positions hold, from a mask's own padding onwards. It assumes that real scores are far above
those of masked positions. Each run is checked to leave at least one position unmasked.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from onnx import ModelProto, helper

from npu_serving.compiler.gears import Axis, Padding
from npu_serving.compiler.onnx_nodes import REDUCTIONS
from npu_serving.compiler.proofs import axes
from npu_serving.compiler.proofs.shapes import SymbolicShapes, input_shapes
from npu_serving.compiler.proofs.tensors import ONE, Size, TracedNode
from npu_serving.compiler.proofs.tracing import SizePosition, Trace, Tracer
from npu_serving.compiler.proofs.values import MOVES, evaluate
from npu_serving.core.tensors import OPEN, Array, Shapes

Groups = tuple[tuple[Axis, ...], ...]

_LOW = -5000
"""Exporters mask a score by adding -10000 or less."""
_SUMS = ("ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")
_ABSORBING = {"And": False, "Mul": 0, "Or": True}
_NEED_AN_OPEN_INDEX = ("LogSoftmax", "ReduceMax", "Softmax")
_MOST_PADDED_WITH_ONES = 2


@dataclass(frozen=True)
class Fill:
    """What every padded position along one axis holds."""

    value: Array
    is_exact: bool = True
    """If not, it is a very low value with an ordinary score added."""

    @property
    def is_zero(self) -> bool:
        return self.is_exact and not self.value

    @property
    def is_low(self) -> bool:
        return self.value.dtype.kind == "f" and bool(self.value <= _LOW)


class PaddingTracer(Tracer[Fill]):
    may_number = True

    def may_keep(self, step: TracedNode, index: int, along: SizePosition[Fill]) -> bool:
        if step.kind in ("Softmax", "LogSoftmax"):
            is_one_axis = step.opset >= 13 or step.axis(1) == step.input(0).rank - 1
            return is_one_axis and bool(along.note and along.note.is_low)
        is_causal = step.kind == "CumSum" and not step.settings.get("reverse")
        return (is_causal or step.kind == "Trilu") and self._is_whole_axis(step, index, along)

    def may_cross(self, step: TracedNode, index: int, along: SizePosition[Fill]) -> bool:
        fill = along.note
        if step.kind in ("MatMul", "Gemm") and index < 2:
            maps = axes.RULES[step.kind](step) or []
            given = ((n, each) for n in (0, 1) for each in self.positions_in(step, n))
            summed = [each for n, each in given if maps[n][each.axis] is None]
            is_paired = len(summed) == 2 and summed[0].outer == summed[1].outer
            return is_paired and any(each.note and each.note.is_zero for each in summed)
        if step.kind in REDUCTIONS and fill:
            return fill.is_zero if step.kind in _SUMS else step.kind == "ReduceMax" and fill.is_low
        if index or not self._is_whole_axis(step, index, along):
            return False
        # The first position is real in every request, as with BERT's [CLS].
        if step.kind == "Slice":
            return (axes.slices(step) or {}).get(along.axis) == (Size(0), ONE, ONE)
        return step.kind == "Gather" and step.input(1).numbers == [0]

    def note_for(self, step: TracedNode, sources: dict[int, SizePosition[Fill]]) -> Fill | None:
        fills = [
            sources[index].note if index in sources else _uniform(step, index)
            for index in range(len(step.inputs))
        ]
        if step.kind in axes.ELEMENTWISE:
            return _elementwise(step, fills)
        if step.kind == "ConstantOfShape":
            return None if (value := step.outputs[0].uniform) is None else Fill(value)
        if step.kind in MOVES | {"Dropout", "Slice", "Split", "Tile"}:
            return fills[0]
        is_zero = any(fill and fill.is_zero for index, fill in enumerate(fills) if index in sources)
        if step.kind == "Softmax" and fills[0] and fills[0].is_low:
            is_zero = sources[0].axis == step.axis(-1 if step.opset >= 13 else 1)
        elif step.kind not in ("MatMul", *_SUMS):
            return None
        return Fill(_typed(0, step.outputs[0].kind)) if is_zero else None

    def _is_whole_axis(self, step: TracedNode, index: int, along: SizePosition[Fill]) -> bool:
        return (step.input(index).shape or ())[along.axis] == self.size


def _uniform(step: TracedNode, index: int) -> Fill | None:
    return None if (value := step.input(index).uniform) is None else Fill(value)


def _typed(value: float, kind: int) -> Array:
    return np.array(value, helper.tensor_dtype_to_np_dtype(kind))


def _elementwise(step: TracedNode, fills: Sequence[Fill | None]) -> Fill | None:
    given = [fill for index, fill in enumerate(fills) if step.has(index)]
    known = [fill for fill in given if fill]
    if step.kind == "Where" and fills[0]:
        return fills[1 if fills[0].value else 2]
    if step.kind in _ABSORBING:
        absorbing = _typed(_ABSORBING[step.kind], step.outputs[0].kind)
        if any(fill.is_exact and fill.value == absorbing for fill in known):
            return Fill(absorbing)
    if len(known) < len(given):
        # Beside a very low value, any ordinary score leaves the sum very low.
        if step.kind in ("Add", "Sub") and len(known) == 1:
            is_taken_away = step.kind == "Sub" and fills[1] is not None
            fill = Fill(-known[0].value if is_taken_away else known[0].value, is_exact=False)
            return fill if fill.is_low else None
        return None
    is_exact = all(fill.is_exact for fill in known)
    if not is_exact and step.kind not in ("Add", "Cast", "Div", "Identity", "Mul"):
        return None
    results = evaluate(step, [fill and fill.value for fill in fills])
    result = Fill(results[0], is_exact) if results else None
    return result if result and (is_exact or result.is_low) else None


def prove_padding(model: ModelProto, graph: Shapes, gears: Sequence[Shapes]) -> Padding | None:
    """`graph` has the inputs' shapes. Open axes that are equal in all gears may go together."""
    open_axes = [
        (n, axis) for n in graph for axis, size in enumerate(graph[n]) if axis and size == OPEN
    ]
    if not open_axes or not gears:
        return None
    together: dict[tuple[int, ...], list[Axis]] = {}
    for name, axis in open_axes:
        together.setdefault(tuple(gear[name][axis] for gear in gears), []).append((name, axis))
    apart = tuple((axis,) for axis in open_axes)
    choices = dict.fromkeys([apart, tuple(map(tuple, together.values()))])
    return next(filter(None, (prove_groups(model, groups) for groups in choices)), None)


def prove_groups(model: ModelProto, groups: Groups) -> Padding | None:
    shapes = SymbolicShapes(model, _with_symbols(model, groups))
    names = list(dict.fromkeys(name for group in groups for name, _ in group))
    for ones in _choices(names):
        if (crops := _crops(model, shapes, groups, ones)) is not None:
            is_masking = any(step.kind in _NEED_AN_OPEN_INDEX for step in shapes.steps)
            masks = (n for n in names if _crops(model, shapes, groups, ones, unknown=n) is None)
            return Padding(groups, crops, ones, tuple(masks) if is_masking else ())
    return None


def _with_symbols(model: ModelProto, groups: Groups) -> Mapping[str, tuple[Size, ...] | None]:
    shapes = {name: list(shape or ()) for name, shape in input_shapes(model).items()}
    for number, group in enumerate(groups):
        for name, axis in group:
            shapes[name][axis : axis + 1] = [Size(1, (f"length {number}",))]
    return {name: tuple(shape) for name, shape in shapes.items()}


def _choices(names: list[str]) -> Iterator[tuple[str, ...]]:
    """The inputs to pad with ones. A mask may mark the real positions, or the padded ones."""
    for count in range(_MOST_PADDED_WITH_ONES + 1):
        yield from combinations(names, count)


def _crops(
    model: ModelProto,
    shapes: SymbolicShapes,
    groups: Groups,
    ones: tuple[str, ...],
    unknown: str = "",
) -> tuple[tuple[Axis, Axis], ...] | None:
    """Each output axis that grows, with the input axis that it follows. None if it is unproved.

    The input `unknown` is taken to be padded with any values.
    """
    crops: list[tuple[Axis, Axis]] = []
    for number, group in enumerate(groups):
        inputs: dict[str, Trace[Fill]] = {}
        for name, axis in group:
            kind = shapes.tensors[name].kind
            fill = None if name == unknown else Fill(_typed(name in ones, kind))
            inputs.setdefault(name, Trace()).positions.append(SizePosition(axis, note=fill))
        tracer = PaddingTracer(shapes, f"length {number}", inputs)
        for name in (output.name for output in model.graph.output):
            trace, tensor = tracer.traces.get(name, Trace()), shapes.tensors[name]
            sizes = [(tensor.shape or ())[each.axis] for each in trace.positions]
            is_shape = tensor.value is not None and tensor.numbers is None
            if trace.flaw or is_shape or any(size != tracer.size for size in sizes):
                return None
            crops += [((name, each.axis), group[0]) for each in trace.positions]
    return tuple(crops)
