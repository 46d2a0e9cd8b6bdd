"""HTTP/1.1 on httptools: keep-alive, pipelining, chunks and gzip, with no web framework."""

from collections import deque
from dataclasses import replace
from functools import partial

import httptools

from npu_serving.core.errors import ServingError, invalid
from npu_serving.wire.access import is_open_page
from npu_serving.wire.compression import decompress
from npu_serving.wire.connection import Connection, for_caller
from npu_serving.wire.http_call import HttpCall
from npu_serving.wire.http_head import END_OF_HEAD, LONGEST_REMEMBERED, Head, plain_head
from npu_serving.wire.inflow import BULK_BYTES, Inflow
from npu_serving.wire.routes import path_of
from npu_serving.wire.site import Site

_NO_HEAD = Head(b"", b"", {}, False)
_HEADER_OVERHEAD = 32  # As HTTP/2 counts, so that a flood of empty headers has a size too.


class HttpConnection(Connection):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._parser = httptools.HttpRequestParser(self)
        self._calls: deque[HttpCall] = deque()
        self._takes_more = True
        self._lingers = False
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._body = bytearray()
        self._head_size = 0
        self._unparsed_size = 0
        self._is_parsing = False
        self._inflow: Inflow | None = None

    @property
    def is_idle(self) -> bool:
        return not self._calls

    @property
    def is_midway(self) -> bool:
        return self._takes_more and (self._is_parsing or self._inflow is not None)

    @property
    def arriving_bytes(self) -> int:
        return self._inflow.room if self._inflow else len(self._body) + self._unparsed_size

    @property
    def unsent_bytes(self) -> int:
        return super().unsent_bytes + self._finished_bytes()

    @property
    def is_waited_for(self) -> bool:
        """An answer that only waits its turn is not the client's fault."""
        is_unread = self.transport.get_write_buffer_size() > 0
        return self.closed or is_unread or (self.is_midway and self.is_idle)

    def data_received(self, data: bytes) -> None:
        """Plain requests are cut out whole. The parser follows all others, byte by byte."""
        self.traffic += len(data)
        at = self._inflow.add(memoryview(data)) if self._inflow else 0
        while at < len(data) and self._takes_more:
            start = data.find(END_OF_HEAD, at, at + LONGEST_REMEMBERED) + len(END_OF_HEAD)
            is_whole = start > at + len(END_OF_HEAD) and not self._is_parsing
            head = plain_head(data[at:start]) if is_whole else None
            if head is None or head.body_size > self.site.limits.max_body_size:
                self._parse(data[at:])
                return
            at = start + head.body_size
            if at <= len(data):
                self._begin(HttpCall(self, head, data[start:at]))
            else:
                self._await_body(head, memoryview(data)[start:])

    def refuse_arrivals(self, reason: ServingError) -> None:
        self.refuse(reason)
        self.send_finished()

    def ends_with(self, call: HttpCall) -> bool:
        """Takes no more after this call, unless a later one has begun to come."""
        if not self._calls or self._calls[-1] is not call or self.is_midway:
            return False
        self._takes_more, self._lingers = False, True
        return True

    def eof_received(self) -> bool:
        """A probe may stop writing and go on reading. Any other caller has left."""
        if self._calls and all(call.head.method in (b"GET", b"HEAD") for call in self._calls):
            self._takes_more = False
            return True
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._inflow, self._body = None, bytearray()

    def _finished_bytes(self) -> int:
        return sum(len(call.response or call.streamed or b"") for call in self._calls)

    def _await_body(self, head: Head, opening: memoryview) -> None:
        try:
            self._check_head(head)
        except ServingError as error:
            self.refuse(error, head)
            return
        whole, refuse = partial(self._begin_with, head), partial(self.refuse, head=head)
        self._inflow = Inflow(self, head.body_size, whole, refuse)
        self._inflow.add(opening)

    def _check_head(self, head: Head) -> None:
        """Before a body is taken in, so that a stranger's costs no memory."""
        if self.is_gated:
            is_open = not head.body_size and is_open_page(head.method, path_of(head.url))
            self.check_entry(head.headers, is_open)
        self.site.limits.check_body(head.body_size)
        if head.body_size > self.site.limits.max_queued_bytes:
            raise self.site.limits.no_room_for(head.body_size)

    def _parse(self, data: bytes) -> None:
        self._unparsed_size += len(data)
        try:
            self._parser.feed_data(data)
            if self.is_midway:  # The parser hoards an unfinished header.
                self.site.limits.check_headers(self._unparsed_size)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserCallbackError as error:
            cause = error.__context__
            self.refuse(for_caller(cause if isinstance(cause, Exception) else error))
        except httptools.HttpParserError as error:
            self.refuse(invalid(f"this is not HTTP, gRPC or brpc: {error}"))
        except ServingError as error:
            self.refuse(error)

    def send_finished(self) -> None:
        """Answers leave in the order that their requests came."""
        calls = self._calls
        while calls and (response := calls[0].response) is not None:
            calls.popleft()
            self.write(response)
        if calls and calls[0].streamed:
            self.write(calls[0].take_streamed())
        if not (calls or self._takes_more or self.closed):
            self.close_once_heard() if self._lingers else self.close()

    # httptools calls the `on_` methods.

    def on_message_begin(self) -> None:
        self._is_parsing, self._head_size = True, 0

    def on_url(self, url: bytes) -> None:
        self._count_head(len(url))
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count_head(len(name) + len(value) + _HEADER_OVERHEAD)
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._unparsed_size = 0
        is_chunked = b"transfer-encoding" in self._headers
        if least_size := int(self._headers.get(b"content-length", is_chunked)):
            self._check_head(replace(self._head(), body_size=least_size))
        if b"expect" in self._headers and not self._calls:
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, chunk: bytes) -> None:
        self._unparsed_size = 0
        self.site.limits.check_body(len(self._body) + len(chunk))
        self._body += chunk
        if len(self._body) > self.buffers.size + BULK_BYTES:
            self.check_room(len(self._body))

    def on_message_complete(self) -> None:
        if self._parser.should_upgrade() or not self._takes_more:
            return
        head, body = self._head(), bytes(self._body)
        self._url, self._headers, self._body, self._is_parsing = b"", {}, bytearray(), False
        self._begin(HttpCall(self, head, body))

    def _head(self) -> Head:
        parser = self._parser
        return Head(parser.get_method(), self._url, self._headers, parser.should_keep_alive())

    def _count_head(self, size: int) -> None:
        self._head_size += size
        self.site.limits.check_headers(self._head_size)

    def _begin_with(self, head: Head, body: memoryview) -> None:
        self._inflow = None
        if len(body) < BULK_BYTES or b"content-encoding" in head.headers:
            self._begin(HttpCall(self, head, bytes(body)))
        else:
            self._begin(HttpCall(self, head, b"", body))

    def _begin(self, call: HttpCall) -> None:
        head, site, calls = call.head, self.site, self._calls
        if len(calls) >= site.limits.max_calls_per_connection:
            self.send_finished()
            if len(calls) >= site.limits.max_calls_per_connection:
                self.refuse(site.limits.too_many_calls(), head)
                return
        self._takes_more, self._unparsed_size, self.lull = head.keeps_alive, 0, None
        calls.append(call)
        try:
            if self.is_gated:
                self._check_head(head)
            if encoding := head.headers.get(b"content-encoding"):
                name = encoding.decode("latin-1").strip().lower()
                call.body = decompress(call.body, name, site.limits.max_inflated_size)
            if (size := len(call.bulk or call.body)) >= site.smallest_tab:
                call.open_tab(size)
            site.routes.serve_http(call)
        except Exception as error:
            call.fail(for_caller(error))

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2. The parser stops there, so start anew."""
        if self._headers.pop(b"upgrade", None) is None:
            self.refuse(invalid("CONNECT is not supported"))
            return
        self._headers.pop(b"expect", None)
        lines = [b"%b %b HTTP/1.1" % (self._parser.get_method(), self._url)]
        lines += [b"%b: %b" % header for header in self._headers.items()]
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._headers, self._unparsed_size = b"", {}, 0
        self._parse(b"\r\n".join([*lines, b"", rest]))

    def refuse(self, error: ServingError, head: Head = _NO_HEAD) -> None:
        """After an error in the framing, nothing more on this connection can be trusted."""
        if not self._takes_more:
            return
        self._takes_more, self._lingers = False, True
        if self._inflow:
            self._inflow.abandon()
        if head is _NO_HEAD and self._url:
            head = self._head()
        self._url, self._body, self._inflow, self._unparsed_size = b"", bytearray(), None, 0
        self.count_buffers()
        self._calls.append(call := HttpCall(self, replace(head, keeps_alive=False), b""))
        call.fail(error)
