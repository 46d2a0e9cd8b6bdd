"""Defines the built-in steps. Each changes one item of a request: an image, text or array."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from npu_serving import readers
from npu_serving.core import values
from npu_serving.core.errors import quoted
from npu_serving.core.labels import read_labels
from npu_serving.core.tensors import Array
from npu_serving.core.text import retype_hint
from npu_serving.protocols.pipeline.text_arrays import parse_array

_INTERPOLATIONS = {"linear": 1, "cubic": 2, "area": 3}
_THINNEST_IMAGE = 1 / 200
_WIDEST_PIXELS = 300
"""No model takes a wider range of pixels than the 0 to 255 that they start with."""


@dataclass
class Item:
    value: Any
    mask: Array | None = None
    """Of the tokens that are not padding."""


Step = Callable[[Item], Any]
"""Gives the item's new value. Raises ValueError for a value that it cannot take."""


def _array(item: Item, rank: int, expected: str) -> Array:
    if not isinstance(item.value, np.ndarray) or item.value.ndim != rank:
        raise ValueError(f"expected {expected}, but got {np.shape(item.value) or 'text'}")
    return item.value


def _image(item: Item) -> Array:
    return _array(item, 3, "an image")


def whole_number(name: str, value: object) -> int:
    """A setting that counts something. A template may have put it in quotes."""
    with suppress(ValueError):
        if (number := float(str(value))).is_integer() and 0 < number <= 1 << 16:
            return int(number)
    raise _expected(f"{name} to be a whole number from 1 to 65536", value)


def _numbers(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    with suppress(TypeError, ValueError):
        if (numbers := np.array(value, float)).shape == shape and np.isfinite(numbers).all():
            return numbers
    raise _expected(f"{name} to be {'a list of three numbers' if shape else 'a number'}", value)


def _expected(what: str, value: object) -> ValueError:
    return ValueError(f"expected {what}, but got {quoted(value)}{retype_hint(str(value))}")


def decode_image() -> Step:
    from_text, from_bytes = readers.Base64ToImage(), readers.String2Image()
    to_rgb = readers.BGR2RGB()

    def step(item: Item) -> Any:
        given = item.value
        return to_rgb(from_text(given) if isinstance(given, str) else from_bytes(given.tobytes()))

    return step


def resize(
    short_side: int | None = None,
    width: int | None = None,
    height: int | None = None,
    interpolation: str = "linear",
) -> Step:
    if (method := _INTERPOLATIONS.get(str(interpolation).lower())) is None:
        raise _expected(f"interpolation to be one of {list(_INTERPOLATIONS)}", interpolation)
    if width is None and height is None:
        size: object = whole_number("short_side", short_side)
    elif short_side is None:
        size = whole_number("width", width), whole_number("height", height)
    else:
        raise ValueError("give either short_side, or width and height, but not both")
    transform = readers.Resize(size, interpolation=method)

    def step(item: Item) -> Any:
        sides = _image(item).shape[:2]
        # Scaled up by its short side, a sliver would fill the memory.
        if short_side and min(sides) / max(sides) < _THINNEST_IMAGE:
            raise ValueError(f"an image of {sides} has one side over 200 times the other")
        return transform(item.value)

    return step


def crop(size: int) -> Step:
    transform = readers.CenterCrop(whole_number("size", size))
    return lambda item: transform(_image(item))


def normalize(mean: list[float], std: list[float], scale: float = 255) -> Step:
    means, stds = _numbers("mean", mean, (3,)), _numbers("std", std, (3,))
    divisor = float(_numbers("scale", scale, ()))
    if divisor <= 0 or stds.min() <= 0:
        raise ValueError("pixels are divided by scale and by std, so both must be above 0")
    brightest = 255 / divisor
    scaled = f"pixels are divided by scale, which is {divisor:g}, and run from 0 to {brightest:g}"
    if abs(means).max() > 2 * brightest or stds.max() > 10 * brightest:
        raise ValueError(
            f"{scaled}, so mean or std is far too large; if they are for pixels of 0 to 255, "
            "set `scale: 1`"
        )
    if brightest / stds.min() > _WIDEST_PIXELS:
        raise ValueError(
            f"{scaled}, so std or scale is far too small; if mean and std are for pixels of "
            "0 to 1, set `scale: 255`"
        )
    transform = readers.Sequential([readers.Div(divisor), readers.Normalize(means, stds)])
    return lambda item: transform(_image(item)).transpose(2, 0, 1)


def tokenize(tokenizer: str, length: int = 128) -> Step:
    file = values.path(str(tokenizer))
    encode = readers.load("words").padded_encoder(file, whole_number("length", length))

    def step(item: Item) -> Any:
        if not isinstance(item.value, str):
            raise ValueError("expected text, but got a tensor")
        tokens = encode(item.value)
        item.mask = tokens["mask"]
        return tokens

    return step


def parse() -> Step:
    return lambda item: parse_array(item.value) if isinstance(item.value, str) else item.value


def softmax() -> Step:
    def step(item: Item) -> Any:
        powers = np.exp(item.value - np.max(item.value, axis=-1, keepdims=True))
        return powers / powers.sum(axis=-1, keepdims=True)

    return step


def mean_of_tokens() -> Step:
    def step(item: Item) -> Any:
        vectors = _array(item, 2, "a vector for each token")
        return np.average(vectors, axis=0, weights=item.mask).astype(vectors.dtype)

    return step


def unit_length() -> Step:
    return lambda item: item.value / (np.linalg.norm(item.value) or 1)


def top_k(k: int = 5, labels: str | None = None, *, classes: int | None = None) -> Step:
    """`classes` is no setting: it is the number of scores, where the model's graph tells it."""
    count = whole_number("k", k)
    file = read_labels(values.path(str(labels))) if labels else None
    if file and classes:
        file.names(classes)

    def step(item: Item) -> Any:
        scores = np.ravel(item.value)
        names = file.names(len(scores)) if file else []
        return [
            {"class": at, **({"label": names[at]} if names else {}), "score": scores[at]}
            for at in np.argsort(-scores, kind="stable")[:count].tolist()
        ]

    return step


KINDS: dict[str, Callable[..., Step]] = {
    make.__name__: make
    for make in (
        *(decode_image, resize, crop, normalize, tokenize, parse),
        *(softmax, mean_of_tokens, unit_length, top_k),
    )
}
