"""Reports a run in another process that takes too long or too much memory."""

import asyncio
from collections.abc import Callable

from npu_serving.runtime.memory import RUN_LIMITS, resident_bytes

POLL_SECONDS = 0.025


class RunWatchdog:
    """`on_fault` gets what is wrong. While `is_awaited` says so, the time starts again."""

    def __init__(
        self,
        pid: int,
        seconds: float,
        on_fault: Callable[[str], None],
        is_awaited: Callable[[], bool] | None = None,
    ) -> None:
        self._pid, self._seconds = pid, seconds
        self._on_fault, self._is_awaited = on_fault, is_awaited
        self._loop = asyncio.get_running_loop()
        self._since = self._loop.time()
        self._timer = self._loop.call_later(POLL_SECONDS, self._check)

    def cancel(self) -> None:
        self._timer.cancel()

    def _check(self, least: int | None = None) -> None:
        """Memory is first read here and not at the start, so that a quick run costs nothing."""
        held, now = resident_bytes(self._pid), self._loop.time()
        if self._is_awaited and self._is_awaited():
            self._since = now
        if least and held - least > RUN_LIMITS.memory:
            self._on_fault(f"was ended: a run {RUN_LIMITS.past_memory}")
        elif now - self._since > self._seconds:
            self._on_fault(f"hung: a run (--run_timeout) took over {self._seconds:g} s")
        else:
            self._timer = self._loop.call_later(POLL_SECONDS, self._check, least or held)
