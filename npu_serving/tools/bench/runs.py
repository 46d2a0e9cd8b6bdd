"""Applies load for a while. A run starts idle and awaits every answer, so no slow one is lost."""

import asyncio
import itertools
import math
import ssl
from abc import ABC, abstractmethod
from functools import cache
from time import perf_counter
from typing import cast

from npu_serving.client.transports.grpc import Grpc
from npu_serving.client.transports.interface import Answer, ClientCall
from npu_serving.core.errors import Cause, ServingError
from npu_serving.tools.bench.load import Arrivals, Clients
from npu_serving.tools.bench.results import Measurements
from npu_serving.tools.bench.target import BenchWorkload, Target

_CHECK_SECONDS = 0.02
_RECONNECT_SECONDS = 0.05


class BenchConnection(asyncio.Protocol):
    """Carries one request at a time. It connects for its first, and is replaced once closed."""

    def __init__(self, target: Target, workload: BenchWorkload) -> None:
        self.due = self.sent_at = 0.0
        self.first_token_at: float | None = None
        self.is_closed = False
        self._target = target
        self._first_token = workload.first_token
        self._transport = workload.calls[0].transport(target.address)
        self._socket: asyncio.Transport | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._listener: LoadRun | None = None

    def send(self, call: ClientCall, due: float, listener: "LoadRun") -> None:
        self.due, self.first_token_at, self._listener = due, None, listener
        self.sent_at = perf_counter()
        self._transport.begin(call, self._target.timeout)
        if self._socket:
            self._flush()
        else:
            self._connecting = asyncio.create_task(self._connect())

    def fail(self, error: ServingError) -> None:
        self.close()
        self._finish(error)

    def close(self) -> None:
        self.is_closed = True
        if self._socket:
            self._socket.abort()
        elif self._connecting:
            self._connecting.cancel()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._flush()

    def connection_lost(self, error: Exception | None) -> None:
        self.is_closed = True
        self._finish(_unavailable(error or "the server closed the connection"))

    def data_received(self, data: bytes) -> None:
        if self._first_token and not self.first_token_at and self._first_token.search(data):
            self.first_token_at = perf_counter()
        try:
            answer = self._transport.receive(data)
        except ServingError as error:
            return self.fail(error)
        except ConnectionError as error:
            return self.fail(_unavailable(error))
        self._flush()
        if answer is not None:
            if not self._transport.is_reusable:
                self.close()
            self._finish(answer)
        return None

    async def _connect(self) -> None:
        host, port, is_tls = self._target.address
        tls = _tls(isinstance(self._transport, Grpc)) if is_tls else None
        try:
            await asyncio.get_running_loop().create_connection(lambda: self, host, port, ssl=tls)
        except OSError as error:
            self.is_closed = True
            self._finish(_unavailable(f"cannot connect: {error.strerror or error}"))

    def _flush(self) -> None:
        if self._socket and not self.is_closed and (data := self._transport.outgoing()):
            self._socket.write(data)

    def _finish(self, answer: Answer) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.answered(self, answer)


@cache
def _tls(is_grpc: bool) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols(["h2" if is_grpc else "http/1.1"])
    return context


def _unavailable(why: object) -> ServingError:
    return ServingError(Cause.UNAVAILABLE, str(why))


class BenchConnections:
    """Keeps the connections, so that those of the warm-up are used again."""

    def __init__(self, target: Target, workload: BenchWorkload) -> None:
        self.target, self.workload = target, workload
        self.busy: set[BenchConnection] = set()
        self._idle: list[BenchConnection] = []
        self._calls = itertools.cycle(workload.calls)

    def send(self, due: float, run: "LoadRun") -> None:
        while self._idle and self._idle[-1].is_closed:
            self._idle.pop()
        connection = self._idle.pop() if self._idle else BenchConnection(self.target, self.workload)
        self.busy.add(connection)
        connection.send(next(self._calls), due, run)

    def release(self, connection: BenchConnection) -> None:
        self.busy.remove(connection)
        self._idle.append(connection)

    def close(self) -> None:
        for connection in (*self.busy, *self._idle):
            connection.close()


class LoadRun(ABC):
    def __init__(self, connections: BenchConnections, seconds: float) -> None:
        self._connections = connections
        self._measured = Measurements()
        self._loop = asyncio.get_running_loop()
        self._timeout = connections.target.timeout
        self._too_late = ServingError(Cause.DEADLINE, f"no answer in {self._timeout:g} s")
        self._start = perf_counter()
        self._end = self._last_success = self._start + seconds
        self._is_over = False

    async def to_end(self) -> Measurements:
        try:
            self._begin()
            while self._connections.busy or self._has_more():
                # One check of all connections is cheaper than a timer for each request.
                await asyncio.sleep(_CHECK_SECONDS)
                overdue = perf_counter() - self._timeout
                late = [each for each in self._connections.busy if each.sent_at < overdue]
                for connection in late:
                    connection.fail(self._too_late)
        finally:
            self._is_over = True
        self._measured.seconds = max(self._end, self._last_success) - self._start
        return self._measured

    def answered(self, connection: BenchConnection, answer: Answer) -> None:
        if self._is_over:
            return
        now, measured = perf_counter(), self._measured
        self._connections.release(connection)
        if isinstance(answer, bytes):
            try:
                measured.tokens += self._connections.workload.check(answer)
            except ServingError as error:
                answer = error
        if isinstance(answer, ServingError):
            measured.add_failure(answer)
        else:
            self._last_success = now
            measured.latencies.append(now - connection.due)
            if connection.first_token_at:
                measured.first_tokens.append(connection.first_token_at - connection.due)
        self._send_next(is_broken=connection.is_closed and isinstance(answer, ServingError))

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _send_next(self, is_broken: bool) -> None:
        """A request has ended; `is_broken` if its connection failed."""

    @abstractmethod
    def _has_more(self) -> bool: ...


class ClientsRun(LoadRun):
    def __init__(self, connections: BenchConnections, seconds: float, clients: Clients) -> None:
        super().__init__(connections, seconds)
        self._count = clients.count

    def _begin(self) -> None:
        for _ in range(self._count):
            self._connections.send(perf_counter(), self)

    def _send_next(self, is_broken: bool = False) -> None:
        if is_broken:  # Or a server that has gone would be retried in a tight loop.
            self._loop.call_later(_RECONNECT_SECONDS, self._send_next)
        elif (now := perf_counter()) < self._end and not self._is_over:
            self._connections.send(now, self)

    def _has_more(self) -> bool:
        return perf_counter() < self._end


class ArrivalsRun(LoadRun):
    """A request's clock starts when it is due, so a stall counts against all that it holds up."""

    def __init__(self, connections: BenchConnections, seconds: float, arrivals: Arrivals) -> None:
        super().__init__(connections, seconds)
        self._most_busy = arrivals.max_connections
        self._schedule = arrivals.schedule(seconds)
        self._due = self._next_due()
        self._is_full = False
        self._full_until = -math.inf

    def _begin(self) -> None:
        self._send_those_due()

    def _send_next(self, is_broken: bool) -> None:
        if self._is_full:
            self._is_full, self._full_until = False, perf_counter()
            self._send_those_due()

    def _has_more(self) -> bool:
        return self._due < math.inf

    def _send_those_due(self) -> None:
        while self._due <= (now := perf_counter()) and not self._is_over:
            if len(self._connections.busy) >= self._most_busy:
                self._is_full = True
                return
            due, self._due = self._due, self._next_due()
            if due < self._full_until:
                self._measured.held_back += 1
            else:
                self._measured.delays.append(now - due)
            if now - due < self._timeout:
                self._connections.send(due, self)
            else:
                self._measured.add_failure(self._too_late)
        if self._has_more() and not self._is_over:
            self._loop.call_later(self._due - now, self._send_those_due)

    def _next_due(self) -> float:
        return self._start + next(self._schedule, math.inf)
