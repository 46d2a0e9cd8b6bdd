"""What a call has on every transport: its caller's rights, its id, and its place in the books."""

import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.offload import Fail, offload
from npu_serving.core.pieces import Bytes
from npu_serving.transport.access import Headers
from npu_serving.transport.access_log import ID_HEADER
from npu_serving.transport.budget import Reservation
from npu_serving.transport.compression import decompress, decompress_if_quick
from npu_serving.transport.connection import Connection


class Call:
    """The class's own values stand for most calls, and so cost them nothing."""

    _connection: Connection
    headers: Headers
    tab: Reservation | None = None
    _began: float | None = None
    _id = ""

    @property
    def route(self) -> str:
        """What was called, for the log."""
        raise NotImplementedError

    @property
    def gone(self) -> bool:
        return self._connection.closed

    @property
    def may_manage(self) -> bool:
        connection = self._connection
        return connection.site.access.may_manage(self.headers, connection.is_loopback)

    @property
    def tenant(self) -> bytes:
        return self._connection.site.access.tenant(self.headers)

    @property
    def request_id(self) -> str:
        if not self._id:
            self._id = self._connection.site.journal.request_id(self.given_id())
        return self._id

    def given_id(self) -> bytes | None:
        return self.headers.get(ID_HEADER)

    def open_tab(self, size: int) -> None:
        """Counts its body until it is answered. Raises ServingError if there is no room."""
        connection = self._connection
        if connection.buffers.size:
            connection.count_buffers()  # These very bytes, as they were arriving.
        if size and not connection.site.budget.has_room(size):
            raise connection.site.limits.no_room_for(size)
        if self.tab is None:
            self.tab, self._began = Reservation(connection.site.budget), time.monotonic()
        self.tab.resize(self.tab.size + size)

    def inflate(self, data: Bytes, encoding: str, use: Callable[[Bytes], None], fail: Fail) -> None:
        """At once if that is quick, and then it raises its errors and does not call `fail`."""
        limit = self._connection.site.limits.max_inflated_size
        if (plain := decompress_if_quick(data, encoding, limit)) is not None:
            use(plain)
            return

        def use_uncounted(plain: Bytes) -> None:
            if self.tab:
                self.tab.resize(max(self.tab.size - size, 0))
            use(plain)

        self.open_tab(size := len(data))
        offload(self, partial(decompress, data, encoding, limit), use_uncounted, fail)

    def close_tab(self, error: str | None = None) -> None:
        if self.tab:
            self.tab.resize(0)
        journal = self._connection.site.journal
        if journal.notes_all if error is None else journal.takes_a_failure():
            seconds = None if self._began is None else round(time.monotonic() - self._began, 6)
            journal.note_call(self.request_id, self._connection.client, self.route, seconds, error)


class HasRights(Protocol):
    @property
    def may_manage(self) -> bool: ...


def check_may_manage(call: HasRights) -> None:
    if not call.may_manage:
        raise ServingError(
            Cause.FORBIDDEN,
            "a call that changes the server is taken only with the admin token "
            "(--admin_token_file), or, if the server has no key and no token, from a program on "
            "its own host that calls localhost",
        )
