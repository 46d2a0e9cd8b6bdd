"""Implements the client's side of HTTP/1.1, parsed by httptools."""

import httptools
import orjson

from npu_serving.client.address import Address
from npu_serving.client.transports.errors import (
    CAUSE_OF_HTTP,
    decompressed,
    malformed_reply,
    refusal,
    too_large,
)
from npu_serving.client.transports.interface import Answer, ClientCall
from npu_serving.core.errors import ServingError, one_line


class Http:
    """Is the `ClientTransport` for HTTP/1.1."""

    def __init__(self, address: Address) -> None:
        self.is_reusable = True
        self._address = address
        self._outgoing = b""

    def begin(self, call: ClientCall, seconds: float) -> None:
        headers = {"host": str(self._address), **call.headers, "content-length": len(call.body)}
        if call.is_gzipped:
            headers["content-encoding"] = "gzip"
        lines = [f"POST {call.path} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
        self._outgoing = "\r\n".join(lines).encode() + call.body
        self._limit = call.max_reply_size
        self._parser = httptools.HttpResponseParser(self)
        self._encoding = "identity"
        self._chunks: list[bytes] = []
        self._size = self._status = 0

    def outgoing(self) -> bytes:
        data, self._outgoing = self._outgoing, b""
        return data

    def receive(self, data: bytes) -> Answer | None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise malformed_reply("HTTP", error) from None
        if self._size > self._limit:
            raise too_large("reply", self._limit)
        if not self._status:
            return None
        body, self._chunks = decompressed(b"".join(self._chunks), self._encoding, self._limit), []
        return body if self._status == 200 else http_refusal(self._status, body)

    # httptools calls the `on_` methods.

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-encoding":
            self._encoding = value.decode("latin-1").strip().lower()

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._size += len(chunk)

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # Those below are interim.
            self._status = status
            self.is_reusable = self._parser.should_keep_alive()


def http_refusal(status: int, body: bytes, most_text: int = 400) -> ServingError:
    """Our server gives its reason in JSON; the stock server and a proxy give plain text."""
    try:
        reason = str(orjson.loads(body)["error"])
    except (ValueError, KeyError, TypeError):
        reason = one_line(body.decode(errors="replace"), most_text)
    return refusal(CAUSE_OF_HTTP, status, reason)
