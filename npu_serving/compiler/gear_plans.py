"""Chooses the shapes to compile, and how: as gears, a shape range, or a static file each."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Literal

from npu_serving.compiler.gears import common_shape, format_shapes
from npu_serving.core.errors import bad_setup, quoted, unsupported
from npu_serving.core.spec import EngineOptions, Signature, TensorSpec
from npu_serving.core.tensors import OPEN, STRING, Shape, Shapes

_SEQUENCE_LENGTHS = (32, 64, 128, 256, 512)
_IMAGE_SIDES = (224, 640)


_MOST_GEARS = 100
_MOST_VALUES_IN_A_BATCH = 8 << 20
_QUANTISED = frozenset({"QuantizeLinear", "DequantizeLinear", "AscendQuant"})


@dataclass(frozen=True)
class WantedGears:
    """Lists the shapes that are worth compiling. Each leaves the batch axis OPEN."""

    graph: Shapes
    """The graph's own shapes, with all their open axes."""
    named: tuple[Shapes, ...] = ()
    """Shapes that the user, the graph or the model's config gives in full."""
    guessed: tuple[Shapes, ...] = ()
    unlisted_axes: int = 0
    """The most open axes in one input, batch apart, if the user has listed no sizes for them."""

    @property
    def open_images(self) -> bool:
        return self.unlisted_axes > 1


def wanted_shapes(signature: Signature, options: EngineOptions) -> WantedGears:
    graph = {spec.name: _graph_shape(spec) for spec in signature.inputs}
    if options.shape_gears:
        listed = [_completed(gear, signature, graph) for gear in options.shape_gears]
        return WantedGears(graph, tuple(listed))
    most_open = max((shape[1:].count(OPEN) for shape in graph.values()), default=0)
    if not most_open:
        return WantedGears(graph, (graph,))
    hinted = {spec.name: _hinted(spec, graph[spec.name]) for spec in signature.inputs}
    named = tuple(_completed(gear, signature, graph) for gear in options.likely_shapes)
    named = named or (() if any(OPEN in shape[1:] for shape in hinted.values()) else (hinted,))
    sizes = _SEQUENCE_LENGTHS if most_open == 1 else () if named else _IMAGE_SIDES
    guessed = [{name: _filled(shape, size) for name, shape in graph.items()} for size in sizes]
    return WantedGears(graph, named, tuple(g for g in guessed if g not in named), most_open)


def batch_sizes(options: EngineOptions, step: int = 2) -> list[int]:
    """The user's, or else the powers of `step` and the largest batch. One is always there."""
    if any(rows < 1 for rows in options.batch_gears):
        raise bad_setup(f"batch_gears must be 1 or more, not {min(options.batch_gears)}")
    most = max(options.max_batch_size, 1)
    powers = [step**power for power in range(most.bit_length()) if step**power < most]
    return sorted({1, *(options.batch_gears or [*powers, most])})


def with_rows(shapes: Shapes, rows: int) -> dict[str, Shape]:
    return {
        name: (rows, *shape[1:]) if shape[:1] == (OPEN,) else shape
        for name, shape in shapes.items()
    }


def _graph_shape(spec: TensorSpec) -> Shape:
    if spec.has_lod or spec.dtype == STRING:
        kind = "sequence offsets (LoD)" if spec.has_lod else "text"
        raise unsupported(f"input {spec.name!r} has {kind}, which atc lacks")
    if spec.shape is not None:
        return spec.shape
    if spec.declared_shape:
        return (OPEN, *spec.declared_shape)
    raise unsupported(f"atc needs the rank of input {spec.name!r}; export the model with its shape")


def _hinted(spec: TensorSpec, shape: Shape) -> Shape:
    hint = spec.declared_shape
    if len(hint) == len(shape):
        hint = hint[1:]
    if not shape or len(hint) != len(shape) - 1:
        return shape
    sizes = zip(shape[1:], hint, strict=True)
    # The stock tools write 1 for an axis that they know nothing of.
    return (shape[0], *(guess if size == OPEN and guess > 1 else size for size, guess in sizes))


def _filled(shape: Shape, open_size: int) -> Shape:
    return (*shape[:1], *(open_size if size == OPEN else size for size in shape[1:]))


def _completed(gear: Shapes, signature: Signature, graph: Shapes) -> Shapes:
    names = {spec.public_name: spec.name for spec in signature.inputs} | {n: n for n in graph}
    shapes = dict(graph)
    for given, shape in gear.items():
        if given not in names:
            raise bad_setup(f"shape_gears names {quoted(given)}; the inputs are {', '.join(names)}")
        own = graph[names[given]]
        if len(shape) != len(own) or not all(map(_allows, own, shape)):
            raise bad_setup(f"shape_gears gives {given!r} {list(shape)}; the model has {list(own)}")
        shapes[names[given]] = tuple(
            size if size != OPEN else fixed for size, fixed in zip(shape, own, strict=True)
        )
    for name, shape in shapes.items():
        if OPEN in shape[1:]:
            raise bad_setup(
                f"shape_gears leaves {name!r} as {list(shape)}; only the batch may be -1"
            )
    return shapes


def _allows(own: int, size: int) -> bool:
    return size == OPEN or (size > 0 and own in (OPEN, size))


@dataclass(frozen=True)
class CompilePlan:
    """Describes one way to give a model's shapes to `atc`."""

    kind: Literal["gears", "a shape range", "fixed shapes", "the given atc options"]
    runs: tuple[tuple[str, ...], ...]
    """The shape flags for each run of `atc`. Each run makes one file."""
    gears: int = 1
    """How many sets of shapes each run compiles."""


def plans(
    wanted: WantedGears,
    options: EngineOptions,
    chip: str,
    operators: Collection[str],
    pads: bool,
    is_sized_by_data: bool = False,
) -> list[CompilePlan]:
    """`pads` says that padding the open axes is proved harmless."""
    shapes = [*wanted.named, *(wanted.guessed if pads or not wanted.named else ())]
    options = _with_sensible_batch(options, shapes)
    has_aipp = options.aipp_config is not None
    can_gear = not is_sized_by_data and not is_quantised(operators)
    is_open = any(OPEN in shape for shape in wanted.graph.values())
    geared, ranged, fixed = [], [], []
    if can_gear and not (has_aipp and len(shapes) > 1):
        # Each gear is compiled on its own, so with several shapes the batch sizes are thinned.
        geared = _geared(_crossed(shapes, batch_sizes(options, 2 if len(shapes) == 1 else 4)))
    if is_open and not has_aipp and has_ranges(chip):
        ranged = [CompilePlan("a shape range", (_shape_flags(wanted.graph),))]
    if shapes:
        # Each file holds its own copy of the weights.
        is_cheap = len(shapes) == 1 and not is_sized_by_data
        rows = batch_sizes(options, 8) if options.batch_gears or is_cheap else [1]
        fixed = [CompilePlan("fixed shapes", tuple(map(_shape_flags, _crossed(shapes, rows))))]
    if wanted.unlisted_axes and not pads:
        # Few requests would match a guess exactly, or the sample size in a stock config.
        return [*ranged, *geared, *fixed]
    if can_gear and len(_crossed(shapes, batch_sizes(options))) == 1:
        return [*fixed, *ranged]
    return [*geared, *ranged, *fixed]


def is_quantised(operators: Collection[str]) -> bool:
    return not _QUANTISED.isdisjoint(operators)


def _with_sensible_batch(options: EngineOptions, shapes: Sequence[Shapes]) -> EngineOptions:
    """The top gear's memory is held for good, and large images gain nothing by being joined."""
    row_values = (sum(map(prod, with_rows(shape, 1).values())) for shape in shapes)
    most_rows = _MOST_VALUES_IN_A_BATCH // max([1, *row_values])
    return replace(options, max_batch_size=min(options.max_batch_size, most_rows))


def has_ranges(chip: str) -> bool:
    """The 310B has none. On the first 310 nearly every node would run on the slow AI CPU."""
    return not re.fullmatch(r"Ascend310(B\d*)?", chip)


def _crossed(shapes: Sequence[Shapes], rows: Sequence[int]) -> list[Shapes]:
    gears = [with_rows(shape, count) for count in rows for shape in shapes]
    return list({format_shapes(gear): gear for gear in gears}.values())


def _geared(gears: Sequence[Shapes]) -> list[CompilePlan]:
    if len(gears) < 2:
        return []
    if len(gears) > _MOST_GEARS:
        raise bad_setup(
            f"batch_gears and shape_gears make {len(gears)} gears, and atc takes {_MOST_GEARS}; "
            "list fewer"
        )
    common = {name: common_shape(gear[name] for gear in gears) for name in gears[0]}
    axes = [(name, axis) for name in common for axis, n in enumerate(common[name]) if n == OPEN]
    values = [[gear[name][axis] for name, axis in axes] for gear in gears]
    is_batch = all(axis == 0 for _, axis in axes) and all(len(set(s)) == 1 for s in values)
    if is_batch and () not in common.values():  # With a scalar input, batch gears give E10012.
        listed = ",".join(str(sizes[0]) for sizes in values)
        flags = (*_shape_flags(common), f"--dynamic_batch_size={listed}")
    else:
        listed = ";".join(",".join(map(str, sizes)) for sizes in values)
        shape_flag = f"--input_shape={format_shapes(common)}"
        flags = (shape_flag, "--input_format=ND", f"--dynamic_dims={listed}")
    return [CompilePlan("gears", (flags,), len(gears))]


def _shape_flags(shapes: Shapes) -> tuple[str, ...]:
    layout = "NCHW" if any(len(shape) == 4 for shape in shapes.values()) else "ND"
    return f"--input_shape={format_shapes(shapes)}", f"--input_format={layout}"
