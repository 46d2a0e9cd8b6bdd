"""Writes JSON whose long values come a piece at a time."""

import base64
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orjson

from npu_serving.core.pieces import (
    LONG_BYTES,
    MANY_VALUES,
    Bytes,
    decoded,
    joined,
    pieces_of,
    within_reply_size,
)
from npu_serving.core.tensors import Array

_GAP = b"\0"  # JSON has this byte nowhere else.


def dumps(document: object) -> bytes:
    """An iterator in the document stands for a long value, and yields that value's JSON."""
    try:
        return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError:
        return joined(within_reply_size(json_parts(document)))


def json_parts(document: object) -> Iterator[Bytes]:
    long: list[Iterable[Bytes]] = []

    def leave_gap(value: object) -> orjson.Fragment:
        if not isinstance(value, Iterator):
            raise TypeError
        long.append(value)
        return orjson.Fragment(_GAP)

    text = orjson.dumps(document, leave_gap, orjson.OPT_SERIALIZE_NUMPY)
    around = text.split(_GAP) if long else [text]
    for before, value in zip(around, [*long, ()], strict=True):
        yield before
        yield from value


def long_list(pieces: Iterable[object]) -> Iterator[Bytes]:
    """Each piece is a list of one or more of its items."""
    before = b"["
    for piece in pieces:
        yield before
        parts = json_parts(piece)
        part, before = memoryview(next(parts))[1:], b","
        for following in parts:
            yield part
            part = memoryview(following)
        yield part[:-1]
    yield b"[]" if before == b"[" else b"]"


def number_list(flat: Array, spell: Callable[[Array], Any]) -> Any:
    """`spell` gives some of the numbers as a list for `dumps`."""
    is_short = len(flat) <= MANY_VALUES
    return spell(flat) if is_short else long_list(map(spell, pieces_of(flat, MANY_VALUES)))


def text_list(texts: Array, errors: str) -> Any:
    """From UTF-8 bytes. `errors` is as for `bytes.decode`."""
    if _is_short(flat := texts.ravel()):
        return [text.decode(errors=errors) for text in flat]
    return long_list(_text_pieces(flat, errors))


def _text_pieces(flat: Array, errors: str) -> Iterator[list[Any]]:
    if _is_short(flat):
        yield text_list(flat, errors)
    elif len(flat) == 1:
        yield [long_text(flat[0], errors)]
    else:
        for piece in pieces_of(flat, min(-(-len(flat) // 8), MANY_VALUES)):
            yield from _text_pieces(piece, errors)


def _is_short(texts: Array) -> bool:
    return len(texts) <= MANY_VALUES and sum(map(len, texts)) <= LONG_BYTES


def long_text(text: Bytes | str, errors: str = "strict") -> Iterator[Bytes]:
    yield b'"'
    for piece in pieces_of(text, LONG_BYTES) if isinstance(text, str) else decoded(text, errors):
        yield orjson.dumps(piece)[1:-1]
    yield b'"'


def long_base64(data: Bytes) -> Iterator[Bytes]:
    yield b'"'
    yield from map(base64.b64encode, pieces_of(data, 3 * LONG_BYTES))
    yield b'"'
