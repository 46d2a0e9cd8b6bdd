"""Follows one open size through a graph, to see whether the positions along it are mixed."""

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Generic, TypeVar

from npu_serving.compiler.onnx_nodes import inputs_of, is_sized_by_data
from npu_serving.compiler.proofs import axes
from npu_serving.compiler.proofs.shapes import SymbolicShapes
from npu_serving.compiler.proofs.tensors import (
    ONE,
    Size,
    Sizes,
    Term,
    TracedNode,
    TracedTensor,
    product,
)

Note = TypeVar("Note")

_SIZING = {
    "ConstantOfShape": 0,
    "Expand": 1,
    "Range": 1,
    "Reshape": 1,
    "Resize": 3,
    "Slice": 2,
    "Tile": 1,
}
"""The input of each that may hold the size itself, since only the result's shape shows it."""
_BROADCASTS = ("ConstantOfShape", "Expand", "Tile")
_PRODUCTS = ("Attention", "Einsum", "Gemm", "MatMul", "MatMulInteger", "QLinearMatMul")
_NORMALISATIONS = ("LayerNormalization", "RMSNormalization")
_STRETCHING = axes.ELEMENTWISE | {*_BROADCASTS, *_PRODUCTS, *_NORMALISATIONS}
"""These repeat an input's axis of one position to the others' size."""


class Violation(Enum):
    """Each value ends a sentence about a node, for the proof of rows."""

    MIXES = "works across the rows"
    USES_SIZE = "uses the number of rows"
    NUMBERS = "numbers the rows, and what follows is not known to keep them apart"
    SIZED_BY_DATA = "has an output shape or a course that depends on the data"
    NOT_UNDERSTOOD = "is not known to keep rows apart"


@dataclass(frozen=True)
class Flaw:
    """The first node at which a tensor may come to depend on the other positions."""

    step: TracedNode
    fault: Violation


@dataclass(frozen=True)
class SizePosition(Generic[Note]):
    """Where the followed size is in a tensor: an axis of `outer` times that size times a rest."""

    axis: int
    outer: Size = ONE
    counts: bool = False
    """The tensor's indices count along it."""
    note: Note | None = None


@dataclass
class Trace(Generic[Note]):
    positions: list[SizePosition[Note]] = field(default_factory=list)
    flaw: Flaw | None = None


class _Flawed(Exception):
    def __init__(self, fault: Violation) -> None:
        self.fault = fault


class Tracer(Generic[Note]):
    """Allows nothing across the positions, which is right for rows. A subclass may allow more."""

    may_number = False
    """Whether a value may depend on the number of its position."""

    def __init__(self, shapes: SymbolicShapes, symbol: str, inputs: dict[str, Trace[Note]]) -> None:
        self.symbol, self.size = symbol, Size(1, (symbol,))
        self.traces = dict(inputs)
        self._tensors = shapes.tensors
        for step in shapes.steps:
            for number, name in enumerate(step.node.output):
                if step.outputs[number].value is None:
                    self.traces[name] = self._trace(step, number)

    def positions_in(self, step: TracedNode, index: int) -> list[SizePosition[Note]]:
        name = step.node.input[index] if step.has(index) else ""
        return self.traces.get(name, Trace()).positions

    def may_cross(self, step: TracedNode, index: int, along: SizePosition[Note]) -> bool:
        """Whether the node may work across the positions of one input, and lose that axis."""
        return False

    def may_keep(self, step: TracedNode, index: int, along: SizePosition[Note]) -> bool:
        """Whether the node may work across the positions of one input, and keep that axis."""
        return False

    def note_for(self, step: TracedNode, sources: dict[int, SizePosition[Note]]) -> Note | None:
        """What is known along one position of the output, from that position in these inputs."""
        return None

    def _trace(self, step: TracedNode, number: int) -> Trace[Note]:
        names = inputs_of(step.node)
        flaws = [self.traces[name].flaw for name in names if name in self.traces]
        try:
            if (own := self._own_lookup(step)) is not None:
                read = (step.node.input[0], *step.input(1).other_columns)
                flaws = [self.traces[name].flaw for name in read if name in self.traces]
                return Trace(own, next(filter(None, flaws), None))
            trace = self._trace_alone(step, number)
        except _Flawed as error:
            trace = Trace(flaw=Flaw(step, error.fault))
        except (LookupError, ValueError, TypeError, ZeroDivisionError):  # A broken node.
            trace = Trace(flaw=Flaw(step, Violation.NOT_UNDERSTOOD))
        # Numbering the rows is harmless in itself, so it must not hide a worse flaw beside it.
        found = sorted(filter(None, flaws), key=lambda flaw: flaw.fault is Violation.NUMBERS)
        return Trace(trace.positions, found[0] if found else trace.flaw)

    def _trace_alone(self, step: TracedNode, number: int) -> Trace[Note]:
        output = step.outputs[number]
        if is_sized_by_data(step.node, [bool(each and each.is_data) for each in step.inputs]):
            raise _Flawed(Violation.SIZED_BY_DATA)
        read = [self._tensors.get(name, TracedTensor()) for name in inputs_of(step.node)]
        is_known = output.shape is not None and all(each.shape is not None for each in read)
        maps = axes.RULES[step.kind](step) if is_known and step.kind in axes.RULES else None
        if maps is None or output.shape is None:
            raise _Flawed(Violation.NOT_UNDERSTOOD)
        if step.kind in ("Flatten", "Reshape"):
            given = self.positions_in(step, 0)
            positions = [self._reshaped(step, each, output.shape) for each in given]
        else:
            positions = self._carried(step, axes.for_output(step, maps, number), output.shape)
        created = self._created(step, output.shape, positions)
        is_numbered = created and step.kind not in _BROADCASTS and not self.may_number
        uses_size = any(
            self._holds_size(each) and index != _SIZING.get(step.kind)
            for index, each in enumerate(step.inputs)
            if each
        )
        positions = sorted([*positions, *created], key=lambda each: each.axis)
        fault = Violation.USES_SIZE if uses_size else Violation.NUMBERS if is_numbered else None
        return Trace(positions, Flaw(step, fault) if fault else None)

    def _holds_size(self, tensor: TracedTensor) -> bool:
        elements = () if tensor.value is None else tensor.value.flat
        return any(isinstance(each, Size) and each.depends_on(self.symbol) for each in elements)

    def _carried(
        self, step: TracedNode, maps: list[axes.AxisMap], shape: Sizes
    ) -> list[SizePosition[Note]]:
        """The positions that the inputs pass on. Inputs that share an axis must agree on it."""
        sources: dict[int, dict[int, SizePosition[Note]]] = {}
        for index in range(len(step.inputs)):
            for along in self.positions_in(step, index):
                axis = maps[index][along.axis] if index < len(maps) and maps[index] else None
                if axis is None and self.may_keep(step, index, along):
                    axis = along.axis
                if axis is not None:
                    sources.setdefault(axis, {})[index] = along
                elif not self.may_cross(step, index, along):
                    raise _Flawed(Violation.MIXES)
        positions = []
        for axis, alongs in sources.items():
            for index, own in enumerate(maps):
                for size, target in zip(step.input(index).shape or (), own, strict=False):
                    is_stretched = size == ONE and step.kind in _STRETCHING
                    if target == axis and not (
                        size == shape[axis] if index in alongs else is_stretched
                    ):
                        raise _Flawed(Violation.MIXES)
            if len({each.outer for each in alongs.values()}) > 1:
                raise _Flawed(Violation.MIXES)
            counts = any(each.counts for each in alongs.values())
            outer = next(iter(alongs.values())).outer
            positions.append(SizePosition(axis, outer, counts, self.note_for(step, alongs)))
        return positions

    def _reshaped(
        self, step: TracedNode, along: SizePosition[Note], shape: Sizes
    ) -> SizePosition[Note]:
        """The elements keep their order, so as much must come before the size as did before."""
        before = product((step.input(0).shape or ())[: along.axis]) * along.outer
        for axis, size in enumerate(shape):
            outer = before.divided_by(product(shape[:axis]))
            if outer and size.divided_by(outer * self.size):
                return replace(along, axis=axis, outer=outer)
        raise _Flawed(Violation.MIXES if self._count(shape) == 0 else Violation.NOT_UNDERSTOOD)

    def _created(
        self, step: TracedNode, shape: Sizes, positions: list[SizePosition[Note]]
    ) -> list[SizePosition[Note]]:
        """The positions that the node makes from the size alone, as Expand and Range do."""
        created = []
        for axis, size in enumerate(shape):
            carried = sum(each.axis == axis for each in positions)
            if self.symbol in size.hidden or self._count([size]) > 1 or carried > 1:
                raise _Flawed(Violation.NOT_UNDERSTOOD)
            if self._count([size]) < carried:
                raise _Flawed(Violation.MIXES)
            if self._count([size]) > carried:
                is_repeated = step.kind == "Tile" and (step.input(0).shape or ())[axis] != ONE
                is_plain = size == self.size or step.kind in _BROADCASTS
                if step.kind not in (*_BROADCASTS, "Range", "Slice") or not is_plain:
                    raise _Flawed(Violation.USES_SIZE)
                if is_repeated and not self.may_number and step.input(0).is_data:
                    raise _Flawed(Violation.MIXES)
                note = self.note_for(step, {})
                created.append(SizePosition(axis, counts=step.kind == "Range", note=note))
        return created

    def _count(self, shape: Sizes | list[Size]) -> int:
        return sum(size.symbols.count(self.symbol) for size in shape)

    def _own_lookup(self, step: TracedNode) -> list[SizePosition[Note]] | None:
        """For a Gather where each position takes its own elements, by indices that count them."""
        source, indices = step.input(0), step.input(1)
        looks_up = step.kind == "GatherND" or (step.kind == "Gather" and step.axis(0) == 0)
        if not (looks_up and indices.indices and source.shape) or step.settings.get("batch_dims"):
            return None
        own, counted = self.positions_in(step, 0), self.positions_in(step, 1)
        counting = [each for each in counted if each.counts]
        if len(own) != 1 or len(counting) != 1 or own[0].axis >= len(indices.indices):
            return None
        if (step.kind == "Gather" and len(indices.indices) > 1) or (
            indices.other_columns and self.may_number  # They could point into the padding.
        ):
            return None
        terms = [term for column in indices.indices for term in column]
        inner = source.shape[own[0].axis].divided_by(own[0].outer * self.size)
        column = indices.indices[own[0].axis]
        is_own = inner and Term(self.size, inner) in column and _tile_exactly(column)
        if not is_own or sum(term.limit.depends_on(self.symbol) for term in terms) != 1:
            return None
        others = (t for c in indices.indices if c is not column for t in c)
        if any(term.stride.depends_on(self.symbol) for term in others):
            return None
        if product(term.limit for term in column) != source.shape[own[0].axis]:
            return None
        if indices.other_columns and (len(counted) > 1 or len(column) > 1):
            return None
        return [
            replace(each, counts=False, note=own[0].note if each.counts else None)
            for each in counted
        ]


def _tile_exactly(terms: tuple[Term, ...]) -> bool:
    """Whether the terms are the digits of one number, as `row * width + column` is."""
    left, stride = list(terms), ONE
    while term := next((each for each in left if each.stride == stride), None):
        left.remove(term)
        stride *= term.limit
    return not left
