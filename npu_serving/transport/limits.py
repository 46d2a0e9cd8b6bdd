"""Defines the limits on what clients send, and the errors for passing them."""

from dataclasses import dataclass, replace

from npu_serving.core.bounds import MAX_BODY_SIZE, MAX_QUEUED_BYTES
from npu_serving.core.errors import Cause, ServingError


@dataclass(frozen=True)
class TransportLimits:
    """Holds the limits on bodies, headers and connections. Each field is a flag."""

    max_body_size: int = MAX_BODY_SIZE
    max_inflated_size: int = 64 << 20
    max_header_size: int = 64 << 10
    max_calls_per_connection: int = 1024
    max_connections: int = 10_000
    max_queued_bytes: int = MAX_QUEUED_BYTES
    client_timeout: float = 60.0

    def shared_by(self, processes: int) -> "TransportLimits":
        return replace(
            self,
            max_connections=-(-self.max_connections // processes),
            max_queued_bytes=self.max_queued_bytes // processes,
        )

    def check_body(self, size: int) -> None:
        if size > self.max_body_size:
            raise self._past(Cause.TOO_LARGE, f"a body of {size} bytes is", "max_body_size")

    def check_headers(self, size: int) -> None:
        if size > self.max_header_size:
            raise self._past(Cause.TOO_LARGE, "the headers' size is", "max_header_size")

    def too_many_calls(self) -> ServingError:
        what = "the unanswered calls on this connection are"
        return self._past(Cause.OVERLOADED, what, "max_calls_per_connection")

    def too_many_connections(self) -> ServingError:
        return self._past(Cause.OVERLOADED, "the open connections are", "max_connections")

    def no_room_for(self, size: int) -> ServingError:
        if size > self.max_queued_bytes:
            return self._past(Cause.TOO_LARGE, f"a body of {size} bytes is", "max_queued_bytes")
        return self._past(Cause.OVERLOADED, "the bytes of open calls are", "max_queued_bytes")

    def too_slow(self) -> ServingError:
        what = "the seconds that this client has kept the server waiting are"
        return self._past(Cause.TOO_SLOW, what, "client_timeout")

    def _past(self, cause: Cause, what: str, flag: str) -> ServingError:
        return ServingError(cause, f"{what} past the limit of {getattr(self, flag)} (--{flag})")
