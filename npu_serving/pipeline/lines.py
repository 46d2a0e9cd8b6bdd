"""Messages between the server and its op workers.

They are pickled, so both ends must be ours: see `running/door.py`.
"""

import asyncio
import pickle
import select
import socket
from collections.abc import Callable
from typing import Any, cast

from npu_serving.runtime.framing import LENGTH, framed, framed_parts, take_messages

TOO_LATE = "too late"
"""A worker's answer to a job that it did not begin in time."""
_GATHER_SECONDS = 0.001


class Line(asyncio.Protocol):
    """The server's end."""

    def __init__(self, on_message: Callable[[Any], None]) -> None:
        self.on_message = on_message
        self.on_close: Callable[[], None] = lambda: None
        self.gone = False
        self._received = bytearray()
        self._unsent: list[bytes] = []

    def send(self, message: object) -> None:
        """The messages of one turn of the loop go in one write, and wake the worker once."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._write)
        self._unsent += framed_parts(message)

    def _write(self) -> None:
        frames, self._unsent = self._unsent, []
        if not self.transport.is_closing():
            self.transport.writelines(frames)

    def let_messages_gather(self) -> None:
        """Waking for each of many quick answers costs more than reading them."""
        if self.transport.is_reading():
            self.transport.pause_reading()
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._read_again)

    def _read_again(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def has_unread(self) -> bool:
        if self.transport.is_closing():
            return False
        poll = select.poll()
        poll.register(self.transport.get_extra_info("socket").fileno(), select.POLLIN)
        return bool(poll.poll(0))

    def close(self) -> None:
        self.gone = True
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.gone:  # What a refused caller has sent must never be unpickled.
            return
        self._received += data
        for message in take_messages(self._received):
            self.on_message(message)
            if self.gone:
                return

    def connection_lost(self, exc: Exception | None) -> None:
        self.gone = True
        self.on_close()


class BlockingLine:
    """A worker's end."""

    def __init__(self, address: str, greeting: object) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(None)  # Whatever default the script has set.
        self.socket.connect(address)
        self._reader = self.socket.makefile("rb")
        self.send(greeting)

    def send(self, message: object) -> None:
        self.socket.sendall(framed(message))

    def receive(self) -> Any:
        """Raises ConnectionError once the server has hung up."""
        head = self._reader.read(LENGTH.size)
        size = LENGTH.unpack(head)[0] if len(head) == LENGTH.size else 1
        if len(data := self._reader.read(size)) < size:
            raise ConnectionError("the server has stopped")
        return pickle.loads(data)

    def close(self) -> None:
        self._reader.close()
        self.socket.close()
