"""Reading JSON as clients really write it."""

import codecs
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import orjson

from npu_serving.core.errors import invalid, one_line
from npu_serving.core.json_census import check_json


def read_json(body: bytes) -> Any:
    check_json(body)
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
