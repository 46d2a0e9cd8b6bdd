"""A compressed reply, with failures worded for the caller rather than for a server."""

from npu_serving.client.transports.causes import garbled, too_large
from npu_serving.core.errors import Cause, ServingError
from npu_serving.transport.compression import decompress


def inflated(data: bytes | memoryview, encoding: str, limit: int) -> bytes:
    try:
        return bytes(decompress(data, encoding, limit))
    except ServingError as error:
        if error.cause is Cause.TOO_LARGE:
            raise too_large("reply", limit) from None
        raise garbled("readable", error) from None
