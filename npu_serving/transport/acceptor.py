"""Where an accepted socket becomes a connection, if there is room for one."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from npu_serving.core.background import Tasks
from npu_serving.core.errors import Cause, ServingError
from npu_serving.transport.brpc import BrpcConnection
from npu_serving.transport.certificates import TlsFiles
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
STANDING_ROOM = 64
"""Connections past the limit that are kept just long enough to be told of it."""


class Sniffer(Connection):
    _seen = b""

    def __init__(
        self, site: ServerContext, routes: Routes, tls: "Callable[[], SSLContext] | None" = None
    ) -> None:
        super().__init__(site)
        self._routes = routes
        self._tls = tls

    @property
    def is_waited_for(self) -> bool:
        return True

    def data_received(self, data: bytes) -> None:
        self._seen += data
        if len(self._seen) < len(_BRPC_OPENING):
            return
        if self._tls and self._seen.startswith(_TLS_OPENING):
            self._start_tls(self._tls())
            return
        connection = _connection_type(self._seen)(self.site, self._routes)
        if refusal := self._refusal():
            connection.turn_away(refusal)
        self.site.connections.discard(self)
        self.lull = None
        self.transport.set_protocol(connection)
        connection.connection_made(self.transport)
        connection.data_received(self._seen)

    def _refusal(self) -> ServingError | None:
        site = self.site
        if self._tls:
            return ServingError(Cause.UNAUTHENTICATED, "this port takes only TLS; use https://")
        self.lull = None  # It has just spoken, and so is not the one to go.
        if len(site.connections) > site.limits.max_connections and not site.watchdog.drop_a_spare():
            return site.limits.too_many_connections()
        return None

    def _start_tls(self, context: "SSLContext") -> None:
        from npu_serving.transport.tls import TlsLayer

        hello, self._seen, self._tls = self._seen, b"", None
        self.transport = layer = TlsLayer(self.transport, self, context, self._note_failure)
        layer.data_received(hello)

    def _note_failure(self, reason: str) -> None:
        self.site.journal.note_drop(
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
    def __init__(self, site: ServerContext, routes: Routes, tls: TlsFiles | None = None) -> None:
        self.site = site
        self._routes = routes
        self._context = FromFiles(tls.read, tls.paths) if tls else None
        self._arriving = 0
        self._tasks = Tasks()

    def adopt(self, client: socket.socket, is_secure: bool) -> None:
        site = self.site
        excess = len(site.connections) + self._arriving - site.limits.max_connections
        if excess >= 0 and not site.watchdog.drop_a_spare() and excess >= STANDING_ROOM:
            site.journal.note_drop("unknown", counted(site.limits.too_many_connections()))
            client.close()
            return
        self._arriving += 1
        self._tasks.start(self._connect(client, is_secure))

    async def _connect(self, client: socket.socket, is_secure: bool) -> None:
        context = self._context
        tls = (lambda: context.value) if is_secure and context else None
        try:
            with suppress(OSError):  # It has hung up already.
                sniffer = partial(Sniffer, self.site, self._routes, tls)
                await asyncio.get_running_loop().connect_accepted_socket(sniffer, client)
        finally:
            self._arriving -= 1
            self.site.watchdog.start()
