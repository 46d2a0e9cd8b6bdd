"""Which shapes are worth compiling: those that the user lists, or else a guess."""

from dataclasses import dataclass

from npu_serving.core.errors import Cause, ServingError, bad_setup, quoted
from npu_serving.core.spec import EngineOptions, Signature, TensorSpec
from npu_serving.core.tensors import OPEN, STRING, Shape, Shapes

_SEQUENCE_LENGTHS = (32, 64, 128, 256, 512)
_IMAGE_SIDES = (224, 640)


@dataclass(frozen=True)
class WantedGears:
    """Each of these shapes leaves the batch axis OPEN."""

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
    named = () if any(OPEN in shape[1:] for shape in hinted.values()) else (hinted,)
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
        raise ServingError(Cause.UNSUPPORTED, f"input {spec.name!r} has {kind}, which atc lacks")
    if spec.shape is not None:
        return spec.shape
    if spec.declared_shape:
        return (OPEN, *spec.declared_shape)
    raise ServingError(
        Cause.UNSUPPORTED,
        f"atc needs the rank of input {spec.name!r}; export the model with its shape",
    )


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
