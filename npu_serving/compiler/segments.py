"""Divides a Paddle program into segments that can be compared with their ONNX forms one by one.

It is cut before each operator that decides something, saturates or magnifies rounding.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from npu_serving.core.errors import one_line
from npu_serving.formats.program import NMS_KINDS, OperatorNode, ProgramCut, Variable

_ORDERS = re.compile(r".*nms\d?|top_?k(_v2)?|argsort")
_COMPARES = re.compile(r"(less|greater)_(than|equal)|(not_)?equal")
_DECIDES = re.compile(
    rf"{_ORDERS.pattern}|{_COMPARES.pattern}|arg_?(max|min)|where_index|nonzero|unique|cast|round"
    r"|floor|ceil|sign|.*_mod|remainder|.*floor_?div.*|yolo_box|quantize_linear"
)
_CURVES = re.compile(
    r"b?relu6?|thresholded_relu|clip|.*sigmoid|.*tanh|.*shrink|.*softmax|softplus|m(ax|in)imum"
    r"|elementwise_(max|min|div)|divide|exp|log\d*|sin|cos|tan|.*pow|reciprocal|r?sqrt|rnn"
    r"|(layer|instance|group|p)_norm|grid_sampler?"
)
_SIZED_BY_DATA = re.compile(r".*nms\d?|where_index|nonzero|unique|masked_select")
_PLUMBING = {"feed", "data", "fetch", "assign", "full", "full_int_array", "fill_constant"}
_PREFIX = "npu_serving_segment_"


@dataclass(frozen=True)
class Segment:
    """The operators that lead to one tensor, back to the nearest cuts or the model's inputs."""

    kinds: frozenset[str] = frozenset()
    cuts: frozenset[str] = frozenset()

    def __or__(self, other: "Segment") -> "Segment":
        return Segment(self.kinds | other.kinds, self.cuts | other.cuts)

    def __str__(self) -> str:
        return one_line(", ".join(sorted(self.kinds - _PLUMBING)), 200)

    @property
    def decides(self) -> bool:
        return any(map(_DECIDES.fullmatch, self.kinds))

    @property
    def is_sized_by_data(self) -> bool:
        return any(map(_SIZED_BY_DATA.fullmatch, self.kinds))


class Division:
    """A cut tensor is fetched under its name, and its reader is fed `fed_name` of that."""

    def __init__(self, nodes: Sequence[OperatorNode]) -> None:
        self.cuts: dict[int, ProgramCut] = {}
        self.segments: dict[str, Segment] = {}
        """Of each cut tensor, and of each output that depends on the values of the inputs."""
        self.ordered: set[str] = set()
        """The cut tensors whose values are put in order."""
        self.boxes: set[str] = set()
        self._leading = defaultdict[str, Segment](Segment)
        for node in nodes:
            if node.place is not None:
                self._add(node, node.place)

    def _add(self, node: OperatorNode, place: int) -> None:
        segment, fetched = Segment(frozenset({node.kind})), dict[str, str]()
        for each in node.all_inputs:
            before = self._leading[each.name]
            # What follows NMS is left whole, since made-up values would change its shapes.
            if not _is_worth_cutting(node, each) or before.is_sized_by_data:
                segment |= before
                continue
            name = fetched.setdefault(each.name, f"{_PREFIX}{place}_{len(fetched)}")
            self.segments[name] = before
            segment |= Segment(cuts=frozenset({name}))
            if node.kind in NMS_KINDS and each in node.operands("BBoxes", 0):
                self.boxes.add(name)
            elif _ORDERS.fullmatch(node.kind):
                self.ordered.add(name)
        if fetched:
            self.cuts[place] = ProgramCut(
                fetched, {own: fed_name(name) for own, name in fetched.items()}
            )
        if node.kind == "fetch" and node.x.is_data:
            self.segments[node.attributes.get("name", node.x.name)] = segment
        self._leading.update({each.name: segment for each in node.all_outputs})


def fed_name(cut: str) -> str:
    return f"{cut}_fed"


def _is_worth_cutting(node: OperatorNode, operand: Variable) -> bool:
    # PIR passes the states of an `rnn` as a list, which cannot be fed.
    if not operand.is_data or (node.kind == "rnn" and operand != node.x):
        return False
    if operand.is_integer:
        return bool(_COMPARES.fullmatch(node.kind) or _ORDERS.fullmatch(node.kind))
    return operand.is_float and bool(_DECIDES.fullmatch(node.kind) or _CURVES.fullmatch(node.kind))
