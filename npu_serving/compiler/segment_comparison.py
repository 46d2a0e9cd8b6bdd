"""Compares a conversion with Paddle segment by segment, where its outputs cannot settle it.

Each segment gets Paddle's own values on both sides, so rounding cannot pass from one to the next.
A segment whose result never varies is then given values that make it vary.
The program is cut before each operator that decides something, saturates or magnifies rounding.
"""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from npu_serving.compiler import agreement
from npu_serving.compiler.forked import ForkedModel
from npu_serving.compiler.onnx_session import Run
from npu_serving.core.errors import ServingError, one_line
from npu_serving.core.spec import ModelFiles, ModelSpec
from npu_serving.core.tensors import Array, Tensors
from npu_serving.formats.paddle_model import cut_program, read_nodes, read_program, stage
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
_TRIVIAL_OPERATORS = {"feed", "data", "fetch", "assign", "full", "full_int_array", "fill_constant"}
_PREFIX = "npu_serving_segment_"


_TOLERANCE = agreement.TOLERANCE / 10
"""Rounding has little chance to add up within one segment."""
_TIMES_THE_PERTURBATION = 10
_FORCED_VALUES, _FORCED_SCALES = 64, (1, 10, 1e3, 1e6)
_ALWAYS_FORCED = 2
"""The larger scales are unlike real values, so they are tried only until a result varies."""
_VALUES_KEPT = 100_000
_LARGEST_LOGIT = 30
"""A YOLO box's size is exp(logit), which overflows for made-up inputs but not for real ones."""


@dataclass(frozen=True)
class Segment:
    """The operators that lead to one tensor, back to the nearest cuts or the model's inputs."""

    kinds: frozenset[str] = frozenset()
    cuts: frozenset[str] = frozenset()

    def __or__(self, other: "Segment") -> "Segment":
        return Segment(self.kinds | other.kinds, self.cuts | other.cuts)

    def __str__(self) -> str:
        return one_line(", ".join(sorted(self.kinds - _TRIVIAL_OPERATORS)), 200)

    @property
    def decides(self) -> bool:
        return any(map(_DECIDES.fullmatch, self.kinds))

    @property
    def is_sized_by_data(self) -> bool:
        return any(map(_SIZED_BY_DATA.fullmatch, self.kinds))


class Segmentation:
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
            if node.index is not None:
                self._add(node, node.index)

    def _add(self, node: OperatorNode, index: int) -> None:
        segment, fetched = Segment(frozenset({node.kind})), dict[str, str]()
        for each in node.all_inputs:
            before = self._leading[each.name]
            # What follows NMS is left whole, since made-up values would change its shapes.
            if not _is_worth_cutting(node, each) or before.is_sized_by_data:
                segment |= before
                continue
            name = fetched.setdefault(each.name, f"{_PREFIX}{index}_{len(fetched)}")
            self.segments[name] = before
            segment |= Segment(cuts=frozenset({name}))
            if node.kind in NMS_KINDS and each in node.operands("BBoxes", 0):
                self.boxes.add(name)
            elif _ORDERS.fullmatch(node.kind):
                self.ordered.add(name)
        if fetched:
            fed = {own: fed_name(name) for own, name in fetched.items()}
            self.cuts[index] = ProgramCut(fetched, fed)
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


class ConversionDiffers(Exception):
    """The conversion is wrong, and the message says how."""


class SegmentComparison(ExitStack):
    """Is used in a `with`. It raises ConversionDiffers, or ServingError if a side fails."""

    def __init__(self, spec: ModelSpec, scratch: Path) -> None:
        super().__init__()
        self._spec, self._scratch = spec, scratch
        self._nodes = read_nodes(spec.files.format, self._staged().graph)
        self._segmentation = Segmentation(self._nodes)
        self._segments = self._segmentation.segments
        self._seen = defaultdict[str, list[Array]](list)

    def may_vary(self, name: str) -> bool:
        """Whether that tensor may be constant only because no sample has made it vary."""
        return name in self._segments and bool(self._segments[name].cuts)

    def load(self, paddle: Callable[[ModelSpec], Run], onnx: Callable[[ModelSpec], Run]) -> None:
        cuts = self._segmentation.cuts
        whole = self._with_cuts({index: replace(cut, fed={}) for index, cut in cuts.items()})
        apart = self._with_cuts(cuts)
        self._onnx = self.enter_context(closing(ForkedModel(lambda: onnx(apart))))
        self._paddle = self.enter_context(closing(ForkedModel(lambda: paddle(apart))))
        self._whole = self.enter_context(closing(ForkedModel(lambda: paddle(whole))))

    def compare(self, inputs: Tensors) -> Tensors:
        """Returns the inputs, with Paddle's values at the cuts."""
        inner = self._whole.run(inputs)
        names = [name for cut in self._segmentation.cuts.values() for name in cut.fetched.values()]
        feed = {**inputs, **{fed_name(name): inner[name] for name in names}}
        self._compare(feed, self._segments)
        return feed

    def force_to_vary(self, feed: Tensors, outputs: Sequence[str]) -> Segment | None:
        """Tries the constant segments before each output. Returns one whose output stays so."""
        random, waiting = np.random.default_rng(0), list(outputs)
        for name in waiting:
            cuts = sorted(self._segments[name].cuts)
            new = (cut for cut in cuts if self.may_vary(cut) and cut not in waiting)
            waiting += [cut for cut in new if not self._varies(cut)]
            changed = [fed_name(cut) for cut in cuts if cut not in self._segmentation.boxes]
            for turn, values in enumerate(self._forcing_values(random)):
                if turn >= _ALWAYS_FORCED and self._varies(name):
                    break
                forced = {each: _with_some_replaced(feed[each], values, random) for each in changed}
                with suppress(ServingError):
                    self._compare({**feed, **forced}, [name])
        return next((self._segments[name] for name in outputs if not self._varies(name)), None)

    def _varies(self, name: str) -> bool:
        return agreement.varies(self._seen[name])

    def _forcing_values(self, random: np.random.Generator) -> Iterator[Array]:
        """Ever larger ones, and then the program's own numbers, for a test of equality."""
        for scale in _FORCED_SCALES:
            yield random.uniform(-scale, scale, _FORCED_VALUES)
        constants = (node for node in self._nodes if node.kind in ("full", "fill_constant"))
        numbers = np.unique([0, *(node.attributes.get("value", 0) for node in constants)])
        for _ in range(min(len(numbers), _FORCED_VALUES)):
            yield (numbers := np.roll(numbers, 1))

    def _compare(self, feed: Tensors, names: Iterable[str]) -> None:
        ordered = map(fed_name, self._segmentation.ordered)
        feed = {**feed, **{name: _without_ties(feed[name]) for name in ordered}}
        feed |= {name: _with_area(feed[name]) for name in map(fed_name, self._segmentation.boxes)}
        yolo = (each for each in self._segments.values() if "yolo_box" in each.kinds)
        for head in (fed_name(cut) for each in yolo for cut in each.cuts):
            if feed[head].ndim == 4:
                feed[head] = np.clip(feed[head], -_LARGEST_LOGIT, _LARGEST_LOGIT)
        expected, actual = self._paddle.run(feed), self._onnx.run(feed)
        for name in names:
            segment, wanted, got = self._segments[name], expected[name], actual[name]
            how = agreement.disagreement(wanted, got, _TOLERANCE, bool(segment.kinds & NMS_KINDS))
            if how and (segment.decides or not self._is_rounding(feed, name, wanted, got)):
                raise ConversionDiffers(f"the result of its operators {segment} {how}")
            self._seen[name].append(wanted.ravel()[:_VALUES_KEPT].copy())

    def _is_rounding(self, feed: Tensors, name: str, expected: Array, actual: Array) -> bool:
        """Whether Paddle's own result moves as far when the last digit of its inputs changes."""
        if expected.dtype.kind != "f" or expected.shape != actual.shape:
            return False
        moved = self._paddle.run(agreement.perturbed(feed))[name]
        known = np.isfinite(expected) & np.isfinite(moved)
        error, change = (np.abs(each - expected)[known].max(initial=0) for each in (actual, moved))
        return bool(0 < error <= _TIMES_THE_PERTURBATION * change)

    def _staged(self) -> ModelFiles:
        files = self._spec.files
        graph, weights = stage(files, Path(tempfile.mkdtemp(dir=self._scratch)))
        return ModelFiles(files.format, graph, (weights,) if files.weights else ())

    def _with_cuts(self, cuts: Mapping[int, ProgramCut]) -> ModelSpec:
        files = self._staged()
        cut_program(files.format, files.graph, cuts)
        signature = read_program(files.format, files.graph).signature
        return replace(self._spec, files=files, signature=signature)


def _with_some_replaced(values: Array, new: Array, random: np.random.Generator) -> Array:
    """Only a few values change, since thousands of boxes that all pass would be slow to sort."""
    changed = values.copy()
    positions = random.permutation(values.size)[:_FORCED_VALUES]
    changed.flat[positions] = np.resize(new, len(positions))
    return changed


def _with_area(boxes: Array) -> Array:
    """Made-up inputs can give boxes with no area, whose overlap is 0 over 0, and so undefined."""
    if boxes.shape[-1:] != (4,):
        return boxes
    near, far = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([near, np.where(far > near, far, near + 1)], axis=-1)


def _without_ties(values: Array) -> Array:
    """With equal values moved apart in their last digits, since any order of those is right."""
    if values.dtype.kind == "f":
        # Read as integers, the floats of one sign are in order. A zero would become denormal.
        bits = np.where(values == 0, 1e-20, values).astype(values.dtype).view(f"i{values.itemsize}")
        sign = np.iinfo(bits.dtype).min
        apart = _without_ties(np.where(bits < 0, sign - bits, bits))
        floats = np.where(apart < 0, sign - apart, apart).astype(bits.dtype).view(values.dtype)
        return np.where(np.isfinite(values), floats, values)
    order, steps = np.argsort(values, axis=None, kind="stable"), np.arange(values.size)
    result = values.copy()
    result.flat[order] = np.maximum.accumulate(values.flat[order] - steps) + steps
    return result
