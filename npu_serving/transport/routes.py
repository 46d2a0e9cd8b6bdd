"""Finds the handler of a call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

import httptools

from npu_serving.core.errors import Cause, ServingError, quoted
from npu_serving.core.pieces import Bytes
from npu_serving.transport.connection import RpcCall
from npu_serving.transport.http_call import HttpCall
from npu_serving.transport.http_head import LONGEST_REMEMBERED
from npu_serving.transport.statuses import REFUSALS, error_body

if TYPE_CHECKING:
    from npu_serving.transport.grpc_calls import GrpcStream

Methods: TypeAlias = dict[bytes, Callable[[HttpCall], None]]


_MOST_REMEMBERED = 4096


@dataclass
class Routes:
    """Maps paths to handlers. A handler answers now or later, or raises ServingError."""

    http: dict[bytes, Methods] = field(default_factory=dict)
    """By path, then by method."""
    rpc: dict[str, Callable[[RpcCall], None]] = field(default_factory=dict)
    """By `/package.Service/method`, for gRPC and brpc alike."""
    streams: dict[str, Callable[["GrpcStream"], Callable[[Bytes], None]]] = field(
        default_factory=dict
    )
    """gRPC methods that stream both ways. Each gives what takes that stream's messages."""
    finders: list[Callable[[bytes], Methods | None]] = field(default_factory=list)
    """For paths with a part that varies. What one finds is remembered."""
    _found: dict[bytes, Methods] = field(default_factory=dict)

    def serve_http(self, call: HttpCall) -> None:
        method, url = call.head.method, call.head.url
        methods = self.http.get(url) or self._found.get(url) or self._find(url)
        handler = methods.get(b"GET" if method == b"HEAD" else method)
        if handler is None:
            REFUSALS[Cause.INVALID_INPUT] += 1
            allowed = b", ".join(methods)
            body = error_body(url, 405, f"this path takes only {allowed.decode()}")
            call.respond(body, status=405, extra=b"Allow: %b\r\n" % allowed)
            return
        handler(call)

    def _find(self, url: bytes) -> Methods:
        if methods := self.http.get(path := path_of(url)):
            return methods
        for find in self.finders:
            if methods := find(path):
                if len(self._found) >= _MOST_REMEMBERED:
                    self._found.clear()
                if len(url) < LONGEST_REMEMBERED:
                    self._found[url] = methods
                return methods
        shown = quoted(url.partition(b"?")[0].decode(errors="replace"))  # A query may hold a key.
        raise ServingError(Cause.NOT_FOUND, f"nothing is served at {shown}")


def path_of(url: bytes) -> bytes:
    try:
        return (httptools.parse_url(url).path or b"").rstrip(b"/")
    except httptools.HttpParserInvalidURLError:
        return b""
