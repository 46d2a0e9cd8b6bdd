"""The connections to one server. Each call has one to itself, so threads need no lock."""

import math
import os
import ssl
from collections import defaultdict, deque
from contextlib import suppress

from npu_serving.client.address import Address
from npu_serving.client.connection import ClientConnection, open_socket
from npu_serving.client.transports.grpc import Grpc
from npu_serving.client.transports.interface import Answer, ClientCall, ClientTransport, Trust
from npu_serving.client.waiting import Waiter

_MOST_IDLE = 100


class Pool:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.failed_at = -math.inf
        self.in_flight: set[object] = set()
        # By process too: a forked child must not talk over its parent's sockets.
        self._idle: defaultdict[tuple[int, type[ClientTransport]], deque[ClientConnection]] = (
            defaultdict(deque)
        )
        self._tls: dict[tuple[type[ClientTransport], Trust], ssl.SSLContext] = {}

    async def call(self, call: ClientCall, deadline: float, waiter: Waiter) -> Answer:
        """Raises OSError if the server cannot be reached, or goes away."""
        self.in_flight.add(ticket := object())
        try:
            idle = self._idle[os.getpid(), call.dialect]
            if connection := _take(idle):
                try:
                    return await _exchange(connection, idle, call, deadline, waiter)
                except (ConnectionError, ssl.SSLEOFError):
                    _close_all(idle)  # The server has probably restarted since they were opened.
            sock = await open_socket(self.address, self._tls_for(call), deadline, waiter)
            connection = ClientConnection(sock, call.dialect(self.address))
            return await _exchange(connection, idle, call, deadline, waiter)
        finally:
            self.in_flight.remove(ticket)

    def close(self) -> None:
        """Calls under way finish first, and their connections go when they do."""
        pools, self._idle = self._idle, defaultdict(deque)
        for idle in list(pools.values()):
            _close_all(idle)

    def _tls_for(self, call: ClientCall) -> ssl.SSLContext | None:
        kind = (call.dialect, call.trust)
        if self.address.tls and kind not in self._tls:
            context = call.trust.context()
            if call.dialect is Grpc:
                context.set_alpn_protocols(["h2"])
            self._tls[kind] = context
        return self._tls.get(kind)


async def _exchange(
    connection: ClientConnection,
    idle: deque[ClientConnection],
    call: ClientCall,
    deadline: float,
    waiter: Waiter,
) -> Answer:
    try:
        answer = await connection.exchange(call, deadline, waiter)
    except BaseException:
        connection.close()  # That also tells the server to drop the work.
        raise
    if connection.is_reusable and len(idle) < _MOST_IDLE:
        idle.append(connection)
    else:
        connection.close()
    return answer


def _take(idle: deque[ClientConnection]) -> ClientConnection | None:
    with suppress(IndexError):
        return idle.pop()
    return None


def _close_all(idle: deque[ClientConnection]) -> None:
    while connection := _take(idle):
        connection.close()
