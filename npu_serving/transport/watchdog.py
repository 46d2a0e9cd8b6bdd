"""Finds the clients that keep the server waiting, by looking at every connection now and then."""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from npu_serving.core.errors import ServingError
from npu_serving.transport.budget import ByteBudget
from npu_serving.transport.limits import TransportLimits

if TYPE_CHECKING:
    from npu_serving.transport.connection import Connection

STRIDE_BYTES = 64 << 10
"""Less than this is no progress, so that a trickle cannot hold a connection for ever."""
_USUAL_PAUSE = 1.0
_SHORTEST_PAUSE = 0.25


@dataclass(slots=True)
class IdlePeriod:
    """A stretch in which a connection has made no progress. Each new call ends it."""

    moved: int
    is_stall: bool
    """The server waits for the client. If not, the connection is only unused."""
    seconds: float = 0.0

    def lasts_at(self, moved: int) -> bool:
        return abs(moved - self.moved) < STRIDE_BYTES


class ConnectionWatchdog:
    def __init__(self, limits: TransportLimits, connections: Collection["Connection"]) -> None:
        self._limits = limits
        self._connections = connections
        self.budget = ByteBudget(limits, self._drop_a_hoarder)
        self._is_due = False
        self._looked_at = 0.0
        self._spare: list[Connection] = []
        self._hoarders: list[Connection] = []

    def start(self) -> None:
        """It goes on while there are connections."""
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(_USUAL_PAUSE, self._tick)

    def drop_a_spare(self) -> bool:
        """Makes room for a connection: the longest stalled goes first, then the longest unused."""
        self._look()
        return _drop_last(self._spare, self._limits.too_many_connections())

    def _drop_a_hoarder(self) -> bool:
        self._look()
        return _drop_last(self._hoarders, self._limits.no_room_for(0))

    def _tick(self) -> None:
        self._is_due = False
        self._look()
        self.budget.has_room()  # Unread replies may have filled it.
        if self._connections:
            self.start()

    def _look(self) -> None:
        now, patience = time.monotonic(), self._limits.client_timeout
        if now - self._looked_at < _SHORTEST_PAUSE:
            return
        # Time in which the server itself was held up is not the client's.
        pause, self._looked_at = min(now - self._looked_at, _USUAL_PAUSE), now
        ranked = []
        for connection in list(self._connections):
            if not (lull := _follow(connection, pause)):
                continue
            if lull.is_stall and lull.seconds >= patience:
                connection.drop(self._limits.too_slow())
            elif lull.seconds >= (_SHORTEST_PAUSE if lull.is_stall else patience):
                ranked.append(((lull.is_stall, lull.seconds), connection))
        self._spare = [each for _, each in sorted(ranked, key=lambda pair: pair[0])]
        self._hoarders = sorted(
            (each for each in self._spare if each.buffers.size), key=lambda each: each.buffers.size
        )


def _follow(connection: "Connection", pause: float) -> IdlePeriod | None:
    connection.count_buffers()
    is_stall, lull, moved = connection.is_waited_for, connection.lull, connection.moved
    if not (is_stall or connection.is_idle):
        connection.lull = None
    elif lull and lull.is_stall == is_stall and lull.lasts_at(moved):
        lull.seconds += pause
    else:
        connection.lull = IdlePeriod(moved, is_stall)
    return connection.lull


def _drop_last(candidates: list["Connection"], reason: ServingError) -> bool:
    while candidates:
        connection = candidates.pop()
        lull = connection.lull
        if lull and lull.seconds and lull.lasts_at(connection.moved):
            connection.drop(reason)
            return True
    return False
