"""Waits by blocking or with asyncio, so that the client is written once, as coroutines.

Those of `Blocking` never suspend, so `run_blocking` needs no event loop, and works inside one.
"""

import asyncio
import select
import socket
import time
from collections.abc import Coroutine, Sequence
from typing import Any, Protocol, TypeVar, cast

_T = TypeVar("_T")
_LONGEST_POLL_SECONDS = 3600


class Waiter(Protocol):
    """Waits for a socket, a delay or a name look-up."""

    async def ready(self, sock: socket.socket, or_writable: bool, seconds: float) -> None:
        """Returns when `sock` is readable, or sooner or later: the caller must try and see."""

    async def sleep(self, seconds: float) -> None: ...

    async def resolve(self, host: str, port: int, seconds: float) -> Sequence[Any]:
        """As `socket.getaddrinfo`."""


class Blocking:
    """Is the `Waiter` that blocks its thread."""

    async def ready(self, sock: socket.socket, or_writable: bool, seconds: float) -> None:
        poll = select.poll()
        poll.register(sock, select.POLLIN | (select.POLLOUT if or_writable else 0))
        poll.poll(min(seconds, _LONGEST_POLL_SECONDS) * 1000)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def resolve(self, host: str, port: int, seconds: float) -> Sequence[Any]:
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)


class Asyncio:
    """Is the `Waiter` that yields to the event loop."""

    async def ready(self, sock: socket.socket, or_writable: bool, seconds: float) -> None:
        loop, woken, descriptor = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
        timer = loop.call_later(seconds, woken.set)
        loop.add_reader(descriptor, woken.set)
        if or_writable:
            loop.add_writer(descriptor, woken.set)
        try:
            await woken.wait()
        finally:
            timer.cancel()
            loop.remove_reader(descriptor)
            if or_writable:
                loop.remove_writer(descriptor)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def resolve(self, host: str, port: int, seconds: float) -> Sequence[Any]:
        lookup = asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        try:
            return await asyncio.wait_for(lookup, seconds)
        except asyncio.TimeoutError:
            raise TimeoutError("the name's look-up timed out") from None


def run_blocking(work: Coroutine[Any, Any, _T]) -> _T:
    try:
        work.send(None)
    except StopIteration as finished:
        return cast(_T, finished.value)
    raise AssertionError("a blocking call waited on an event loop")


def seconds_until(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return seconds
