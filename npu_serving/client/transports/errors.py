"""Turns a server's status back into a cause. Where several share a status, the broadest wins."""

from npu_serving.core.errors import Cause, ServingError
from npu_serving.transport.compression import decompress
from npu_serving.transport.statuses import STATUS_OF

_BROADEST_FIRST = (
    Cause.INVALID_INPUT,
    Cause.INTERNAL,
    Cause.NOT_FOUND,
    Cause.OVERLOADED,
    *STATUS_OF,
)
_NARROWEST_FIRST = [(cause, STATUS_OF[cause]) for cause in reversed(_BROADEST_FIRST)]

# After ours come statuses that only proxies and the stock server give.
CAUSE_OF_HTTP = {status.http: cause for cause, status in _NARROWEST_FIRST} | {
    401: Cause.BAD_SETUP,
    403: Cause.BAD_SETUP,
    405: Cause.NOT_FOUND,
    429: Cause.OVERLOADED,
    502: Cause.UNAVAILABLE,
}
CAUSE_OF_GRPC = {status.grpc: cause for cause, status in _NARROWEST_FIRST} | {
    1: Cause.INTERNAL,
    2: Cause.INTERNAL,
    5: Cause.NOT_FOUND,
    7: Cause.BAD_SETUP,
    16: Cause.BAD_SETUP,
}
CAUSE_OF_BRPC = {status.brpc: cause for cause, status in _NARROWEST_FIRST} | {
    1001: Cause.NOT_FOUND,
    1004: Cause.BAD_SETUP,
    1011: Cause.OVERLOADED,
    2004: Cause.OVERLOADED,
}


def refusal(causes: dict[int, Cause], status: int, message: str) -> ServingError:
    return ServingError(
        causes.get(status, Cause.INTERNAL), message or f"the server answered with status {status}"
    )


def malformed_reply(protocol: str, detail: object) -> ServingError:
    return ServingError(
        Cause.INTERNAL, f"the reply is not {protocol} ({detail}); check the endpoint's port"
    )


def too_large(what: str, limit: int) -> ServingError:
    return ServingError(
        Cause.TOO_LARGE, f"the {what} is past {limit} bytes; raise that with set_max_body_size()"
    )


def decompressed(data: bytes | memoryview, encoding: str, limit: int) -> bytes:
    try:
        return bytes(decompress(data, encoding, limit))
    except ServingError as error:
        if error.cause is Cause.TOO_LARGE:
            raise too_large("reply", limit) from None
        raise malformed_reply("readable", error) from None
