"""The line between a front end and the main process. One turn's notes cross it in one write."""

import asyncio
from typing import Any, cast

from npu_serving.runtime.framing import framed, framed_parts, take_messages

Note = tuple[Any, ...]
Who = tuple[bool, str, bytes]
"""Whether a caller may manage the server, its request's id, and its tenant."""
PLAIN, SECURE = b"+", b"S"
"""What goes with a client's socket: whether its port takes TLS."""
WIND_DOWN = b"-"
"""Sent the same way, with no socket."""

_LARGE_BYTES = 1 << 20


class Link(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self._unsent: list[Note] = []
        self._received = bytearray()

    def on_notes(self, notes: list[Note]) -> None:
        raise NotImplementedError

    def send(self, note: Note, size: int = 0) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.flush)
        self._unsent.append(note)
        if size > _LARGE_BYTES:
            self.flush(is_large=True)

    def flush(self, is_large: bool = False) -> None:
        notes, self._unsent = self._unsent, []
        if notes and not self.transport.is_closing():
            for part in framed_parts(notes) if is_large else [framed(notes)]:
                self.write(part)

    def write(self, data: bytes) -> None:
        self.transport.write(data)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        for notes in take_messages(self._received):
            self.on_notes(notes)
