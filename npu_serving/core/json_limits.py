"""Checks JSON text against the limits, at a small part of the cost of parsing it."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from npu_serving.core.bounds import BOUNDS, OBJECT_WEIGHT, check_listed, check_nesting
from npu_serving.core.pieces import LONG_BYTES, LONG_RAW_BYTES, Bytes, pieces_of
from npu_serving.core.tensors import Array

_FEW_COMMAS = 1024
_SHORT = 8192
_PIECE = 128 << 10
_COMMA, _QUOTE, _OPEN = b',"{'
_AS_BRACE = 0x20  # The bit that a square bracket lacks.
_UNCOUNTED = bytes(set(range(256)) - set(b',"[]{}'))


def is_long_json(body: Bytes) -> bool:
    """Whether it may take more than milliseconds to read. A picture in base64 does not."""
    if not LONG_BYTES < len(body) <= LONG_RAW_BYTES:
        return len(body) > LONG_BYTES
    return has_many_values(body)


def has_many_values(body: Bytes) -> bool:
    commas = accumulate(np.count_nonzero(piece == _COMMA) for piece in _pieces(body))
    return any(count > _FEW_COMMAS for count in commas)


def check_json(body: bytes) -> None:
    """Brackets and commas are first counted even inside strings. Nearly every body passes that."""
    may_be_heavy = len(body) * OBJECT_WEIGHT > BOUNDS.max_listed_values
    if len(body) < _SHORT:
        opens = body.count(b"[") + body.count(b"{")
    else:
        opens = _count(body, _OPEN, _AS_BRACE)
    if opens > BOUNDS.max_nesting or (
        may_be_heavy
        and _weight(_count(body, _COMMA), opens, _count(body, _QUOTE)) > BOUNDS.max_listed_values
    ):
        _check_outside_strings(body, _UNCOUNTED if may_be_heavy else _UNCOUNTED + b",")


def _check_outside_strings(body: bytes, uncounted: bytes) -> None:
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    depth = commas = opens = quotes = 0
    for marks in _pieces(body.translate(None, uncounted)):
        is_quote = marks == _QUOTE
        outside = marks[np.logical_xor.accumulate(is_quote) == bool(quotes % 2)]
        brackets = outside[outside > _COMMA] | _AS_BRACE
        quotes += int(np.count_nonzero(is_quote))
        commas += int(np.count_nonzero(outside == _COMMA))
        opens += int(np.count_nonzero(brackets == _OPEN))
        if len(brackets):
            depths = depth + np.cumsum(np.where(brackets == _OPEN, 1, -1))
            check_nesting(depths.max(), "the JSON")
            depth = depths[-1]
        check_listed(_weight(commas, opens, quotes))


def _weight(commas: int, opens: int, quotes: int) -> int:
    return commas + 1 + (OBJECT_WEIGHT - 1) * (opens + quotes // 2)


def _count(body: bytes, mark: int, ignored_bits: int = 0) -> int:
    return sum(int(np.count_nonzero(piece | ignored_bits == mark)) for piece in _pieces(body))


def _pieces(text: Bytes) -> Iterator[Array]:
    return pieces_of(np.frombuffer(text, np.uint8), _PIECE)
