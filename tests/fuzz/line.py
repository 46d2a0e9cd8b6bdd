"""A conversation with the real transports, with no socket under them."""

import asyncio
import logging
from contextlib import closing, contextmanager
from itertools import pairwise
from random import Random
from zlib import crc32

from npu_serving.core import offload
from npu_serving.core.errors import invalid
from npu_serving.transport.acceptor import Sniffer
from npu_serving.transport.access import AccessRules, Secrets
from npu_serving.transport.connection import ServerContext, TransportConfig
from npu_serving.transport.grpc import GrpcConnection
from npu_serving.transport.limits import TransportLimits
from npu_serving.transport.routes import Routes
from npu_serving.transport.secrets import digest

BULK = b"@BULK@"
"""Stands for BULK_SIZE bytes, so that a short input can take the path of a large body."""
BULK_SIZE = 140_000
KEY = b"the-one-good-key"
_MIB = 1 << 20
_ROOMY = TransportConfig(TransportLimits(_MIB, _MIB, _MIB))
_KEYED = TransportConfig(_ROOMY.limits, AccessRules(Secrets(given=frozenset({digest(KEY)}))), "all")
_STRICT = [
    _KEYED,
    TransportConfig(TransportLimits(64, 64, 256, max_calls_per_connection=2)),
    TransportConfig(TransportLimits(_MIB, _MIB, max_queued_bytes=BULK_SIZE + 1000)),
    TransportConfig(TransportLimits(_MIB, _MIB, max_queued_bytes=100), log_requests="all"),
]


class Line(asyncio.Transport):
    """`calls` holds what reached the handlers, and `written` what the client would read."""

    def __init__(self, rules):
        super().__init__({"peername": ("127.0.0.1", 1)})
        self.calls, self.written, self.hung_up = [], b"", False
        self._limits, self._is_reading, self._has_written_eof = rules.limits, True, False
        routes = Routes(
            http={
                b"/echo": {b"GET": self._http, b"POST": self._http},
                b"/bulk": {b"POST": self._http},
                b"/events": {b"POST": self._events},
            },
            rpc={"/a.S/echo": self._rpc, "/a.S/fail": _refuse},
            streams={"/a.S/stream": self._stream},
        )
        self.context, self._routes = ServerContext(rules), routes
        self._protocol = Sniffer(self.context, routes)

    async def hear(self, pieces):
        self._protocol.connection_made(self)
        for piece in pieces:
            while piece and not self.hung_up:
                piece = self._deliver(piece)
                await _turns(1 if self._is_reading else 4)
                assert self._is_reading or self.hung_up, "it never reads again"
        await _turns(4)
        assert self.hung_up or all(map(_has_answered, self.context.connections)), "a call hangs"
        self._protocol.eof_received()
        self._protocol.connection_lost(None)
        await _turns(1)
        assert not self.context.connections and not self.context.budget.held
        self._routes.streams.clear()  # The collector cannot follow a cycle through C.

    def _deliver(self, data):
        if not isinstance(self._protocol, asyncio.BufferedProtocol):
            self._protocol.data_received(data)
            return b""
        buffer = self._protocol.get_buffer(-1)
        count = min(len(buffer), len(data))
        assert count
        buffer[:count] = data[:count]
        self._protocol.buffer_updated(count)
        return data[count:]

    def _record(self, body, *facts):
        assert len(body) <= max(self._limits.max_body_size, self._limits.max_inflated_size)
        self.calls.append((*facts, bytes(body)))
        return b"%d" % crc32(body)

    def _http(self, call):
        head = call.head
        call.respond(self._record(call.body, head.method, head.url, head.headers))

    def _events(self, call):
        call.send_event(self._record(call.body))
        asyncio.get_running_loop().call_soon(call.end_events)

    def _rpc(self, call):
        call.reply(self._record(call.body, call.timeout))

    def _stream(self, stream):
        def on_message(message):
            stream.send(self._record(message))
            stream.answered()

        return on_message

    # The rest is the transport.

    def write(self, data):
        assert not self._has_written_eof, "asyncio refuses a write after write_eof"
        self.written += data

    def write_eof(self):
        self._has_written_eof = self.hung_up = True

    def close(self):
        self.hung_up = True

    abort = close

    def is_closing(self):
        return self.hung_up

    def get_write_buffer_size(self):
        return 0

    def set_protocol(self, protocol):
        self._protocol = protocol

    def get_protocol(self):
        return self._protocol

    def is_reading(self):
        return self._is_reading

    def pause_reading(self):
        self._is_reading = False

    def resume_reading(self):
        self._is_reading = True


def _has_answered(connection):
    """An HTTP/2 client may leave no window for its replies, so there only the calls count."""
    if isinstance(connection, GrpcConnection):
        return all(call.is_idle for call in connection.calls.values())
    return connection.is_idle


def _refuse(call):
    raise invalid("no: 100% é\r\n")


async def _turns(count):
    for _ in range(count):
        await asyncio.sleep(0)
        while offload._queues:
            await asyncio.sleep(0.001)


@contextmanager
def _raising_logged_bugs():
    """The transports and asyncio log a bug and go on."""
    bugs, handler = [], logging.Handler(logging.ERROR)
    handler.emit = bugs.append
    loggers = [logging.getLogger(name) for name in ("npu_serving", "asyncio")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
    for record in bugs:
        raise AssertionError(record.getMessage()) from (record.exc_info or [None, None])[1]


def conversations(data):
    """The same bytes whole, and cut. They are also heard under stricter rules."""
    random, whole = Random(data), data.replace(BULK, b"x" * BULK_SIZE, 2)
    near = [random.randint(0, len(data)) for _ in range(random.choice([1, 2, 12]))]
    cuts = sorted([0, *near, random.randint(0, len(whole)), len(whole)])
    pieces = [whole[start:end] for start, end in pairwise(cuts)]
    strict = random.choice(_STRICT)
    lines = Line(_ROOMY), Line(_ROOMY), Line(strict)
    with _raising_logged_bugs(), closing(asyncio.new_event_loop()) as loop:
        for line, heard in zip(lines, ([whole], pieces, pieces), strict=True):
            loop.run_until_complete(line.hear(heard))
    assert not (strict is _KEYED and lines[2].calls and KEY not in data), "served with no key"
    return lines[:2]
