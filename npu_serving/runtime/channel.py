"""The server's end of the line to one instance in a worker."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, cast

from npu_serving.core.background import in_background
from npu_serving.core.errors import Cause, ServingError
from npu_serving.runtime.arena import Arena, Copy
from npu_serving.runtime.framing import framed, framed_parts, take_messages

_NO_MEMORY = "the server has no memory or thread to hand these inputs to the worker"
_TRIM_SECONDS = 3


class Channel(asyncio.Protocol):
    """One question at a time, and its answer."""

    def __init__(self, on_close: Callable[[], None]) -> None:
        with ExitStack() as half_made:
            self.inputs = half_made.enter_context(closing(Arena()))
            self.outputs = half_made.enter_context(closing(Arena()))
            self._near, self._far = socket.socketpair()
            half_made.pop_all()
        self._on_close = on_close
        self._on_answer: Callable[[Any], None] | None = None
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._trimming: asyncio.TimerHandle | None = None
        self._is_trim_due = False

    @property
    def worker_descriptors(self) -> tuple[int, int, int]:
        return self._far.fileno(), self.inputs.descriptor, self.outputs.descriptor

    async def connect(self) -> None:
        """Call once the worker has inherited its descriptors."""
        self._far.close()
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._near)

    def ask(self, message: object, on_answer: Callable[[Any], None]) -> None:
        self._on_answer = on_answer
        if self._transport and not self._transport.is_closing():
            self._transport.write(framed(message))

    def ask_at_length(
        self, message: object, on_answer: Callable[[Any], None], copies: list[Copy]
    ) -> None:
        """As `ask`, with the copies and the pickling beside the loop."""

        def prepare() -> list[bytes]:
            for copy in copies:
                copy()
            return framed_parts(message)

        async def send() -> None:
            try:
                parts = await in_background(prepare)
            except (MemoryError, RuntimeError):
                self.answer(ServingError(Cause.OVERLOADED, _NO_MEMORY))
                return
            if self._transport and not self._transport.is_closing():
                self._transport.writelines(parts)

        self._on_answer = on_answer
        self._sending = asyncio.create_task(send())

    def answer(self, message: object) -> None:
        """End the open question, if there is one."""
        on_answer, self._on_answer = self._on_answer, None
        if on_answer:
            on_answer(message)

    def trim_when_due(self) -> None:
        """Call between runs, when the worker uses neither arena."""
        if self._is_trim_due:
            self._is_trim_due, self._trimming = False, None
            self.inputs.trim()
            self.outputs.trim()
        if not self._trimming and (self.inputs.is_large or self.outputs.is_large):
            self._trimming = asyncio.get_running_loop().call_later(_TRIM_SECONDS, self._trim_soon)

    def _trim_soon(self) -> None:
        self._is_trim_due = True
        if not self._on_answer:
            self.trim_when_due()

    def hang_up(self) -> None:
        if self._transport:
            self._transport.close()
        else:
            self._near.close()
            self._far.close()

    def close(self) -> None:
        self.hang_up()
        self.inputs.close()
        self.outputs.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        for message in take_messages(self._received):
            self.answer(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()
