"""Chooses a gear for a request. A gear is a set of input shapes that an `.om` is compiled for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal

from npu_serving.core.tensors import OPEN, Array, Shape, Shapes, Tensors

Axis = tuple[str, int]
"""A tensor's name, and the number of one of its axes."""

_MOST_LISTED = 12


@dataclass(frozen=True)
class Padding:
    """Records a proof that values may be appended along some axes other than the batch."""

    groups: tuple[tuple[Axis, ...], ...]
    """The input axes that may be padded. Those in one group must come with the same size."""
    crops: tuple[tuple[Axis, Axis], ...]
    """Each output axis that grows with the padding, and the input axis whose size it has."""
    ones: tuple[str, ...] = ()
    """The inputs that are padded with ones, as a mask of the padding is. Others get zeros."""
    masks: tuple[str, ...] = ()
    """The inputs that hide padding from a softmax. A row must leave one position unhidden."""

    @classmethod
    def from_json(cls, facts: Mapping[str, Any]) -> "Padding":
        return cls(
            groups=tuple(tuple(map(tuple, group)) for group in facts["groups"]),
            crops=tuple((tuple(output), tuple(source)) for output, source in facts["crops"]),
            ones=tuple(facts.get("ones", ())),
            masks=tuple(facts.get("masks", ())),
        )


@dataclass(frozen=True)
class Gears:
    """Is the `Coverage` of a model that takes a fixed list of shapes."""

    shapes: tuple[Shapes, ...]
    batched: tuple[str, ...]
    """The inputs whose first axis counts rows."""
    padding: Padding | None = None
    ignored: Shapes = field(default_factory=dict)
    """A shape for each input that the compiled graph does not read."""
    may_join: bool = True
    """False if the outputs' shapes depend on the data, so that their rows may be boxes."""
    made_by: Literal["server", "convert", "user"] = "server"
    """Who chose the shapes, and so who can add one."""

    def rows(self, shapes: Shapes) -> int:
        names = self.batched or self.shapes[0]
        return next((shapes[name][0] for name in names if shapes[name]), 1)

    @property
    def max_rows(self) -> int:
        return max(map(self.rows, self.shapes)) if self.may_join else 1

    @property
    def example(self) -> Shapes:
        return {**self.ignored, **min(self.shapes, key=self._cost)}

    def choose(self, shapes: Shapes, pad_rows: bool = True) -> int | None:
        """The index of the gear to run in. Rows are padded only if no gear has just as many."""
        if not self._is_regular(shapes):
            return None
        free = {(name, 0) for name in self.batched if pad_rows}
        if self.padding and self._groups_agree(self.padding, shapes):
            free.update(axis for group in self.padding.groups for axis in group)
        fitting = (index for index, gear in enumerate(self.shapes) if _fits(shapes, gear, free))
        return min(fitting, key=lambda index: self._cost(self.shapes[index]), default=None)

    def filler(self, name: str) -> int:
        """The value that this input is padded with, along any axis but the first."""
        return int(self.padding is not None and name in self.padding.ones)

    def cropped(self, outputs: Tensors, shapes: Shapes, gear: int) -> dict[str, Array]:
        """The results for inputs of these shapes, without what padding to the gear has added."""
        results = dict(outputs)
        rows, padded_rows = self.rows(shapes), self.rows(self.shapes[gear])
        for name, values in outputs.items():
            if rows < padded_rows and values.shape[:1] == (padded_rows,):
                results[name] = values[:rows]
        for (name, axis), (source, source_axis) in self.padding.crops if self.padding else ():
            if name in results:
                whole = (slice(None),) * axis
                results[name] = results[name][(*whole, slice(shapes[source][source_axis]))]
        return results

    def why_not(self, shapes: Shapes, pad_rows: bool) -> str | None:
        if self.choose(shapes, pad_rows) is not None:
            return None
        taken = {name: shapes[name] for name in self.shapes[0] if name in shapes}
        reason = f"{format_shapes(taken)} fits no gear; the card has {self}"
        if self.choose(shapes) is not None:
            return f"{reason}, and rows cannot be padded, since they may affect each other"
        return reason

    def gear_for(self, shapes: Shapes) -> str:
        if self.made_by == "user":
            taken = {name: shapes[name] for name in self.shapes[0] if name in shapes}
            return f"a gear for {format_shapes(taken)} to the options that atc gets"
        flag = self._flag_for(shapes)
        return flag if self.made_by == "server" else f"{flag} to npu-serving convert"

    def _flag_for(self, shapes: Shapes) -> str:
        if self._is_regular(shapes):
            rows, most = self.rows(shapes), self._row_counts()[-1]
            at_most = {name: (most, *shapes[name][1:]) for name in self.batched}
            if self.choose({**shapes, **at_most}) is not None:
                return f"--batch_gears {_joined(sorted({*self._row_counts(), rows}))}"
        return f"--shape_gears '{format_shapes(self._without_rows(shapes))}'"

    def __str__(self) -> str:
        kinds = list(dict.fromkeys(format_shapes(self._without_rows(gear)) for gear in self.shapes))
        distinct = set(map(format_shapes, self.shapes))
        has_every_pair = len(kinds) * len(self._row_counts()) == len(distinct)
        is_crossed = self.batched and has_every_pair
        listed = kinds if is_crossed else list(map(format_shapes, self.shapes))
        text = " or ".join(listed[:_MOST_LISTED]) + (" ..." if listed[_MOST_LISTED:] else "")
        return f"batch gears {_joined(self._row_counts())} of {text}" if is_crossed else text

    def _row_counts(self) -> list[int]:
        return sorted(set(map(self.rows, self.shapes)))

    def _without_rows(self, shapes: Shapes) -> Shapes:
        return {
            name: (OPEN, *shapes[name][1:]) if name in self.batched else shapes[name]
            for name in self.shapes[0]
            if name in shapes
        }

    def _cost(self, gear: Shapes) -> tuple[int, int]:
        return self.rows(gear), sum(map(prod, gear.values()))

    def _is_regular(self, shapes: Shapes) -> bool:
        """Padding must not hide a mismatch that the graph would have refused."""
        for name, shape in self.shapes[0].items():
            if name not in shapes or len(shapes[name]) != len(shape) or 0 in shapes[name]:
                return False
        return len({shapes[name][0] for name in self.batched}) <= 1

    @staticmethod
    def _groups_agree(padding: Padding, shapes: Shapes) -> bool:
        sizes = ({shapes[name][axis] for name, axis in group} for group in padding.groups)
        return all(len(size) == 1 for size in sizes)


@dataclass(frozen=True)
class AnyShapeUnbatched:
    """Is the `Coverage` of a shape range whose graph we have not seen.

    Its output rows may be boxes, which no probe can rule out, so requests are never joined.
    """

    example: Shapes
    max_rows: int = 1

    def why_not(self, shapes: Shapes, pad_rows: bool) -> str | None:
        return None

    def gear_for(self, shapes: Shapes) -> str:
        return f"--shape_gears '{format_shapes(shapes)}'"


def _fits(shapes: Shapes, gear: Shapes, free: set[Axis]) -> bool:
    return all(
        size == room or (size < room and (name, axis) in free)
        for name, shape in gear.items()
        for axis, (size, room) in enumerate(zip(shapes[name], shape, strict=True))
    )


def common_shape(shapes: Iterable[Shape]) -> Shape:
    """OPEN where they differ."""
    return tuple(sizes[0] if len(set(sizes)) == 1 else OPEN for sizes in zip(*shapes, strict=True))


def format_shapes(shapes: Mapping[str, Shape]) -> str:
    """As `atc` spells shapes: `ids:-1,128;mask:-1,128`."""
    return ";".join(f"{name}:{_joined(shape)}" for name, shape in shapes.items())


def _joined(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))
