"""Serves brpc connections. Calls may overlap, and each response carries its call's id."""

from collections.abc import Callable
from functools import partial
from typing import Any

from npu_serving.core.errors import Cause, ServingError, quoted
from npu_serving.core.pieces import LONG_BYTES, Bytes
from npu_serving.core.redaction import redacted
from npu_serving.transport.access import Headers
from npu_serving.transport.brpc_frames import COMPRESSIONS, FrameReader, RpcMeta, frame, success
from npu_serving.transport.call import Call
from npu_serving.transport.connection import Connection, RpcCall, ServerContext, for_caller
from npu_serving.transport.routes import Routes
from npu_serving.transport.statuses import STATUS_OF, Statuses

_NO_KEY = (
    "this server needs an API key, which Paddle Serving's brpc client cannot send; use "
    "npu_serving.client.Client with set_api_key(), or HTTP or gRPC"
)


class BrpcCall(Call):
    _connection: "BrpcConnection"
    body: Bytes = b""
    timeout: float | None = None

    def __init__(self, connection: "BrpcConnection", meta: Any) -> None:
        self._connection = connection
        self._meta = meta
        self.headers = connection.credentials
        connection.open_calls += 1

    @property
    def route(self) -> str:
        request = self._meta.request
        return f"brpc {request.service_name}/{request.method_name}"

    @property
    def may_manage(self) -> bool:
        """brpc has no header in which a proxy could say that a call is not local."""
        return False

    def given_id(self) -> bytes | None:
        return bytes(self._meta.request.request_id)

    def reply(self, message: bytes) -> None:
        if self.reservation:
            self.record_end()
        if len(message) <= LONG_BYTES:
            self._connection.send(success(self._meta.correlation_id, message))
        else:  # Joining the head to it would copy the message.
            self._connection.send(b"")
            self._connection.write(success(self._meta.correlation_id, b"", len(message)), message)

    def fail(self, error: ServingError, statuses: Statuses = STATUS_OF) -> None:
        self.record_end(redacted(error), error.cause.name.lower())
        response = {"error_code": statuses[error.cause].brpc, "error_text": error.message}
        meta = RpcMeta(correlation_id=self._meta.correlation_id, response=response)
        self._connection.send(frame(meta))


class BrpcConnection(Connection):
    def __init__(self, context: ServerContext, routes: Routes) -> None:
        super().__init__(context)
        self._routes = routes
        self.open_calls = 0
        self.credentials: Headers = {}
        """brpc sends them with a connection's first call only."""
        self._reader = FrameReader(context.limits)
        self._unsent: list[bytes] = []
        self._has_framing_error = False

    @property
    def is_idle(self) -> bool:
        return not (self.open_calls or self._unsent)

    @property
    def is_mid_request(self) -> bool:
        return not self._reader.is_between_frames

    @property
    def arriving_bytes(self) -> int:
        return self._reader.held_bytes

    def send(self, answer: bytes) -> None:
        self.open_calls -= 1
        if not self._unsent:
            self.context.write_soon(self._flush)
        self._unsent.append(answer)

    def _flush(self) -> None:
        data, self._unsent = b"".join(self._unsent), []
        if data:
            self.write(data)
        if self._has_framing_error and not (self.open_calls or self.closed):
            self.linger_and_close()

    def data_received(self, data: bytes) -> None:
        if self.closed or self._has_framing_error:
            return
        self.traffic += len(data)
        try:
            for meta, message in self._reader.feed(data):
                self._dispatch(meta, message)
        except (ServingError, MemoryError) as error:
            self.refuse_arrivals(for_caller(error))
        if self._reader.unfinished:
            self._check_arrival(*self._reader.unfinished)

    def refuse_arrivals(self, reason: ServingError) -> None:
        """Calls that came whole are still answered."""
        BrpcCall(self, RpcMeta(correlation_id=self._reader.last_correlation_id)).refuse(reason)
        self._reader, self._has_framing_error = FrameReader(self.context.limits), True
        self.count_buffers()
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._reader = FrameReader(self.context.limits)  # Its calls may keep this object for long.

    def _check_arrival(self, meta: Any, size: int) -> None:
        try:
            self._check_meta(meta)
            self.check_room(size)
        except ServingError as error:
            BrpcCall(self, meta).refuse(error)
            self._reader.skip_unfinished()
            self.count_buffers()

    def _check_meta(self, meta: Any) -> None:
        if not self.checks_entry:
            return
        if key := meta.authentication_data:
            self.credentials = {b"authorization": b"Bearer " + key}
        if not (self.credentials or self.refusal):
            raise ServingError(Cause.UNAUTHENTICATED, _NO_KEY)
        self.check_entry(self.credentials, is_open=False)

    def _dispatch(self, meta: Any, message: Bytes) -> None:
        call, context, self.idle_period = BrpcCall(self, meta), self.context, None
        request = meta.request
        if (milliseconds := request.timeout_ms) > 0:
            call.timeout = milliseconds / 1000
        try:
            if self.checks_entry:
                self._check_meta(meta)
                call.headers = self.credentials
            if self.open_calls > context.limits.max_calls_per_connection:
                raise context.limits.too_many_calls()
            if kind := meta.compress_type:
                encoding = COMPRESSIONS.get(kind, f"type {kind}")
                call.inflate(message, encoding, partial(self._serve, call, request), call.refuse)
            else:
                self._serve(call, request, message)
        except Exception as error:
            call.refuse(error)

    def _serve(self, call: BrpcCall, request: Any, message: Bytes) -> None:
        if len(message) >= self.context.min_reserved_size:
            call.reserve(len(message))
        call.body = message
        self._handler(request.service_name, request.method_name)(call)

    def _handler(self, service: str, method: str) -> Callable[[RpcCall], None]:
        routes = self._routes.rpc
        if handler := routes.get(f"/{service}/{method}"):
            return handler
        name = f"{service}/{method}"
        for path, handler in routes.items():
            if path.endswith(f".{name}"):  # brpc lets a caller leave the package out.
                return handler
        known = [path for path in routes if "baidu." in path]
        raise ServingError(Cause.NOT_FOUND, f"no method {quoted(name)}; there are {known}")
