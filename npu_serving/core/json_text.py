"""Parses JSON as clients really write it."""

import codecs
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import orjson

from npu_serving.core.errors import invalid, one_line, quoted
from npu_serving.core.json_limits import check_json, is_long_json
from npu_serving.core.long_json import LongJson, LongList, LongText, Path
from npu_serving.core.pieces import LONG_BYTES, Bytes

LISTS = (list, LongList)


def read_json(body: Bytes, is_tensor: Callable[[Path], bool] = lambda path: False) -> Any:
    """Where `is_tensor` holds, a list may come as a `LongList`, and a string as a `LongText`."""
    if len(body) > LONG_BYTES and is_long_json(body):
        return LongJson(body, _parse, is_tensor).read()
    return read_whole_json(body if type(body) is bytes else bytes(body))


def read_json_object(
    body: Bytes, is_tensor: Callable[[Path], bool] = lambda path: False
) -> dict[str, Any]:
    if type(document := read_json(body, is_tensor)) is not dict:
        raise invalid(f"expected a JSON object, but got {quoted(body[:200])}")
    return document


def read_whole_json(body: bytes) -> Any:
    """In one call, which for a long body only a worker can afford."""
    check_json(body)
    return _parse(body)


def pieces_in(value: Any) -> Iterable[Any]:
    """Of a list or a string, long or not."""
    return value.pieces() if type(value) in (LongList, LongText) else (value,)


def _parse(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        # Python's own encoder writes NaN and Infinity bare.
        if b"NaN" in body or b"Infinity" in body or body.startswith(codecs.BOM_UTF8):
            with suppress(ValueError, RecursionError):
                document = json.loads(body.decode("utf-8-sig"), parse_int=_int_reader(body))
                json.dumps(document, ensure_ascii=False).encode()  # Refuses half a surrogate pair.
                return document
        raise invalid(f"expected JSON, but the body is malformed: {one_line(error)}") from None


def _int_reader(body: bytes) -> Callable[[str], float]:
    """Past 64 bits, orjson reads a whole number as a float, and could not write it as an int."""
    if not re.search(rb"\d{19}", body):
        return int
    return lambda text: int(text) if -(2**63) <= int(text) < 2**64 else float(text)
