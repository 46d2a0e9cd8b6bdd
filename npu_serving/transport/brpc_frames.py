"""Reads and writes brpc's `baidu_std` frames, without I/O. The fields are Apache brpc's."""

import struct
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from npu_serving.core.errors import invalid
from npu_serving.core.pieces import LONG_RAW_BYTES, Bytes
from npu_serving.core.protobuf import message_classes
from npu_serving.transport.limits import TransportLimits

_HEADER = struct.Struct("!4sII")
_MAGIC = b"PRPC"

COMPRESSIONS = {0: "identity", 1: "snappy", 2: "gzip", 3: "deflate"}

RpcMeta = message_classes(
    "brpc.policy",
    {
        "RpcRequestMeta": [
            (1, "string", "service_name"),
            (2, "string", "method_name"),
            (7, "bytes", "request_id"),
            (8, "int32", "timeout_ms"),
        ],
        "RpcResponseMeta": [(1, "int32", "error_code"), (2, "string", "error_text")],
        "RpcMeta": [
            (1, "RpcRequestMeta", "request"),
            (2, "RpcResponseMeta", "response"),
            (3, "int32", "compress_type"),
            (4, "int64", "correlation_id"),
            (5, "int32", "attachment_size"),
            (7, "bytes", "authentication_data"),
        ],
    },
    "proto2",
)["RpcMeta"]


def frame(meta: Any, message: bytes = b"", more: int = 0) -> bytes:
    """`more` is the size of a further part of the message, which the caller writes itself."""
    head = meta.SerializeToString()
    size = len(head) + len(message) + more
    return b"".join([_HEADER.pack(_MAGIC, size, len(head)), head, message])


_SUCCESS = RpcMeta(response={"error_code": 0})


def success(correlation_id: int, message: bytes, more: int = 0) -> bytes:
    _SUCCESS.correlation_id = correlation_id  # A new meta would cost more than all the rest.
    return frame(_SUCCESS, message, more)


class FrameReader:
    """Takes bytes that may be cut anywhere, and yields (meta, message) pairs."""

    def __init__(self, limits: TransportLimits) -> None:
        self._limits = limits
        self._smallest_limit = min(limits.max_header_size, limits.max_body_size)
        self._held = bytearray()
        self._unwanted = 0
        self.unfinished: tuple[Any, int] | None = None
        """The meta and size of a frame whose message is still to come."""
        self._needed = _HEADER.size
        self.last_correlation_id = 0
        """For addressing a refusal, once `feed` has raised."""

    @property
    def is_between_frames(self) -> bool:
        return not (self._held or self._unwanted)

    @property
    def held_bytes(self) -> int:
        return len(self._held)

    def skip_unfinished(self) -> None:
        self._unwanted = self._needed - len(self._held)
        self._held, self.unfinished = bytearray(), None

    def feed(self, data: Bytes) -> Iterator[tuple[Any, Bytes]]:
        """Raises ServingError if the stream can no longer be followed."""
        if self._unwanted:
            data, self._unwanted = data[self._unwanted :], max(self._unwanted - len(data), 0)
        elif self._held:
            self._held += data
            if len(self._held) < self._needed:
                return
            data = memoryview(self._held) if self._needed > LONG_RAW_BYTES else bytes(self._held)
            self._held, self.unfinished = bytearray(), None
        start, needed = 0, _HEADER.size
        while len(data) - start >= _HEADER.size:
            magic, body_size, meta_size = _HEADER.unpack_from(data, start)
            meta_end, end = start + _HEADER.size + meta_size, start + _HEADER.size + body_size
            if magic != _MAGIC or meta_size > body_size:
                raise invalid("this is not a brpc frame")
            if end > len(data) or body_size > self._smallest_limit:
                self._limits.check_headers(meta_size)
                has_meta = len(data) >= meta_end
                meta = self._meta(data[start + _HEADER.size : meta_end]) if has_meta else None
                self._limits.check_body(body_size)
                if end > len(data):
                    needed = (end if has_meta else meta_end) - start
                    self.unfinished = (meta, body_size) if has_meta else None
                    break
            meta = self._meta(data[start + _HEADER.size : meta_end])
            if (attached := meta.attachment_size) > body_size - meta_size:
                raise invalid("a brpc frame's attachment is larger than the frame")
            start = end
            yield meta, data[meta_end : end - attached if attached > 0 else end]
        if start < len(data):
            self._held, self._needed = bytearray(memoryview(data)[start:]), needed

    def _meta(self, data: Bytes) -> Any:
        try:
            meta = RpcMeta.FromString(data)
        except DecodeError:
            raise invalid("a brpc frame's RpcMeta is damaged") from None
        self.last_correlation_id = meta.correlation_id
        return meta
