"""Implements unary gRPC calls on the h2 library, which unlike grpcio is pure Python."""

import math
from urllib.parse import unquote

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes

from npu_serving.client.address import Address
from npu_serving.client.transports import errors
from npu_serving.client.transports.errors import decompressed
from npu_serving.client.transports.interface import Answer, ClientCall
from npu_serving.transport.grpc_messages import PREFIX

_WINDOW = 1 << 28  # Wide, so that a large reply needs no round trip for flow control.
_LONGEST_TIMEOUT_MS = 99_999_999  # gRPC allows eight digits.
_LAST_STREAM = 2**31 - 1


class Grpc:
    """Is the `ClientTransport` for gRPC."""

    def __init__(self, address: Address) -> None:
        self.is_reusable = True
        self._address = address
        self._h2 = H2Connection(H2Configuration(client_side=True, header_encoding=None))
        self._h2.initiate_connection()
        self._h2.update_settings(
            {SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW, SettingCodes.ENABLE_PUSH: 0}
        )
        self._h2.increment_flow_control_window(_WINDOW)

    def begin(self, call: ClientCall, seconds: float) -> None:
        headers = {
            ":method": "POST",
            ":scheme": "https" if self._address.tls else "http",
            ":path": call.path,
            ":authority": call.headers.get("host", str(self._address)),
            **call.headers,
            "content-type": "application/grpc",
            "te": "trailers",
            "grpc-timeout": f"{min(math.ceil(seconds * 1000), _LONGEST_TIMEOUT_MS)}m",
            "grpc-encoding": "gzip" if call.is_gzipped else "identity",
        }
        self._stream = self._h2.get_next_available_stream_id()
        self.is_reusable = self._stream < _LAST_STREAM
        self._h2.send_headers(self._stream, list(headers.items()))
        self._unsent = memoryview(PREFIX.pack(call.is_gzipped, len(call.body)) + call.body)
        self._limit = call.max_reply_size
        self._headers: dict[bytes, bytes] = {}
        self._body = bytearray()

    def outgoing(self) -> bytes:
        h2 = self._h2
        while self._unsent:
            size = min(h2.local_flow_control_window(self._stream), h2.max_outbound_frame_size)
            if size <= 0:
                break
            piece, self._unsent = bytes(self._unsent[:size]), self._unsent[size:]
            h2.send_data(self._stream, piece, end_stream=not self._unsent)
        return h2.data_to_send()

    def receive(self, data: bytes) -> Answer | None:
        try:
            has_ended = [self._handle(event) for event in self._h2.receive_data(data)]
        except ProtocolError as error:  # Also for any frame that follows a server's GOAWAY.
            raise ConnectionResetError(f"HTTP/2 broke off: {error}") from None
        if len(self._body) > self._limit + PREFIX.size:
            raise errors.too_large("reply", self._limit)
        if not any(has_ended):
            return None
        if self._unsent:
            self.is_reusable, self._unsent = False, memoryview(b"")
        return self._answer()

    def _handle(self, event: events.Event) -> bool:
        """Whether the call is over."""
        if isinstance(event, events.ConnectionTerminated):
            self.is_reusable = False
            return True
        if getattr(event, "stream_id", None) != self._stream:
            return False
        if isinstance(event, events.ResponseReceived | events.TrailersReceived):
            self._headers.update(event.headers)
        elif isinstance(event, events.DataReceived):
            self._body += event.data
            self._h2.acknowledge_received_data(event.flow_controlled_length, self._stream)
        return isinstance(event, events.StreamEnded | events.StreamReset)

    def _answer(self) -> Answer:
        body, self._body = self._body, bytearray()
        http_status, status = self._number(b":status"), self._number(b"grpc-status")
        if status is None and http_status not in (None, 200):
            return errors.refusal(errors.CAUSE_OF_HTTP, http_status or 0, "")
        if status is None:
            raise ConnectionResetError("the server gave up the call")
        if status:
            message = unquote(self._headers.get(b"grpc-message", b""))
            return errors.refusal(errors.CAUSE_OF_GRPC, status, message)
        if len(body) < PREFIX.size or PREFIX.unpack_from(body)[1] != len(body) - PREFIX.size:
            raise errors.malformed_reply("gRPC", "it does not hold one message")
        encoding = self._headers.get(b"grpc-encoding", b"") if body[0] else b"identity"
        message_bytes = bytes(memoryview(body)[PREFIX.size :])
        return decompressed(message_bytes, encoding.decode("latin-1"), self._limit)

    def _number(self, header: bytes) -> int | None:
        value = self._headers.get(header, b"")
        return int(value) if value.isdigit() else None
