"""Counts the bytes held for all clients: unanswered requests and unread responses."""

from collections.abc import Callable

from npu_serving.transport.limits import TransportLimits

_SPARE_SHARE = 4


class ByteBudget:
    """Keeps the total within `--max_queued_bytes`."""

    def __init__(self, limits: TransportLimits, drop_stalled: Callable[[], bool]) -> None:
        """`drop_stalled` disconnects a stalled client that holds bytes, if there is one."""
        self.held = 0
        self._limits = limits
        self._drop_stalled = drop_stalled

    @property
    def is_overrun(self) -> bool:
        """Only replies can bring this about, since nobody knows their size beforehand."""
        return self.held > 2 * self._limits.max_queued_bytes

    def can_spare(self, size: int) -> bool:
        """Whether memory may be reserved for a body that is announced but has not arrived."""
        return self.held + size <= self._limits.max_queued_bytes // _SPARE_SHARE

    def has_room(self, size: int = 0) -> bool:
        limit = self._limits.max_queued_bytes
        while self.held + size > limit:
            if size > limit or not self._drop_stalled():
                return False
        return True


class Reservation:
    """Holds the part of the budget that one call or connection uses."""

    __slots__ = ("_budget", "size")

    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        self.size = 0

    def resize(self, size: int) -> None:
        self._budget.held += size - self.size
        self.size = size

    def __del__(self) -> None:
        """A call whose client has left may never be answered."""
        self._budget.held -= self.size
