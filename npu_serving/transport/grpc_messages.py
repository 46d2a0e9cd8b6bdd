"""Reads and writes gRPC's message prefixes, timeouts and statuses, without I/O."""

import re
import struct
from urllib.parse import quote

from npu_serving.core.errors import Cause, ServingError, invalid, quoted
from npu_serving.core.pieces import LONG_RAW_BYTES, Bytes
from npu_serving.transport.http2.session import Trailers
from npu_serving.transport.statuses import Statuses

PREFIX = struct.Struct("!?I")
"""Whether the message is compressed, and its length."""

_SECONDS_IN = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_TIMEOUT = re.compile(rb"(\d{1,12})([HMSmun])")
_UNESCAPED = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")
_LONGEST_MESSAGE = 2000  # Clients drop a reply whose metadata passes 8 KiB.


def wrap(message: bytes) -> bytes:
    return PREFIX.pack(False, len(message)) + message


def unwrap(data: memoryview) -> tuple[bool, Bytes]:
    """The one message of a unary call, and whether it is compressed. A long one is a view."""
    if len(data) < PREFIX.size:
        raise invalid(f"expected one gRPC message, but got {len(data)} bytes")
    is_compressed, size = PREFIX.unpack_from(data)
    if size != (got := len(data) - PREFIX.size):
        raise invalid(f"expected one gRPC message of {size} bytes, but got {got} bytes")
    message = data[PREFIX.size :]
    return is_compressed, message if size > LONG_RAW_BYTES else bytes(message)


def timeout_seconds(header: bytes) -> float | None:
    match = _TIMEOUT.fullmatch(header)
    return int(match[1]) * _SECONDS_IN[match[2]] if match else None


def no_method(path: str) -> ServingError:
    return ServingError(Cause.NOT_FOUND, f"no method {quoted(path, 200)}")


def error_trailers(error: ServingError, statuses: Statuses) -> Trailers:
    text = quote(error.message[:_LONGEST_MESSAGE].strip(), _UNESCAPED, errors="replace")
    return ((b"grpc-status", b"%d" % statuses[error.cause].grpc), (b"grpc-message", text.encode()))
