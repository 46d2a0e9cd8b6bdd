"""Makes up inputs, to warm a model and to probe how it behaves."""

from collections.abc import Iterator

import numpy as np

from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import OPEN, STRING, Array, Shape, Shapes, lod_key

# Vision models want multiples of 32; 48 and 224 suit those with a size built in.
_OPEN_AXIS_GUESSES = (32, 48, 224)
_PICTURE_SIZES = {"im_shape", "im_size", "im_info", "image_shape", "orig_target_sizes"}
"""Inputs of height and width, and in some the scale after them."""


def likely_shapes(signature: Signature) -> Iterator[dict[str, Shape]]:
    """Shapes for one row of input, the likeliest first. The graph may refuse any of them."""
    tried = []
    for size in _OPEN_AXIS_GUESSES:
        shapes = {spec.name: _one_row(spec, size) for spec in signature.inputs}
        if shapes not in tried:
            tried.append(shapes)
            yield shapes


def _one_row(spec: TensorSpec, open_size: int) -> Shape:
    if spec.shape is None:
        return (1, *(open_size if size == OPEN else size for size in spec.declared_shape))
    hints = spec.declared_shape if len(spec.declared_shape) == len(spec.shape) - 1 else ()
    guesses = (1, *(hints or [OPEN] * len(spec.shape)))
    return tuple(
        size if size != OPEN else guess if guess > 0 else open_size
        for size, guess in zip(spec.shape, guesses, strict=False)
    )


def is_image(shape: Shape) -> bool:
    return len(shape) == 4 and shape[1] in (1, 3) and min(shape[2:]) >= 8


def picture_facts(spec: TensorSpec, shapes: Shapes) -> Shape:
    """A row for an input that tells a detector its picture's size or scale; else nothing."""
    size = next((shape[2:] for shape in shapes.values() if is_image(shape)), (224, 224))
    names, width = {spec.name.lower(), spec.public_name.lower()}, shapes[spec.name][-1:]
    if "scale_factor" in names:
        return (1,)
    if names & _PICTURE_SIZES and width in ((2,), (3,)):
        return (*size, 1)[: width[0]]
    return ()


def sample_inputs(signature: Signature, shapes: Shapes, seed: int = 0) -> dict[str, Array]:
    """Inputs that most models take. Floats differ in scale from seed to seed."""
    random = np.random.default_rng(seed)
    inputs = {}
    for spec in signature.inputs:
        shape = shapes[spec.name]
        if spec.dtype == STRING:
            values = np.full(shape, b"sample", STRING)
        elif facts := picture_facts(spec, shapes):
            values = np.full(shape, facts, spec.dtype)
        elif spec.dtype.kind == "f":
            values = np.asarray(random.uniform(0, 1 + seed % 3, shape), spec.dtype)
        elif spec.dtype == np.uint8:
            values = np.asarray(random.integers(0, 256, shape), spec.dtype)
        else:
            # 0 and 1 are valid as token ids, masks and segment ids alike.
            values = np.asarray(random.integers(0, 2, shape), spec.dtype)
            values.flat[:1] = 1
        inputs[spec.name] = values
        if spec.has_lod:
            inputs[lod_key(spec.name)] = np.array([0, shape[0]], np.int32)
    return inputs
