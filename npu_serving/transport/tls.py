"""Encrypts and decrypts between a socket and a connection.

The event loop's own cannot start from bytes that are already read, half-close, or say how much is
unsent. The sniffer, refusals and the limits need those three.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from npu_serving.core.pieces import LONG_RAW_BYTES, pieces_of

_PIECE_BYTES = 32 << 10  # OpenSSL's buffers never shrink.


class TlsLayer(asyncio.Transport, asyncio.Protocol):
    """Acts as the socket's protocol, and as the connection's transport."""

    def __init__(
        self,
        socket: asyncio.Transport,
        inner: asyncio.Protocol,
        context: ssl.SSLContext,
        on_failure: Callable[[str], None],
    ) -> None:
        self._socket, self._inner, self._on_failure = socket, inner, on_failure
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._has_sent_close = False
        self._unsent: deque[memoryview] = deque()
        """A large reply, and what follows it, is encrypted only as the socket takes it."""
        self._unsent_size = 0
        self._is_paused = False
        self._once_sent: Callable[[], None] | None = None
        socket.set_protocol(self)

    def data_received(self, data: bytes) -> None:
        if self._has_sent_close:
            return
        pieces: list[bytes] = []
        encrypted = pieces_of(memoryview(data), _PIECE_BYTES)
        try:
            has_ended = any(self._decrypt(piece, pieces) for piece in encrypted)
        except ssl.SSLError as error:
            self._fail(error)
            return
        self._flush()
        if pieces:
            self._inner.data_received(b"".join(pieces))
        if has_ended and not self.eof_received():
            self.close()

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._unsent.clear()
        self._unsent_size, self._once_sent = 0, None
        self._inner.connection_lost(exc)
        self._inner = asyncio.Protocol()  # The two would otherwise wait for the collector.

    def pause_writing(self) -> None:
        self._is_paused = True
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._is_paused = False
        self._send_more() if self._unsent else self._inner.resume_writing()

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._has_sent_close or self._once_sent or self.is_closing():
            return
        if not self._unsent and len(data) <= LONG_RAW_BYTES:
            self._send(data)
            return
        if not (self._unsent or self._is_paused):
            asyncio.get_running_loop().call_soon(self._send_more)
        self._unsent += pieces_of(memoryview(data), LONG_RAW_BYTES)
        self._unsent_size += len(data)
        self._inner.pause_writing()

    def write_eof(self) -> None:
        self._end_with(self._socket.write_eof)

    def close(self) -> None:
        self._end_with(self._socket.close)

    def abort(self) -> None:
        self._socket.abort()

    def is_closing(self) -> bool:
        return self._socket.is_closing()

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._inner = cast(asyncio.Protocol, protocol)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._tls if name == "ssl_object" else self._socket.get_extra_info(name, default)

    def get_write_buffer_size(self) -> int:
        return self._socket.get_write_buffer_size() + self._unsent_size

    def pause_reading(self) -> None:
        self._socket.pause_reading()

    def resume_reading(self) -> None:
        self._socket.resume_reading()

    def _decrypt(self, data: memoryview, pieces: list[bytes]) -> bool:
        """Whether the client has sent its close_notify. The first reads shake hands."""
        self._incoming.write(data)
        with suppress(ssl.SSLWantReadError):
            while piece := self._tls.read(_PIECE_BYTES):
                pieces.append(piece)
            return True
        return False

    def _send(self, data: bytes | bytearray | memoryview) -> None:
        pieces = pieces_of(memoryview(data), _PIECE_BYTES)
        self._socket.writelines([self._encrypt(piece) for piece in pieces])

    def _send_more(self) -> None:
        if self._is_paused or not self._unsent or self.is_closing():
            return
        self._unsent_size -= len(piece := self._unsent.popleft())
        self._send(piece)
        if self._unsent:
            asyncio.get_running_loop().call_soon(self._send_more)
            return
        if not self._is_paused:
            self._inner.resume_writing()
        if self._once_sent:
            self._end_with(self._once_sent)

    def _end_with(self, end: Callable[[], None]) -> None:
        self._once_sent = end if self._unsent else None
        if not self._unsent:
            self._send_close()
            end()

    def _encrypt(self, data: memoryview) -> bytes:
        self._tls.write(data)
        return self._outgoing.read()

    def _flush(self) -> None:
        if (data := self._outgoing.read()) and not self.is_closing():
            self._socket.write(data)

    def _send_close(self) -> None:
        if not self._has_sent_close:
            self._has_sent_close = True
            with suppress(ssl.SSLError):  # The client's close_notify is not waited for.
                self._tls.unwrap()
            self._flush()

    def _fail(self, error: ssl.SSLError) -> None:
        why = getattr(error, "verify_message", None) or error.reason or "a damaged record"
        self._on_failure(f"TLS failed: {why.lower().replace('_', ' ')}")
        self._has_sent_close = True
        self._flush()  # The alert that tells the client.
        self._socket.close()
