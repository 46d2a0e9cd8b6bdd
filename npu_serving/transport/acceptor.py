"""Where an accepted socket becomes a connection, if there is room for one."""

import asyncio
import socket
from contextlib import suppress
from functools import partial

from npu_serving.core.background import Tasks
from npu_serving.transport.certificates import TlsFiles
from npu_serving.transport.connection import ServerContext
from npu_serving.transport.refusals import counted
from npu_serving.transport.routes import Routes
from npu_serving.transport.secrets import FromFiles
from npu_serving.transport.sniffer import Sniffer

STANDING_ROOM = 64
"""Connections past the limit that are kept just long enough to be told of it."""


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
