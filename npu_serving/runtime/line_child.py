"""A worker process with one line to the server, on which either side may speak at any time."""

import asyncio
import socket
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, cast

from npu_serving.core.device import Device
from npu_serving.core.shortages import cannot
from npu_serving.runtime.child import WorkerProcess
from npu_serving.runtime.framing import framed, take_messages


class LineChild(WorkerProcess, asyncio.Protocol):
    def __init__(self, subject: str) -> None:
        super().__init__(subject)
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        for message in take_messages(self._received):
            self._take(*message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()

    @abstractmethod
    def _take(self, kind: str, *rest: Any) -> None: ...

    async def _open_line(
        self, module: str, environment: Mapping[str, str], devices: Sequence[Device] = ()
    ) -> None:
        try:
            near, far = socket.socketpair()
            with far, ExitStack() as half_made:
                half_made.enter_context(near)
                self._spawn(module, [[far.fileno()]], environment, devices)
                half_made.pop_all()
        except OSError as error:
            raise cannot("start a worker", error) from None
        await self._loop.create_unix_connection(lambda: self, sock=near)

    def _send(self, message: tuple[object, ...]) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(framed(message))

    def _hang_up(self) -> None:
        if self._transport:
            self._transport.close()
