"""Implements the client's side of brpc's `baidu_std` protocol."""

import math

from npu_serving.client.address import Address
from npu_serving.client.transports.errors import (
    CAUSE_OF_BRPC,
    decompressed,
    malformed_reply,
    refusal,
    too_large,
)
from npu_serving.client.transports.interface import FULL_SERVICE, METHOD, Answer, ClientCall
from npu_serving.core.errors import Cause, ServingError
from npu_serving.transport.brpc_frames import COMPRESSIONS, FrameReader, RpcMeta, frame
from npu_serving.transport.limits import TransportLimits

_GZIP = 2
_LONGEST_TIMEOUT_MS = 2**31 - 1


class Brpc:
    """Is the `ClientTransport` for brpc."""

    def __init__(self, address: Address) -> None:
        self.is_reusable = True
        self._id = 0
        self._outgoing = b""

    def begin(self, call: ClientCall, seconds: float) -> None:
        self._id += 1
        self._limit = call.max_reply_size
        self._reader = FrameReader(TransportLimits(max_body_size=self._limit))
        meta = RpcMeta(correlation_id=self._id, compress_type=_GZIP if call.is_gzipped else 0)
        meta.request.service_name, meta.request.method_name = FULL_SERVICE, METHOD
        meta.request.timeout_ms = min(math.ceil(seconds * 1000), _LONGEST_TIMEOUT_MS)
        if authorization := call.headers.get("authorization"):
            meta.authentication_data = authorization.partition(" ")[2].encode()
        self._outgoing = frame(meta, call.body)

    def outgoing(self) -> bytes:
        data, self._outgoing = self._outgoing, b""
        return data

    def receive(self, data: bytes) -> Answer | None:
        try:
            frames = list(self._reader.feed(data))
        except ServingError as error:
            if error.cause is Cause.TOO_LARGE:
                raise too_large("reply", self._limit) from None
            raise malformed_reply("brpc", error) from None
        if not frames:
            return None
        meta, message = frames[0]
        self.is_reusable = len(frames) == 1 and self._reader.is_between_frames
        # A server that refuses a frame before reading it whole may not know our id.
        if code := meta.response.error_code:
            return refusal(CAUSE_OF_BRPC, code, meta.response.error_text)
        if meta.correlation_id != self._id:
            raise malformed_reply("brpc", "it answers another call")
        return decompressed(message, COMPRESSIONS.get(meta.compress_type, "unknown"), self._limit)
