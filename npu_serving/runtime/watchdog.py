"""Reports a run in another process that takes too long or too much memory."""

import asyncio
import time
from collections.abc import Callable

from npu_serving.runtime.memory import RUN_LIMITS, resident_bytes

_POLL_SECONDS = 0.025


class RunWatchdog:
    """Watches the runs of one thread in a worker, one after another, with a single timer."""

    def __init__(self, pid: int, seconds: float, on_fault: Callable[[bool], None]) -> None:
        """`on_fault` gets True for a hang, and False for too much memory."""
        self.alive_at = 0.0
        """When the run began, or last gave a sign of life."""
        self._pid, self._seconds, self._on_fault = pid, seconds, on_fault
        self._loop = asyncio.get_running_loop()
        self._is_awaited: Callable[[], bool] | None = None
        self._is_running = self._is_check_due = False
        self._first_held = 0

    def start(self, is_awaited: Callable[[], bool] | None = None) -> None:
        """While `is_awaited` says so, the run's time starts again."""
        self.alive_at, self._is_awaited = time.monotonic(), is_awaited
        self._is_running, self._first_held = True, 0
        if not self._is_check_due:
            self._check_later()

    def stop(self) -> None:
        self._is_running, self._is_awaited = False, None

    def _check_later(self) -> None:
        self._is_check_due = True
        self._loop.call_later(_POLL_SECONDS, self._check)

    def _check(self) -> None:
        """Memory is first read here and not at the start, so that a quick run costs nothing."""
        self._is_check_due = False
        if not self._is_running:
            return
        held, now = resident_bytes(self._pid), time.monotonic()
        self._first_held = self._first_held or held
        if self._is_awaited and self._is_awaited():
            self.alive_at = now
        is_hung = now - self.alive_at > self._seconds
        if is_hung or held - self._first_held > RUN_LIMITS.memory:
            self._on_fault(is_hung)
        else:
            self._check_later()
