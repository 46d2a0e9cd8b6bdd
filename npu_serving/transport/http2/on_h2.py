"""Implements an HTTP/2 session in pure Python, for hosts without the extension or libnghttp2."""

from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field

from h2 import events, settings
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import ProtocolError
from hpack import Decoder, HeaderTuple

from npu_serving.transport.grpc_messages import wrap
from npu_serving.transport.http2.session import (
    CONNECTION,
    DATA,
    ENDED,
    HEADER_LEEWAY,
    OPENED,
    OUTPUT,
    OVER,
    RESET,
    Event,
    HeldBack,
    Http2Settings,
    Trailers,
)

_HEADERS = ((b":status", b"200"), (b"content-type", b"application/grpc"))
_OF_HTTP_1 = (b"connection", b"proxy-connection", b"keep-alive", b"transfer-encoding", b"upgrade")
"""They come from a client that passes on the headers of its own callers."""


@dataclass
class _Stream:
    has_arrived: bool = False
    has_replied: bool = False
    unsent: deque[memoryview] = field(default_factory=deque)
    unsent_size: int = 0
    trailers: Trailers | None = None


class _MetadataDecoder(Decoder):
    """Removes what gRPC allows in metadata and h2 refuses, such as the space in "Bearer "."""

    def decode(self, data: bytes, raw: bool = False) -> list[HeaderTuple]:
        fields = list(super().decode(data, raw))
        has_authority = any(name == b":authority" for name, _ in fields)
        unwanted = (*_OF_HTTP_1, b"host") if has_authority else _OF_HTTP_1
        return [
            HeaderTuple(name, value if name.startswith(b":") else value.strip(b" \t"))
            for name, value in fields
            if name not in unwanted
        ]


class H2Session:
    def __init__(self, stream_paths: Container[str], given: Http2Settings, /) -> None:
        self._streams: dict[int, _Stream] = {}
        self._is_over = False
        self._h2 = h2 = H2Connection(
            H2Configuration(
                client_side=False,
                header_encoding=None,
                validate_outbound_headers=False,
                normalize_outbound_headers=False,
            )
        )
        # In force from the start: h2 would apply a change only on the read after its
        # acknowledgement, which is too late when one read holds both that and a large frame.
        h2.local_settings = settings.Settings(
            client=False,
            initial_values={
                settings.SettingCodes.INITIAL_WINDOW_SIZE: given.window,
                settings.SettingCodes.MAX_FRAME_SIZE: given.frame_size,
                settings.SettingCodes.MAX_CONCURRENT_STREAMS: given.max_calls,
                settings.SettingCodes.MAX_HEADER_LIST_SIZE: given.max_header_size,
            },
        )
        h2.max_inbound_frame_size = given.frame_size
        h2.decoder = _MetadataDecoder(given.max_header_size * HEADER_LEEWAY)
        h2.initiate_connection()
        h2.increment_flow_control_window(given.window)

    def receive(self, data: bytes, /) -> list[Event]:
        if self._is_over:
            return []
        try:
            found = [self._translate(event) for event in self._h2.receive_data(data)]
        except ProtocolError:  # h2 has queued a GOAWAY that names the fault.
            self._is_over = True
            return [(OVER, CONNECTION)]
        except KeyError:  # A kind of frame that h2 can read but not handle, such as ORIGIN.
            self.close()
            return [(OVER, CONNECTION)]
        return [*filter(None, found), (OUTPUT, CONNECTION)]

    def send(self, stream: int, message: bytes | None, trailers: Trailers | None, /) -> None:
        state = self._streams.get(stream)
        if state is None or state.trailers is not None or self._is_over:
            return
        if message is not None:
            state.unsent.append(memoryview(wrap(message)))
            state.unsent_size += len(state.unsent[-1])
        state.trailers = trailers
        self._send_what_fits(stream, state)

    def output(self) -> bytes:
        return self._h2.data_to_send()

    def unsent(self, stream: int, /) -> int:
        if stream == CONNECTION:
            return sum(state.unsent_size for state in self._streams.values())
        return self._streams[stream].unsent_size if stream in self._streams else 0

    def arriving(self) -> list[HeldBack]:
        return []

    def forget(self) -> None:
        self._is_over = True
        self._streams.clear()

    def close(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._h2.close_connection()

    def _translate(self, event: events.Event) -> Event | None:
        if isinstance(event, events.RequestReceived):
            self._streams[event.stream_id] = _Stream()
            headers: dict[bytes, bytes] = dict(event.headers)
            path = headers.get(b":path", b"").decode(errors="replace")
            return OPENED, event.stream_id, path, headers
        if isinstance(event, events.DataReceived):
            self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            return DATA, event.stream_id, event.data
        if isinstance(event, events.StreamEnded) and event.stream_id in self._streams:
            self._streams[event.stream_id].has_arrived = True
            return ENDED, event.stream_id
        if isinstance(event, events.StreamReset):
            self._streams.pop(event.stream_id, None)
            return RESET, event.stream_id
        if isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            for waiting in [each for each in self._streams.items() if each[1].unsent]:
                self._send_what_fits(*waiting)
        return None

    def _send_what_fits(self, stream: int, state: _Stream) -> None:
        try:
            if state.unsent:
                self._send_data(stream, state)
            if state.trailers is not None and not state.unsent:
                self._end(stream, state, state.trailers)
        except ProtocolError:  # The stream was reset later in the read that is being handled.
            self._streams.pop(stream, None)

    def _send_data(self, stream: int, state: _Stream) -> None:
        h2, unsent = self._h2, state.unsent
        if not state.has_replied:
            state.has_replied = True
            h2.send_headers(stream, _HEADERS)
        while unsent:
            size = min(h2.local_flow_control_window(stream), h2.max_outbound_frame_size)
            if size <= 0:
                return
            data = unsent.popleft()
            h2.send_data(stream, bytes(data[:size]))
            state.unsent_size -= min(len(data), size)
            if len(data) > size:
                unsent.appendleft(data[size:])

    def _end(self, stream: int, state: _Stream, trailers: Trailers) -> None:
        del self._streams[stream]
        fields = trailers if state.has_replied else _HEADERS + trailers
        self._h2.send_headers(stream, fields, end_stream=True)
        if not state.has_arrived:
            self._h2.reset_stream(stream)  # Stops the rest of the upload.
