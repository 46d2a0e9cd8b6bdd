"""Makes up inputs over the ranges of real ones, to compare a conversion with Paddle.

Nothing says what a model takes. So each kind of sample is a series, of which the first that
Paddle takes is used.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from npu_serving.compiler.examples import made_up
from npu_serving.core.samples import is_image, likely_shapes, picture_facts, sample_inputs
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import OPEN, Array, Shape, Shapes, Tensors

Ranges = Mapping[str, tuple[int, int]]
"""For some integer inputs, the least value and the one past the greatest."""

_INTEGER_LIMITS = (2**40, 20_000, 1000, 100, 6)
_SHORT = ((7, 9, 11), (7, 7, 7), (32, 64, 96))
_LONG = {
    1: ((301,), (320,), (100,), (64,)),
    2: ((97, 131), (160, 224), (128, 128)),
    3: ((17, 33, 47), (32, 64, 96), (40, 40, 40)),
}
"""By the number of open axes: odd sizes, then multiples of 32, then equal sizes."""
_LARGE, _OTHER_SCALES = 1000, (1e-3, 1, 30, 1e5)


class TryInputs(Protocol):
    def __call__(self, inputs: Tensors, is_extreme: bool = False) -> bool:
        """Whether the inputs were taken. A conversion may refuse extreme ones that Paddle takes."""


def try_samples(signature: Signature, try_inputs: TryInputs, rows: int, is_small: bool) -> None:
    """`rows` is the most in a sample. A small model is quick to run, and so gets more samples."""

    def first_taken(series: Iterable[Tensors], is_extreme: bool = False) -> Tensors | None:
        return next((each for each in series if try_inputs(each, is_extreme)), None)

    sampler = _InputSampler(signature)
    usual = first_taken(_usual_inputs(signature, sampler))
    if usual is None:
        return
    base = {spec.name: usual[spec.name].shape for spec in signature.inputs}
    series_of = sampler.series
    several = [_with_rows(signature, base, rows), base]
    free = [spec for spec in signature.inputs if not _has_fixed_meaning(spec, base)]
    widest = _widest_ranges([spec for spec in free if spec.dtype.kind == "i"], usual, try_inputs)
    first_taken(series_of(several, 3, _below(widest, 6)))
    if any(spec.dtype.kind == "f" for spec in free):
        first_taken(series_of([base], _LARGE, _below(widest, 100)), is_extreme=True)
    if open_axes := min(max(map(_open_axes, signature.inputs)), 3):
        short = (_with_rows(signature, _resized(signature, base, each), rows) for each in _SHORT)
        first_taken(series_of(short, 1, _below(widest, 6)), is_extreme=True)
        long = (_resized(signature, base, each) for each in _LONG[open_axes])
        first_taken(series_of(long, 1, _below(widest, 50)))
    for scale in _OTHER_SCALES if is_small else ():
        signed = {name: (-high, high) for name, (_, high) in widest.items() if high > 20_000}
        ranges = {**widest, **signed} if scale > 1 else _below(widest, 100)
        first_taken(series_of(several, scale, ranges, widest), is_extreme=True)


def _usual_inputs(signature: Signature, sampler: "_InputSampler") -> Iterator[Tensors]:
    for shapes in likely_shapes(signature):
        yield sampler.usual(shapes)
        yield (plain := sample_inputs(signature, shapes))
        # A model may divide by an integer input.
        yield {name: np.maximum(v, 1) if v.dtype.kind == "i" else v for name, v in plain.items()}


def _widest_ranges(integers: Sequence[TensorSpec], usual: Tensors, try_inputs: TryInputs) -> Ranges:
    """Each integer input is given ever smaller values, until the model takes them."""
    random, ranges = np.random.default_rng(0), {}
    for spec in integers:
        for limit in _INTEGER_LIMITS:
            high = min(limit, np.iinfo(spec.dtype).max // 2)
            values = random.integers(high // 2, high, usual[spec.name].shape, spec.dtype)
            if try_inputs({**usual, spec.name: np.asarray(values)}, is_extreme=True):
                ranges[spec.name] = (0, int(np.max(values)) + 1)
                break
    return ranges


def _has_fixed_meaning(spec: TensorSpec, shapes: Shapes) -> bool:
    named = re.search("mask|segment|type_ids|sent_ids|position|pos_ids", spec.public_name.lower())
    return bool(named or _holds_boxes(spec) or picture_facts(spec, shapes))


def _below(ranges: Ranges, limit: int) -> Ranges:
    """As lengths, these are shorter than the sequence."""
    return {name: (1, min(high, limit)) for name, (_, high) in ranges.items()}


def _open_axes(spec: TensorSpec) -> int:
    return (spec.shape or ())[1:].count(OPEN)


def _with_rows(signature: Signature, shapes: Shapes, rows: int) -> Shapes:
    have_rows = [spec.name for spec in signature.inputs if (spec.shape or ())[:1] == (OPEN,)]
    return {**shapes, **{name: (rows, *shapes[name][1:]) for name in have_rows}}


def _resized(signature: Signature, shapes: Shapes, sizes: Sequence[int]) -> Shapes:
    def resized(spec: TensorSpec) -> Shape:
        shape = list(shapes[spec.name])
        axes = [axis for axis, size in enumerate(spec.shape or ()) if axis and size == OPEN]
        for axis, size in zip(axes, sizes, strict=False):
            shape[axis] = size
        return tuple(shape)

    return {spec.name: resized(spec) for spec in signature.inputs}


class _InputSampler:
    def __init__(self, signature: Signature) -> None:
        self._signature, self._random = signature, np.random.default_rng(1)

    def usual(self, shapes: Shapes, seed: int = 0) -> dict[str, Array]:
        """Boxes are in pixels, and have their corners in order."""
        inputs = dict(made_up(self._signature, shapes, seed))
        for spec in filter(_holds_boxes, self._signature.inputs):
            corners = np.sort(self._random.uniform(0, 300, (*shapes[spec.name][:-1], 2, 2)), -2)
            inputs[spec.name] = corners.reshape(shapes[spec.name]).astype(spec.dtype)
        return inputs

    def series(self, choices: Iterable[Shapes], scale: float, *ranges: Ranges) -> Iterator[Tensors]:
        """For each choice of shapes: with each of the `ranges`, and then with 0 and 1 alone."""
        for shapes in choices:
            for each in [*filter(None, ranges), {}]:
                inputs = self.usual(shapes, int(self._random.integers(1000)))
                for spec in self._signature.inputs:
                    values = self._values(spec, shapes, inputs[spec.name], scale, each)
                    inputs[spec.name] = np.asarray(values, spec.dtype)
                yield inputs

    def _values(
        self, spec: TensorSpec, shapes: Shapes, usual: Array, scale: float, ranges: Ranges
    ) -> Array:
        name, shape, random = spec.public_name.lower(), usual.shape, self._random
        if "mask" in name and len(shape) > 1:
            positions = np.indices(shape)[np.argmax(shape[1:]) + 1]
            lengths = random.integers(1, max(shape[1:]) + 1, shape[0])
            return np.asarray(lengths > positions.T).T
        if "scale_factor" in name and spec.dtype.kind == "f":
            return random.uniform(0.5, 2, shape)
        if spec.name in ranges:
            return np.asarray(random.integers(*ranges[spec.name], shape))
        if spec.dtype.kind != "f" or _has_fixed_meaning(spec, shapes):
            return usual
        if is_image(shape) and scale >= _LARGE:
            return np.asarray((usual - usual.min()) / np.ptp(usual) * 255)
        limit = np.finfo(spec.dtype).max / 10
        values = np.clip(random.normal(0, scale, shape), -limit, limit)
        # Real features are often exactly 0.
        return np.asarray(values * (random.random(shape) < 0.8) if scale == 1 else values)


def _holds_boxes(spec: TensorSpec) -> bool:
    return "box" in spec.public_name.lower() and (spec.shape or ())[-1:] == (4,)
