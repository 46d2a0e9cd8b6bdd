"""Lists, for each operator, the axes along which it treats each position alike and separately.

A map has an entry for each axis of one input: the output's axis that it becomes, or None if the
operator mixes, drops or reorders the positions along it. Other operators are not understood.
"""

from collections.abc import Callable, Collection, Iterable

from npu_serving.compiler.onnx_nodes import REDUCTIONS
from npu_serving.compiler.proofs.tensors import ONE, Size, TracedNode, TracedTensor, as_size

AxisMap = list[int | None]
Rule = Callable[[TracedNode], list[AxisMap] | None]
"""A map for each of the first inputs. The other inputs keep no axis."""

_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid
    HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not
    Or PRelu Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    StringConcat Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
_BY_SAMPLE = """
    AveragePool Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool
    GlobalMaxPool GroupNormalization InstanceNormalization LRN LpPool QLinearConv SpaceToDepth
"""
_BY_TABLE_ROW = """
    Imputer LinearClassifier LinearRegressor Normalizer SVMClassifier SVMRegressor Scaler
    TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor
"""
_TO_THE_END = 999_999
"""Exporters write this or more for a slice that has no end."""


def _kept(tensor: TracedTensor, but: Collection[int] = ()) -> AxisMap:
    return [None if axis in but else axis for axis in range(tensor.rank)]


def _first_only(tensor: TracedTensor) -> AxisMap:
    return _kept(tensor, range(1, tensor.rank))


def _aligned(tensor: TracedTensor, rank: int) -> AxisMap:
    """As broadcasting aligns it with a result of that rank."""
    return list(range(rank - tensor.rank, rank))


def _positive(axes: Iterable[int], rank: int) -> list[int]:
    return [axis % rank for axis in axes]


def _elementwise(step: TracedNode) -> list[AxisMap]:
    rank = max(each.rank for each in step.inputs if each)
    return [_aligned(step.input(index), rank) for index in range(len(step.inputs))]


def _along(usual_axis: int, count: int = 1) -> Rule:
    """For an operator that works along one axis of its first `count` inputs."""
    return lambda step: [
        _kept(step.input(index), [step.axis(usual_axis)])
        for index in range(min(count, len(step.inputs)))
    ]


def _from_axis_on(step: TracedNode, usual_axis: int = -1) -> list[AxisMap]:
    return [_kept(step.input(0), range(step.axis(usual_axis), step.input(0).rank))]


def _normalisation(step: TracedNode) -> list[AxisMap]:
    return [*_from_axis_on(step), *_elementwise(step)[1:]]


def _softmax(step: TracedNode) -> list[AxisMap] | None:
    return _from_axis_on(step, 1) if step.opset < 13 else _along(-1)(step)


def _batch_normalisation(step: TracedNode) -> list[AxisMap]:
    is_training = step.settings.get("training_mode") or len(step.outputs) > 1
    return [_kept(step.input(0), range(step.input(0).rank) if is_training else [1])]


def _quantisation(step: TracedNode) -> list[AxisMap]:
    return [_kept(step.input(0), [step.axis(1)] if step.input(1).rank else ())]


def _dropout(step: TracedNode) -> list[AxisMap] | None:
    is_random = step.has(2) and step.input(2).numbers != [False]
    return None if is_random else [_kept(step.input(0))]


def _max_pool(step: TracedNode) -> list[AxisMap]:
    """Its indices count through the whole batch."""
    return [] if any(step.node.output[1:]) else [_first_only(step.input(0))]


def reduced_axes(step: TracedNode) -> list[int] | None:
    rank = step.input(0).rank
    if step.kind.startswith("Arg"):
        return [step.axis(0)]
    axes = step.listed("axes", 1)
    if axes is None or any(isinstance(each, Size) for each in axes):
        return None
    if axes or step.settings.get("noop_with_empty_axes"):
        return _positive(axes, rank)
    return [*range(rank)]


def _without(tensor: TracedTensor, axes: Collection[int]) -> AxisMap:
    """The other axes move up."""
    left = [axis for axis in range(tensor.rank) if axis not in axes]
    return [left.index(axis) if axis in left else None for axis in range(tensor.rank)]


def _reduce(step: TracedNode) -> list[AxisMap] | None:
    if (axes := reduced_axes(step)) is None:
        return None
    return [(_kept if step.settings.get("keepdims", 1) else _without)(step.input(0), axes)]


def _cumulative(step: TracedNode) -> list[AxisMap] | None:
    axis = step.input(1).numbers
    return axis and [_kept(step.input(0), _positive(axis, step.input(0).rank))]


def _squeeze(step: TracedNode) -> list[AxisMap] | None:
    """With no axes, it would also drop a batch of one row."""
    axes, source = step.listed("axes", 1), step.input(0)
    if not axes:
        is_fixed = axes is not None and all(size.number for size in source.shape or ())
        return [] if is_fixed else None
    return [_without(source, _positive(axes, source.rank))]


def _unsqueeze(step: TracedNode) -> list[AxisMap] | None:
    if not (axes := step.listed("axes", 1)):
        return None
    rank = step.input(0).rank + len(axes)
    return [[axis for axis in range(rank) if axis not in _positive(axes, rank)]]


def _transpose(step: TracedNode) -> list[AxisMap]:
    rank = step.input(0).rank
    order = step.settings.get("perm", range(rank)[::-1])
    return [[order.index(axis) for axis in range(rank)]]


def _matmul(step: TracedNode, second: int = 1) -> list[AxisMap]:
    left, right = step.input(0), step.input(second)
    stacked = max(left.rank, right.rank, 2) - 2
    rows, columns = stacked, stacked + (left.rank > 1)
    maps: list[AxisMap] = [[] for _ in range(second + 1)]
    maps[0] = [*range(stacked - left.rank + 2, stacked), rows, None] if left.rank > 1 else [None]
    maps[second] = (
        [*range(stacked - right.rank + 2, stacked), None, columns] if right.rank > 1 else [None]
    )
    return maps


def _gemm(step: TracedNode) -> list[AxisMap]:
    left: AxisMap = [None, 0] if step.settings.get("transA") else [0, None]
    right: AxisMap = [1, None] if step.settings.get("transB") else [None, 1]
    return [left, right, _aligned(step.input(2), 2)]


def _einsum(step: TracedNode) -> list[AxisMap] | None:
    terms, arrow, result = step.settings["equation"].replace(" ", "").partition("->")
    words = terms.split(",")
    if not arrow or any(len(set(word)) < len(word.replace("...", ".")) for word in words):
        return None
    hidden = [step.input(n).rank - len(word.replace("...", "")) for n, word in enumerate(words)]
    digits = "0123456789"[: max(hidden)]
    result = result.replace("...", digits)
    words = [
        w.replace("...", digits[len(digits) - n :]) for w, n in zip(words, hidden, strict=True)
    ]
    return [[result.index(each) if each in result else None for each in word] for word in words]


def _gather(step: TracedNode) -> list[AxisMap]:
    axis, extra = step.axis(0), step.input(1).rank
    after = range(axis + extra, step.input(0).rank + extra - 1)
    return [[*range(axis), None, *after], [*range(axis, axis + extra)]]


def _gather_elements(step: TracedNode) -> list[AxisMap]:
    return [_kept(step.input(0), [step.axis(0)]), _kept(step.input(1))]


def _gather_nd(step: TracedNode) -> list[AxisMap] | None:
    source, indices = step.input(0), step.input(1)
    if (depth := (indices.shape or (ONE,))[-1].number) is None:
        return None
    shared = step.settings.get("batch_dims", 0)
    after = range(indices.rank - 1, indices.rank - 1 + source.rank - shared - depth)
    return [[*range(shared), *[None] * depth, *after], [*range(indices.rank - 1), None]]


def _scatter_nd(step: TracedNode) -> list[AxisMap] | None:
    """The axes that the indices address are mixed. Those after them are copied alike."""
    source, indices = step.input(0), step.input(1)
    if (depth := (indices.shape or (ONE,))[-1].number) is None:
        return None
    updates: AxisMap = [*[None] * (indices.rank - 1), *range(depth, source.rank)]
    return [_kept(source, range(depth)), [], updates]


def slices(step: TracedNode) -> dict[int, tuple[Size, Size, Size]] | None:
    """The start, end and step along each axis that a Slice names."""
    names = enumerate(("starts", "ends", "axes", "steps"), start=1)
    starts, ends, axes, steps = (step.listed(name, index) for index, name in names)
    if starts is None or ends is None or axes is None or steps is None:
        return None
    axes = _positive(axes or range(len(starts)), step.input(0).rank)
    spans = zip(starts, ends, steps or [1] * len(starts), strict=True)
    return {
        axis: (as_size(start), as_size(end), as_size(stride))
        for axis, (start, end, stride) in zip(axes, spans, strict=True)
    }


def _slice(step: TracedNode) -> list[AxisMap] | None:
    if (spans := slices(step)) is None:
        return None
    shape, cut = step.input(0).shape or (), []
    for axis, (start, end, stride) in spans.items():
        whole = max(_TO_THE_END, shape[axis].number or 0)
        is_all = end == shape[axis] or (end.number or 0) >= whole
        if not (is_all and start.number == 0 and stride == ONE):
            cut.append(axis)
    return [_kept(step.input(0), cut)]


def _pad(step: TracedNode) -> list[AxisMap] | None:
    pads, rank = step.listed("pads", 1), step.input(0).rank
    axes = step.input(3).numbers if step.has(3) else range(rank)
    if pads is None or axes is None:
        return None
    pairs = zip(_positive(axes, rank), pads, pads[len(axes) :], strict=False)
    return [_kept(step.input(0), [axis for axis, *ends in pairs if ends != [0, 0]])]


def _resize(step: TracedNode) -> list[AxisMap] | None:
    source, index = step.input(0), 1 if step.opset < 11 else 3 if step.has(3) else 2
    given = step.listed("scales", index)
    if not given or "tf_crop_and_resize" in step.settings.values():
        return None
    axes = _positive(step.settings.get("axes", range(source.rank)), source.rank)
    is_free = step.settings.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    same = [
        is_free and (as_size(value) == (source.shape or ())[axis] if index == 3 else value == 1)
        for axis, value in zip(axes, given, strict=True)
    ]
    return [_kept(source, [axis for axis, is_same in zip(axes, same, strict=True) if not is_same])]


def _tile(step: TracedNode) -> list[AxisMap] | None:
    """Repeating an axis of one position is broadcasting."""
    if (repeats := step.listed("", 1)) is None:
        return None
    pairs = enumerate(zip(step.input(0).shape or (), map(as_size, repeats), strict=True))
    return [_kept(step.input(0), [axis for axis, pair in pairs if ONE not in pair])]


def _expand(step: TracedNode) -> list[AxisMap] | None:
    sizes, source = step.listed("", 1), step.input(0)
    return None if sizes is None else [_aligned(source, max(len(sizes), source.rank))]


def _one_hot(step: TracedNode) -> list[AxisMap]:
    axis = step.settings.get("axis", -1) % (step.input(0).rank + 1)
    return [[each + (each >= axis) for each in range(step.input(0).rank)]]


def _recurrent(step: TracedNode) -> list[AxisMap] | None:
    """The maps are for the last states. `for_output` moves them for the output of every step."""
    if step.settings.get("layout"):
        return None
    return [[None, 1, None], [], [], [], [1], [None, 1, None], [None, 1, None]]


def _attention(step: TracedNode) -> list[AxisMap]:
    mask = [axis if axis == 0 else None for axis in _aligned(step.input(3), 4)]
    return [mask if n == 3 else _first_only(step.input(n)) for n in range(len(step.inputs))]


def _samples_in(*positions: int) -> Rule:
    """For an operator whose first axis counts samples in these inputs."""
    return lambda step: [
        _first_only(step.input(index)) if index in positions else []
        for index in range(max(positions) + 1)
    ]


def _table_rows(step: TracedNode) -> list[AxisMap] | None:
    """With one axis, the input is a single row."""
    return [_first_only(step.input(0))] if step.input(0).rank == 2 else None


def for_output(step: TracedNode, maps: list[AxisMap], number: int) -> list[AxisMap]:
    if step.kind in ("GRU", "LSTM", "RNN") and number == 0:
        return [[axis and axis + 1 for axis in each] for each in maps]
    return maps


RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(_BY_SAMPLE.split(), _samples_in(0)),
    **dict.fromkeys((f"ai.onnx.ml::{kind}" for kind in _BY_TABLE_ROW.split()), _table_rows),
    **dict.fromkeys((*REDUCTIONS, "ArgMax", "ArgMin"), _reduce),
    **dict.fromkeys(("CastLike", "ai.onnx.ml::LabelEncoder"), lambda s: [_kept(s.input(0))]),
    **dict.fromkeys(("ConstantOfShape", "Flatten", "Range", "Reshape"), lambda step: []),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _quantisation),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _normalisation),
    **dict.fromkeys(("LpNormalization", "TopK"), _along(-1)),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matmul),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Attention": _attention,
    "BatchNormalization": _batch_normalisation,
    "Concat": lambda step: _along(0, len(step.inputs))(step),
    "CumSum": _cumulative,
    "DeformConv": _samples_in(0, 2, 4),
    "Dropout": _dropout,
    "DynamicQuantizeLinear": lambda step: [],  # All rows share one scale.
    "Einsum": _einsum,
    "Expand": _expand,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "GridSample": _samples_in(0, 1),
    "MaxPool": _max_pool,
    "OneHot": _one_hot,
    "Pad": _pad,
    "QLinearMatMul": lambda step: _matmul(step, second=3),
    "STFT": _samples_in(0),
    "ScatterElements": _along(0, 3),
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Split": _along(0),
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": lambda step: [_kept(step.input(0), range(step.input(0).rank)[-2:])],
    "Unsqueeze": _unsqueeze,
}
