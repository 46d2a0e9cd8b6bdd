"""Cuts and joins large data a piece at a time.

One call into C holds the interpreter's lock until it returns, and so stalls the event loop from
any thread. Work on a large body or reply is therefore made of short calls.
"""

import base64
import codecs
from collections.abc import Iterable, Iterator
from io import BytesIO
from typing import Any, TypeAlias, TypeVar

from npu_serving.core.bounds import check_reply_size

Bytes: TypeAlias = bytes | memoryview
_Sliced = TypeVar("_Sliced", bound=Any)

LONG_BYTES = 128 << 10
"""Whatever it holds, a shorter text or message is parsed within milliseconds."""
LONG_RAW_BYTES = 4 << 20
"""Fewer bytes are copied within milliseconds."""
MANY_VALUES = 1 << 14
"""Fewer values are converted one by one within milliseconds."""


def pieces_of(whole: _Sliced, size: int) -> Iterator[_Sliced]:
    return (whole[start : start + size] for start in range(0, len(whole), size))


def joined(parts: Iterable[Bytes]) -> bytes:
    """As `b"".join`, but it holds only one part at a time beside the result."""
    whole = BytesIO()
    for part in parts:
        if len(part) < LONG_RAW_BYTES:
            whole.write(part)
        else:
            for piece in pieces_of(memoryview(part), LONG_RAW_BYTES):
                whole.write(piece)
    return whole.getvalue()


def as_bytes(data: Bytes) -> bytes:
    return bytes(data) if type(data) is bytes or len(data) < LONG_RAW_BYTES else joined([data])


def within_reply_size(parts: Iterable[Bytes]) -> Iterator[Bytes]:
    """The same parts, until they are more than a reply may be."""
    size = 0
    for part in parts:
        check_reply_size(size := size + len(part))
        yield part


def decoded(text: Bytes, errors: str = "strict") -> Iterator[str]:
    """From UTF-8. `errors` is as for `bytes.decode`."""
    return codecs.iterdecode(map(bytes, pieces_of(memoryview(text), LONG_BYTES)), "utf-8", errors)


def is_utf8(text: Bytes) -> bool:
    try:
        all(decoded(text)) if len(text) > LONG_BYTES else str(text, "utf-8")
    except UnicodeDecodeError:
        return False
    return True


def from_base64(pieces: Iterable[str]) -> bytes:
    """Raises ValueError. The text may be cut anywhere."""

    def parts() -> Iterator[bytes]:
        rest = ""
        for piece in pieces:
            text = rest + piece
            cut = max(len(text) - 4, 0) // 4 * 4  # Only the last four letters may be padding.
            if "=" in text[:cut]:
                raise ValueError("padding inside base64")
            yield base64.b64decode(text[:cut], validate=True)
            rest = text[cut:]
        yield base64.b64decode(rest, validate=True)

    return joined(parts())
