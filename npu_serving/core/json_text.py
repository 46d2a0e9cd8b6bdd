"""Reading JSON as clients really write it."""

import codecs
import json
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
                document = json.loads(body.decode("utf-8-sig"))
                json.dumps(document, ensure_ascii=False).encode()  # Refuses half a surrogate pair.
                return document
        raise invalid(f"expected JSON, but the body is malformed: {one_line(error)}") from None
