"""Starting front ends, dealing new connections out to them, and replacing one that dies."""

import asyncio
import logging
import socket
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace

from npu_serving.core.background import Tasks
from npu_serving.core.backoff import growing_delays
from npu_serving.core.errors import ServingError
from npu_serving.runtime.child import WorkerProcess
from npu_serving.server.fronts.relayed import PLAIN, SECURE, WIND_DOWN, MainEnd
from npu_serving.transport.certificates import TlsFiles
from npu_serving.transport.context import TransportConfig
from npu_serving.transport.routes import Routes

log = logging.getLogger(__name__)

_STEADY_SECONDS = 30


class _Front(WorkerProcess):
    def __init__(self, routes: Routes) -> None:
        super().__init__("a front end")
        self.link = MainEnd(routes, self._end)
        self._routes = routes

    async def start(self, rules: TransportConfig, tls: TlsFiles | None) -> None:
        self._sockets, far_sockets = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._sockets.setblocking(False)
        with far_sockets:
            self.link.descriptors = (far_sockets.fileno(),)
            await self._spawn("npu_serving.server.fronts.front_main", [self.link], {})
        self.link.relay((rules, tls, list(self._routes.rpc), list(self._routes.streams)))

    def takes(self, word: bytes, *descriptors: int) -> bool:
        with suppress(OSError):
            return self.is_alive and socket.send_fds(self._sockets, [word], descriptors) > 0
        return False

    def _close_channels(self) -> None:
        self.link.flush()
        if self.link.socket:
            with suppress(OSError):  # It may be waiting for us to read.
                self.link.socket.shutdown(socket.SHUT_RD)
        self.link.close()
        self._sockets.close()


class Fronts:
    def __init__(self, routes: Routes, rules: TransportConfig, tls: TlsFiles | None) -> None:
        self._routes, self._rules, self._tls = routes, rules, tls
        self._fronts: deque[_Front] = deque()
        self._tasks = Tasks()

    @property
    def is_idle(self) -> bool:
        return all(front.link.is_idle for front in self._fronts)

    async def start(self, count: int) -> None:
        self._rules = replace(self._rules, limits=self._rules.limits.shared_by(count))
        for _ in range(count):
            self._tasks.start(self._keep_one_running(await self._add()))

    def adopt(self, client: socket.socket, is_secure: bool) -> bool:
        """In turn: the kernel would leave most lasting connections with whichever woke first."""
        self._fronts.rotate()
        word = SECURE if is_secure else PLAIN
        if is_taken := any(front.takes(word, client.fileno()) for front in self._fronts):
            client.close()
        return is_taken

    def wind_down(self) -> None:
        for front in self._fronts:
            front.takes(WIND_DOWN)

    async def stop(self) -> None:
        await self._tasks.cancel()
        await asyncio.gather(*(front.stop() for front in self._fronts))

    async def _add(self) -> _Front:
        await (front := _Front(self._routes)).start(self._rules, self._tls)
        self._fronts.append(front)
        return front

    async def _keep_one_running(self, front: _Front) -> None:
        delays = growing_delays(0.05, 30)
        while True:
            started = time.monotonic()
            log.warning("%s, and another starts", await asyncio.shield(front.ended))
            if time.monotonic() - started > _STEADY_SECONDS:
                delays = growing_delays(0.05, 30)
            await asyncio.sleep(next(delays))
            with suppress(OSError, ServingError):
                dead, front = front, await self._add()
                self._fronts.remove(dead)
