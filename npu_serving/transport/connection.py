"""What the three transports share: the life of a connection."""

import asyncio
import fcntl
import ipaddress
import logging
import termios
from array import array
from contextlib import suppress
from functools import cached_property
from typing import Protocol, cast

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.pieces import Bytes
from npu_serving.core.redaction import redacted_traceback
from npu_serving.transport.access import Headers
from npu_serving.transport.budget import Reservation
from npu_serving.transport.context import ServerContext
from npu_serving.transport.statuses import STATUS_OF, Statuses
from npu_serving.transport.watchdog import IdlePeriod

log = logging.getLogger(__name__)

LINGER_SECONDS = 2
SLOW_READER_SECONDS = 10
"""How long a server that stops waits for its last replies to be read."""


class RpcCall(Protocol):
    """One message in and one out, over any transport."""

    body: Bytes
    timeout: float | None
    """Seconds that the caller says it will wait."""

    @property
    def gone(self) -> bool: ...
    @property
    def may_manage(self) -> bool: ...
    @property
    def request_id(self) -> str: ...

    def reply(self, message: bytes) -> None: ...
    def fail(self, error: ServingError, statuses: Statuses = STATUS_OF) -> None: ...


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, site: ServerContext) -> None:
        self.site = site
        self.closed = False
        self.is_gated = site.access.needs_key
        """Whether `check_entry` could refuse a call."""
        self.refusal: ServingError | None = None
        self.is_last_round = site.is_winding_down
        """The client should take its next calls elsewhere."""
        self.buffers = Reservation(site.budget)
        self.traffic = 0
        """Bytes received and written."""
        self.lull: IdlePeriod | None = None
        self._is_backed_up = False

    @property
    def is_idle(self) -> bool:
        """No call that has arrived whole is unanswered."""
        return True

    @property
    def is_midway(self) -> bool:
        """A call has begun to arrive."""
        return False

    @property
    def arriving_bytes(self) -> int:
        return 0

    @property
    def unsent_bytes(self) -> int:
        return self.transport.get_write_buffer_size()

    @property
    def is_waited_for(self) -> bool:
        return self.closed or self.unsent_bytes > 0 or (self.is_midway and self.is_idle)

    @property
    def moved(self) -> int:
        """Bytes that the client has sent or taken."""
        unread = self.transport.get_write_buffer_size()
        return self.traffic - (unread and unread + _unsent_in_kernel(self.transport))

    @cached_property
    def client(self) -> str:
        with suppress(AttributeError, TypeError):  # The socket of a client that reset is gone.
            return str(self.transport.get_extra_info("peername")[0])
        return "::"

    @cached_property
    def is_loopback(self) -> bool:
        address = ipaddress.ip_address(self.client)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    def turn_away(self, refusal: ServingError) -> None:
        """Its calls are all refused, so that the client hears why in its own protocol."""
        self.is_gated, self.is_last_round, self.refusal = True, True, refusal
        asyncio.get_running_loop().call_later(LINGER_SECONDS, self._abort)

    def check_entry(self, headers: Headers, is_open: bool) -> None:
        if self.refusal:
            raise ServingError(self.refusal.cause, self.refusal.message)
        if not is_open:
            self.site.access.check_key(headers)

    def count_buffers(self) -> None:
        if self in self.site.connections:
            self.buffers.resize(self.arriving_bytes + self.unsent_bytes)

    def check_room(self, whole_size: int = 0) -> None:
        """For what has come so far of a body."""
        self.count_buffers()
        if whole_size > self.site.limits.max_queued_bytes or not self.site.budget.has_room():
            raise self.site.limits.no_room_for(whole_size)

    def write(self, data: bytes | bytearray, more: bytes = b"") -> None:
        if self._is_backed_up:
            self.drop_if_far_behind(0)
        if not self.closed:
            self.traffic += len(data)
            self.transport.write(data)
            if more:
                self.traffic += len(more)
                self.transport.write(more)

    def read_on_next_turn(self) -> None:
        """After a read that was slow to handle. The loop would take dozens more in this turn."""

        def resume() -> None:
            if not (self._is_backed_up or self.transport.is_closing()):
                self.transport.resume_reading()

        if not self.transport.is_closing():
            self.transport.pause_reading()
            asyncio.get_running_loop().call_soon(resume)

    def drop_if_far_behind(self, more: int) -> None:
        """Replies keep coming, whether or not their client reads them."""
        if self.closed:
            return
        self.count_buffers()
        site, unread = self.site, more + self.transport.get_write_buffer_size()
        allowed = site.limits.max_queued_bytes
        if site.budget.is_overrun:
            allowed //= len(site.connections)
        if unread > min(site.limits.max_body_size, allowed):
            flag = "max_queued_bytes" if unread > allowed else "max_body_size"
            site.journal.note_drop(self.client, f"it leaves more unread than --{flag} allows")
            self._abort()

    def drop(self, reason: ServingError) -> None:
        """Hangs up now, and says why if the client is at a point where it could be told."""
        if not self.closed:
            self.site.journal.note_drop(self.client, reason)
            if self.is_midway and not self.unsent_bytes:
                self.refuse_arrivals(reason)
        self._abort()

    def refuse_arrivals(self, reason: ServingError) -> None:
        """Writes at once."""

    def ask_to_leave(self) -> None:
        self.is_last_round = True

    def close(self) -> None:
        """Sends what is already written first."""
        self.closed = True
        self.transport.close()

    def close_once_heard(self) -> None:
        """Closing on a client that is still sending would reset the line and lose our answer."""
        self.closed = True
        self.transport.write_eof()
        asyncio.get_running_loop().call_later(LINGER_SECONDS, self.transport.close)

    def _abort(self) -> None:
        self._leave_site()
        self.transport.abort()

    def _leave_site(self) -> None:
        self.closed, self.lull = True, None
        self.buffers.resize(0)
        self.site.connections.discard(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.site.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._leave_site()

    # A client that does not read its answers may not send more requests.
    def pause_writing(self) -> None:
        self._is_backed_up = True
        self.transport.pause_reading()
        self.count_buffers()

    def resume_writing(self) -> None:
        self._is_backed_up = False
        self.transport.resume_reading()
        self.count_buffers()


def _unsent_in_kernel(transport: asyncio.Transport) -> int:
    """It holds megabytes, and takes more only once much of that has been read."""
    answer = array("i", [0])
    with suppress(OSError, ValueError, AttributeError):
        fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, answer)
    return answer[0]


def for_caller(error: Exception) -> ServingError:
    """A bug's traceback belongs in the log, not in a reply."""
    if isinstance(error, ServingError):
        return error
    if isinstance(error, MemoryError):
        log.warning("out of memory for a request; a lower --max_queued_bytes would refuse sooner")
        return ServingError(Cause.OVERLOADED, "the server has no memory for this request now")
    log.error("a request hit a bug in the server", extra={"traceback": redacted_traceback(error)})
    return ServingError(Cause.INTERNAL, "internal error; the server's log has the details")
