"""Opens and reuses connections to one server. Each call has its own, so threads need no lock."""

import errno
import math
import os
import socket
import ssl
import time
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

from npu_serving.client.address import Address
from npu_serving.client.transports.grpc import Grpc
from npu_serving.client.transports.interface import Answer, ClientCall, ClientTransport, TlsFiles
from npu_serving.client.waiting import Waiter, seconds_until

_MOST_IDLE = 100
_CONNECT_SECONDS = 2.0  # As the stock client; then the next server gets its turn.
_READ_SIZE = 1 << 18
_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class ClientConnection:
    """Carries one call at a time over a socket, in one transport."""

    def __init__(self, sock: socket.socket, transport: ClientTransport) -> None:
        self._socket = sock
        self._transport = transport
        self._unsent = memoryview(b"")
        self._can_send = True

    async def exchange(
        self, call: ClientCall, deadline: float, waiter: Waiter, idle: deque["ClientConnection"]
    ) -> Answer:
        """Makes the call. Afterwards this connection joins `idle`, or is closed."""
        try:
            answer = await self._send_and_receive(call, deadline, waiter)
        except BaseException:
            self.close()  # That also tells the server to drop the work.
            raise
        is_reusable = self._transport.is_reusable and self._can_send and not self._unsent
        if is_reusable and len(idle) < _MOST_IDLE:
            idle.append(self)
        else:
            self.close()
        return answer

    def close(self) -> None:
        self._socket.close()

    __del__ = close  # Stock scripts seldom call release().

    async def _send_and_receive(self, call: ClientCall, deadline: float, waiter: Waiter) -> Answer:
        """Reads while it sends, since a server may refuse a request before it has all of it."""
        self._transport.begin(call, seconds_until(deadline))
        while True:
            self._send_what_fits()
            await waiter.ready(self._socket, bool(self._unsent), seconds_until(deadline))
            if (answer := self._receive_what_came()) is not None:
                return answer

    def _send_what_fits(self) -> None:
        while self._can_send:
            self._unsent = self._unsent or memoryview(self._transport.outgoing())
            if not self._unsent:
                return
            try:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
            except _NOT_YET:
                return
            except ConnectionError:  # The server's reason may still be there to read.
                self._can_send = False

    def _receive_what_came(self) -> Answer | None:
        try:
            data = self._socket.recv(_READ_SIZE)
        except _NOT_YET:
            return None
        if not data:
            raise ConnectionResetError("the server closed the connection")
        return self._transport.receive(data)


async def open_socket(
    address: Address, tls: ssl.SSLContext | None, deadline: float, waiter: Waiter
) -> socket.socket:
    *others, last = await waiter.resolve(address.host, address.port, seconds_until(deadline))
    for found in others:
        try:
            return await _open_one(found, address.host, tls, deadline, waiter)
        except OSError:
            continue
    return await _open_one(last, address.host, tls, deadline, waiter)


async def _open_one(
    found: Any, host: str, tls: ssl.SSLContext | None, deadline: float, waiter: Waiter
) -> socket.socket:
    family, kind, protocol, _, target = found
    sock = socket.socket(family, kind, protocol)
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await _connect(sock, target, min(deadline, time.monotonic() + _CONNECT_SECONDS), waiter)
        if tls:
            sock = tls.wrap_socket(sock, server_hostname=host, do_handshake_on_connect=False)
            await _handshake(sock, deadline, waiter)
    except BaseException:
        sock.close()
        raise
    return sock


async def _connect(sock: socket.socket, target: Any, deadline: float, waiter: Waiter) -> None:
    while (code := sock.connect_ex(target)) in (errno.EINPROGRESS, errno.EALREADY):
        await waiter.ready(sock, True, seconds_until(deadline))
        if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            break
    if code not in (0, errno.EISCONN):
        raise OSError(code, os.strerror(code))


async def _handshake(sock: ssl.SSLSocket, deadline: float, waiter: Waiter) -> None:
    while True:
        try:
            return sock.do_handshake()
        except _NOT_YET as need:
            wants_to_write = isinstance(need, ssl.SSLWantWriteError)
        await waiter.ready(sock, wants_to_write, seconds_until(deadline))


class Pool:
    """Keeps the idle connections to one server, and makes calls over them."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.failed_at = -math.inf
        self.in_flight: set[object] = set()
        # By process too: a forked child must not use its parent's sockets.
        self._idle: defaultdict[tuple[int, type[ClientTransport]], deque[ClientConnection]] = (
            defaultdict(deque)
        )
        self._tls: dict[tuple[type[ClientTransport], TlsFiles], ssl.SSLContext] = {}

    async def call(self, call: ClientCall, deadline: float, waiter: Waiter) -> Answer:
        """Raises OSError if the server cannot be reached, or goes away."""
        self.in_flight.add(ticket := object())
        try:
            idle = self._idle[os.getpid(), call.transport]
            if connection := _take(idle):
                try:
                    return await connection.exchange(call, deadline, waiter, idle)
                except (ConnectionError, ssl.SSLEOFError):
                    _close_all(idle)  # The server has probably restarted since they were opened.
            sock = await open_socket(self.address, self._tls_for(call), deadline, waiter)
            connection = ClientConnection(sock, call.transport(self.address))
            return await connection.exchange(call, deadline, waiter, idle)
        finally:
            self.in_flight.remove(ticket)

    def close(self) -> None:
        """Calls under way finish first, and their connections go when they do."""
        pools, self._idle = self._idle, defaultdict(deque)
        for idle in list(pools.values()):
            _close_all(idle)

    def _tls_for(self, call: ClientCall) -> ssl.SSLContext | None:
        kind = (call.transport, call.tls_files)
        if self.address.tls and kind not in self._tls:
            context = call.tls_files.context()
            if call.transport is Grpc:
                context.set_alpn_protocols(["h2"])
            self._tls[kind] = context
        return self._tls.get(kind)


def _take(idle: deque[ClientConnection]) -> ClientConnection | None:
    with suppress(IndexError):
        return idle.pop()
    return None


def _close_all(idle: deque[ClientConnection]) -> None:
    while connection := _take(idle):
        connection.close()
