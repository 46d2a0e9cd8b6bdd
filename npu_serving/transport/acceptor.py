"""Turns an accepted socket into an HTTP, gRPC or brpc connection, all on one port."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from npu_serving.core.background import Tasks
from npu_serving.core.errors import Cause, ServingError
from npu_serving.transport.brpc import BrpcConnection
from npu_serving.transport.certificates import ServerTls
from npu_serving.transport.connection import Connection, ServerContext
from npu_serving.transport.http import HttpConnection
from npu_serving.transport.routes import Routes
from npu_serving.transport.secrets import FromFiles
from npu_serving.transport.statuses import counted

if TYPE_CHECKING:
    from ssl import SSLContext

_BRPC_OPENING = b"PRPC"
_HTTP2_OPENING = b"PRI "
_TLS_OPENING = b"\x16\x03"
EXTRA_CONNECTIONS = 64
"""Connections past the limit that are kept just long enough to be told of it."""


class Sniffer(Connection):
    """Reads a connection's first bytes, and hands it to TLS or to the transport that they name."""

    _seen = b""

    def __init__(
        self, context: ServerContext, routes: Routes, tls: "Callable[[], SSLContext] | None" = None
    ) -> None:
        super().__init__(context)
        self._routes = routes
        self._tls = tls

    @property
    def waits_for_client(self) -> bool:
        return True

    def data_received(self, data: bytes) -> None:
        self._seen += data
        if len(self._seen) < len(_BRPC_OPENING):
            return
        if self._tls and self._seen.startswith(_TLS_OPENING):
            self._start_tls(self._tls())
            return
        connection = _connection_type(self._seen)(self.context, self._routes)
        if refusal := self._refusal():
            connection.refuse_calls(refusal)
        self.context.connections.discard(self)
        self.idle_period = None
        self.transport.set_protocol(connection)
        connection.connection_made(self.transport)
        connection.data_received(self._seen)

    def _refusal(self) -> ServingError | None:
        context = self.context
        if self._tls:
            return ServingError(Cause.UNAUTHENTICATED, "this port takes only TLS; use https://")
        self.idle_period = None  # It has just sent data, so it must not be dropped as idle.
        if (
            len(context.connections) > context.limits.max_connections
            and not context.watchdog.drop_idle()
        ):
            return context.limits.too_many_connections()
        return None

    def _start_tls(self, tls_context: "SSLContext") -> None:
        from npu_serving.transport.tls import TlsLayer

        hello, self._seen, self._tls = self._seen, b"", None
        self.transport = layer = TlsLayer(self.transport, self, tls_context, self._note_failure)
        layer.data_received(hello)

    def _note_failure(self, reason: str) -> None:
        self.context.access_log.note_drop(
            self.client, counted(ServingError(Cause.UNAUTHENTICATED, reason))
        )


def _connection_type(opening: bytes) -> Callable[[ServerContext, Routes], Connection]:
    if opening.startswith(_BRPC_OPENING):
        return BrpcConnection
    if opening.startswith(_HTTP2_OPENING):
        from npu_serving.transport.grpc import GrpcConnection

        return GrpcConnection
    return HttpConnection


class Acceptor:
    """Takes accepted sockets, as long as `--max_connections` leaves room for them."""

    def __init__(
        self, context: ServerContext, routes: Routes, tls: ServerTls | None = None
    ) -> None:
        self.context = context
        self._routes = routes
        self._tls_context = FromFiles(tls.read, tls.paths) if tls else None
        self._arriving = 0
        self._tasks = Tasks()

    def adopt(self, client: socket.socket, is_secure: bool) -> None:
        context = self.context
        excess = len(context.connections) + self._arriving - context.limits.max_connections
        if excess >= 0 and not context.watchdog.drop_idle() and excess >= EXTRA_CONNECTIONS:
            context.access_log.note_drop("unknown", counted(context.limits.too_many_connections()))
            client.close()
            return
        self._arriving += 1
        self._tasks.start(self._connect(client, is_secure))

    async def _connect(self, client: socket.socket, is_secure: bool) -> None:
        tls_context = self._tls_context
        tls = (lambda: tls_context.value) if is_secure and tls_context else None
        try:
            with suppress(OSError):  # The client has already closed it.
                sniffer = partial(Sniffer, self.context, self._routes, tls)
                await asyncio.get_running_loop().connect_accepted_socket(sniffer, client)
        finally:
            self._arriving -= 1
            self.context.watchdog.start()
