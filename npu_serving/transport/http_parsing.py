"""Parses the HTTP requests that need it: long headers, chunks, `Expect` and `Upgrade`."""

from collections.abc import Callable
from dataclasses import replace

import httptools

from npu_serving.core.errors import invalid
from npu_serving.core.pieces import Bytes
from npu_serving.transport.body_reader import BULK_BYTES
from npu_serving.transport.connection import Connection
from npu_serving.transport.http_head import Head

_HEADER_OVERHEAD = 32  # As HTTP/2 counts, so that a flood of empty headers has a size too.


class IncrementalParser:
    """Follows a connection byte by byte, and hands it each whole request."""

    def __init__(
        self,
        connection: Connection,
        check_head: Callable[[Head], None],
        on_request: Callable[[Head, Bytes, int], None],
    ) -> None:
        self._check_head, self._on_request = check_head, on_request
        self._connection, self._limits = connection, connection.context.limits
        self._start_anew()

    @property
    def held_bytes(self) -> int:
        return len(self._body) + max(self._head_size, self._unparsed_size)

    @property
    def head(self) -> Head:
        """As far as it has come."""
        parser = self._parser
        method = parser.get_method() if self._url else b""
        keeps_alive = parser.should_keep_alive()
        return Head(method, self._url, self._headers, keeps_alive, spellings=self._spellings)

    def feed(self, data: bytes) -> None:
        """Raises ServingError if the stream can no longer be followed."""
        while data:
            self._unparsed_size += len(data)
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + data[upgrade.args[0] :]
                self._start_anew()
            except httptools.HttpParserCallbackError as error:
                raise error.__context__ or error from None
            except httptools.HttpParserError as error:
                raise invalid(f"this is not HTTP, gRPC or brpc: {error}") from None
        self._limits.check_headers(self._unparsed_size)  # httptools hoards an unfinished header.

    def forget(self) -> None:
        self._url, self._body = b"", bytearray()
        self._headers: dict[bytes, bytes] = {}
        self._spellings: dict[bytes, bytes] = {}
        self._head_size = self._unparsed_size = 0
        self.is_mid_request = self._has_head = False

    # httptools calls the `on_` methods.

    def on_message_begin(self) -> None:
        self.is_mid_request = True

    def on_url(self, url: bytes) -> None:
        self._count_head(len(url))
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count_head(len(name) + len(value) + _HEADER_OVERHEAD)
        if not self._has_head:  # A trailer must not replace a header that a proxy has set.
            self._headers[name.lower()], self._spellings[name.lower()] = value, name

    def on_headers_complete(self) -> None:
        self._unparsed_size, self._has_head = 0, True
        is_chunked = b"transfer-encoding" in self._headers
        if least_size := int(self._headers.get(b"content-length", is_chunked)):
            self._check_head(replace(self.head, body_size=least_size))
        if b"expect" in self._headers and self._connection.is_idle:
            self._connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, chunk: bytes) -> None:
        self._unparsed_size = 0
        self._limits.check_body(len(self._body) + len(chunk))
        self._body += chunk
        if len(self._body) > self._connection.buffers.size + BULK_BYTES:
            self._connection.check_room(len(self._body))

    def on_message_complete(self) -> None:
        if not self._parser.should_upgrade():
            head, head_size = self.head, self._head_size
            body = memoryview(self._body) if len(self._body) >= BULK_BYTES else bytes(self._body)
            self.forget()
            self._on_request(head, body, head_size)

    def _start_anew(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self.forget()

    def _count_head(self, size: int) -> None:
        self._head_size += size
        self._limits.check_headers(self._head_size)

    def _without_upgrade(self) -> bytes:
        """Java's client and `curl --http2` offer HTTP/2, and the parser stops at such a head."""
        if self._headers.pop(b"upgrade", None) is None:
            raise invalid("CONNECT is not supported")
        self._headers.pop(b"expect", None)
        lines = [b"%b %b HTTP/1.1" % (self._parser.get_method(), self._url)]
        lines += [b"%b: %b" % (self._spellings[n], value) for n, value in self._headers.items()]
        return b"\r\n".join([*lines, b"", b""])
