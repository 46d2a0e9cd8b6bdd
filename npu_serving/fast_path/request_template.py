"""Makes templates of requests, and proves each against the protocol's own decoder."""

import hashlib
import math
import re
import struct
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import orjson

from npu_serving.core.errors import ServingError
from npu_serving.core.tensors import Array, Shape, Tensors

Span = tuple[int, int]

_JSON_NUMBERS = re.compile(rb'data"\s*:[\s\[]*\[([^\[\]]+)\]')
_MOST_FIXED_BYTES = 2048  # A longer pattern takes milliseconds to compile.


class _Hole(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: Shape


class RequestTemplate:
    """Holds a request that passed every check, with holes where its numbers were."""

    def __init__(self, pieces: Sequence[bytes], inputs: Tensors, is_text: bool) -> None:
        self._holes = [_Hole(name, each.dtype, each.shape) for name, each in inputs.items()]
        self._read = _read_text if is_text else _read_raw
        gaps = [rb"([^\]]*)" if is_text else b"(.{%d})" % each.nbytes for each in inputs.values()]
        self.match = re.compile(weave(list(map(re.escape, pieces)), gaps), re.DOTALL).fullmatch
        """Its groups are a body's hole_values: the bytes that it has in the holes."""

    def read(self, hole_values: Sequence[Sequence[bytes]]) -> dict[str, Array] | None:
        """Many bodies' tensors, each stacked on a new first axis. None if any has a bad number."""
        try:
            return {
                hole.name: self._read(hole, column).reshape(len(column), *hole.shape)
                for hole, column in zip(self._holes, zip(*hole_values, strict=True), strict=True)
            }
        except (ValueError, OverflowError, struct.error):
            return None


def make_template(
    body: bytes, inputs: Tensors, decode: Callable[[bytes], Tensors]
) -> RequestTemplate | None:
    """Guesses the holes, and proves them with `decode`, the usual decoder that gave `inputs`."""
    if not (inputs and are_plain_numbers(inputs)):
        return None
    trials = [probes := probes_like(inputs), with_top_bits_flipped(probes)]
    for is_text, spans in ((False, _raw_spans(body, inputs)), (True, _text_spans(body))):
        pieces = pieces_around(body, spans)
        is_cut = len(spans) == len(inputs) and sum(map(len, pieces)) <= _MOST_FIXED_BYTES
        if is_cut and all(
            _gives(each, decode, weave(pieces, _fillings(each, is_text))) for each in trials
        ):
            return RequestTemplate(pieces, inputs, is_text)
    return None


def pieces_around(whole: bytes, spans: Sequence[Span]) -> list[bytes]:
    edges = [0, *(edge for span in spans for edge in span), len(whole)]
    return [whole[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def weave(pieces: Sequence[bytes], hole_values: Sequence[bytes]) -> bytes:
    return b"".join(map(bytes.__add__, pieces, [*hole_values, b""]))


def _fillings(tensors: Tensors, is_text: bool) -> list[bytes]:
    return [as_text(each.ravel())[1:-1] if is_text else each.tobytes() for each in tensors.values()]


def _text_spans(body: bytes) -> list[Span]:
    return [match.span(1) for match in _JSON_NUMBERS.finditer(body)]


def _raw_spans(body: bytes, inputs: Tensors) -> list[Span]:
    """From the end, where most protocols put them, since a run of zeros is found anywhere."""
    spans, end = [], len(body)
    for values in reversed(list(inputs.values())):
        if (end := body.rfind(values.tobytes(), 0, end)) < 0:
            return []
        spans.append((end, end + values.nbytes))
    return spans[::-1]


def _gives(expected: Tensors, decode: Callable[[bytes], Tensors], body: bytes) -> bool:
    def described(tensors: Tensors) -> list[object]:
        return [(name, each.dtype, each.shape, each.tobytes()) for name, each in tensors.items()]

    try:
        return described(decode(body)) == described(expected)
    except ServingError:
        return False


def _read_raw(hole: _Hole, column: Sequence[bytes]) -> Array:
    return np.frombuffer(b"".join(column), hole.dtype)


def _read_text(hole: _Hole, column: Sequence[bytes]) -> Array:
    """`struct` refuses text, null, overflow and, among whole numbers, fractions."""
    size = math.prod(hole.shape)
    if set(map(bytes.count, column, repeat(b","))) != {size - 1}:
        raise ValueError
    numbers = orjson.loads(b"[%b]" % b",".join(column))
    code = f"{size * len(column)}{hole.dtype.char}"
    return np.frombuffer(struct.pack(code, *numbers), hole.dtype)


def probes_like(tensors: Tensors) -> dict[str, Array]:
    """Makes up values that are finite, over each type's whole range, and with no byte as it was."""
    return {name: _probe(name, values) for name, values in tensors.items()}


def with_top_bits_flipped(tensors: Tensors) -> dict[str, Array]:
    """Of every byte. Varints can pass for raw bytes one way, but not both."""
    return {
        name: (each.view(np.uint8) ^ np.uint8(0x80)).view(each.dtype)
        for name, each in tensors.items()
    }


def as_text(values: Array) -> bytes:
    """A JSON list."""
    return orjson.dumps(np.ascontiguousarray(values), option=orjson.OPT_SERIALIZE_NUMPY)


def are_plain_numbers(tensors: Tensors) -> bool:
    return all(each.dtype.kind in "iuf" and each.size and each.ndim for each in tensors.values())


def _probe(name: str, values: Array) -> Array:
    noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(values.nbytes), np.uint8)
    if values.dtype.kind == "f":
        noise = noise & np.uint8(0xBF)  # An exponent of all ones is NaN or infinite.
    else:
        noise = np.append(noise[:-1], noise[-1] | np.uint8(0x80))  # No varint ends like this.
    is_same = noise == np.frombuffer(values.tobytes(), np.uint8)
    return np.frombuffer((noise ^ is_same).tobytes(), values.dtype).reshape(values.shape)
