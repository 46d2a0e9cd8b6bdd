"""Tensors as JSON values, with NaN and Infinity written bare, as Triton does."""

import array
import json
import math
from itertools import chain
from typing import Any

import numpy as np
import orjson

from npu_serving.core.checks import MAX_RANK
from npu_serving.core.datatypes import name_of, text_array
from npu_serving.core.errors import Cause, ServingError, invalid, quoted
from npu_serving.core.json_text import read_json
from npu_serving.core.tensors import Array, Shape

_LISTS = frozenset({list})


def read_object(body: bytes) -> dict[str, Any]:
    if type(document := read_json(body)) is not dict:
        raise invalid(f"expected a JSON object, but got {quoted(body[:200])}")
    return document


def member(document: Any, key: str, kind: type) -> Any:
    """Empty where it is absent or null."""
    if type(document) is not dict:
        raise invalid(f"expected a JSON object that may have {key!r}, but got {quoted(document)}")
    if (value := document.get(key)) is None:
        return kind()
    if type(value) is not kind:
        raise invalid(f"expected {key!r} to be a JSON {kind.__name__}, but got {quoted(value)}")
    return value


def from_json(name: str, dtype: np.dtype[Any], shape: Shape, data: Any) -> Array:
    """`data` is flat or nested."""
    if type(data) is not list:
        raise invalid(f"input {quoted(name)} needs its values as a list in 'data', or as binary")
    for _ in range(MAX_RANK):
        if not (data and type(data[0]) is list and _LISTS.issuperset(map(type, data))):
            break
        data = list(chain.from_iterable(data))
    if len(data) != math.prod(shape):
        raise invalid(
            f"input {quoted(name)}: shape {list(shape)} takes {math.prod(shape)} values, but "
            f"'data' has {len(data)}"
        )
    try:
        return _converted(dtype, shape, data)
    except (AttributeError, TypeError, ValueError, OverflowError):
        message = (
            f"input {quoted(name)}: expected {name_of(dtype)} values, but got {quoted(data[:20])}"
        )
        raise invalid(message) from None


def _converted(dtype: np.dtype[Any], shape: Shape, data: list[Any]) -> Array:
    """Unlike NumPy, `array` refuses text, null, fractions and overflow."""
    if dtype.kind == "O":
        return text_array([text.encode() for text in data], shape)
    if dtype.kind == "b":
        return np.array(array.array("B", data), dtype).reshape(shape)
    if dtype.kind in "iu" or dtype.itemsize > 2:
        return np.frombuffer(array.array(dtype.char, data), dtype).reshape(shape)
    with np.errstate(over="ignore"):
        return np.array(array.array("d", data)).astype(dtype).reshape(shape)


def to_json(name: str, values: Array) -> Any:
    """Flat, for `dumps`."""
    kind = values.dtype.kind
    if kind == "O":
        try:
            return [text.decode() for text in values.flat]
        except UnicodeDecodeError:
            message = f"output {name!r} is not UTF-8, so JSON cannot hold it; ask for it as binary"
            raise ServingError(Cause.INVALID_INPUT, message) from None
    flat = values.ravel()
    if kind not in "fV":
        return flat
    flat = flat if flat.itemsize > 2 else flat.astype(np.float32)
    text = dumps(flat)
    return orjson.Fragment(json.dumps(flat.tolist()) if b"null" in text else text)


def dumps(document: object) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
