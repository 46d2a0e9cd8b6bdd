"""One connection, with one request under way at a time, in one of the client's dialects."""

import asyncio
import ssl
from functools import cache
from time import perf_counter
from typing import Protocol, cast

from npu_serving.client.transports.grpc import Grpc
from npu_serving.client.transports.interface import Answer, ClientCall
from npu_serving.core.errors import Cause, ServingError
from npu_serving.tools.bench.target import Target
from npu_serving.tools.bench.workload import BenchWorkload


class Listener(Protocol):
    def answered(self, line: "BenchConnection", answer: Answer) -> None: ...


class BenchConnection(asyncio.Protocol):
    """Connects for its first request. Once it is closed, another takes its place."""

    def __init__(self, target: Target, workload: BenchWorkload) -> None:
        self.due = self.sent_at = 0.0
        self.first_token_at: float | None = None
        self.is_closed = False
        self._target = target
        self._first_token = workload.first_token
        self._dialect = workload.calls[0].dialect(target.address)
        self._transport: asyncio.Transport | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._listener: Listener | None = None

    def send(self, call: ClientCall, due: float, listener: Listener) -> None:
        self.due, self.first_token_at, self._listener = due, None, listener
        self.sent_at = perf_counter()
        self._dialect.begin(call, self._target.timeout)
        if self._transport:
            self._flush()
        else:
            self._connecting = asyncio.create_task(self._connect())

    def fail(self, error: ServingError) -> None:
        self.close()
        self._finish(error)

    def close(self) -> None:
        self.is_closed = True
        if self._transport:
            self._transport.abort()
        elif self._connecting:
            self._connecting.cancel()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._flush()

    def connection_lost(self, error: Exception | None) -> None:
        self.is_closed = True
        self._finish(_unavailable(error or "the server closed the connection"))

    def data_received(self, data: bytes) -> None:
        if self._first_token and not self.first_token_at and self._first_token.search(data):
            self.first_token_at = perf_counter()
        try:
            answer = self._dialect.receive(data)
        except ServingError as error:
            return self.fail(error)
        except ConnectionError as error:
            return self.fail(_unavailable(error))
        self._flush()
        if answer is not None:
            if not self._dialect.is_reusable:
                self.close()
            self._finish(answer)
        return None

    async def _connect(self) -> None:
        host, port, is_tls = self._target.address
        tls = _tls(isinstance(self._dialect, Grpc)) if is_tls else None
        try:
            await asyncio.get_running_loop().create_connection(lambda: self, host, port, ssl=tls)
        except OSError as error:
            self.is_closed = True
            self._finish(_unavailable(f"cannot connect: {error.strerror or error}"))

    def _flush(self) -> None:
        if self._transport and not self.is_closed and (data := self._dialect.outgoing()):
            self._transport.write(data)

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
