"""Accepts the connections that op workers make to the server.

It is an abstract Unix socket, so it needs no file and is never on the network. Any local process
could connect, and messages are pickled, so those of another user are turned away unread.
"""

import asyncio
import os
import secrets
import socket
from collections.abc import Callable
from typing import Any

from npu_serving.runtime.channel import Channel


def new_address() -> str:
    return f"\0npu_serving/ops/{secrets.token_hex(16)}"


class _WorkerConnection(Channel):
    def __init__(self, listener: "WorkerListener") -> None:
        super().__init__(self._greet)
        self._listener = listener

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._listener.channels.add(self)
        if self.peer.user != os.geteuid():
            self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.channels.discard(self)
        super().connection_lost(exc)

    def _greet(self, greeting: Any) -> None:
        purpose, *details = greeting
        self._listener.greeters[purpose](self, *details)


class WorkerListener:
    """Listens for op workers, and hands each new channel to the handler that it names."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.greeters: dict[str, Callable[..., None]] = {}
        """By the first word of a channel's first message. Each gets the channel, and the rest."""
        self.channels: set[Channel] = set()
        self._acceptor: asyncio.AbstractServer | None = None

    async def open(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self.address)
        self._acceptor = await asyncio.get_running_loop().create_unix_server(
            lambda: _WorkerConnection(self), sock=listener, backlog=socket.SOMAXCONN
        )

    def close(self) -> None:
        if self._acceptor:
            self._acceptor.close()
        for channel in list(self.channels):
            channel.abort()
