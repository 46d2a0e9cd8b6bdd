"""Reads a value from a disk or a driver, which may be slow to give it, or never give it."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from npu_serving.core.background import in_background

_Value = TypeVar("_Value")
_TIMEOUT_SECONDS = 2


class Reading(Generic[_Value]):
    """Caches a slow value. One thread reads it at a time, however many callers ask."""

    def __init__(self, read: Callable[[], _Value], first: _Value, lasts: float = 0) -> None:
        """A value `lasts` that many seconds before it is read again."""
        self.last = first
        self._read, self._lasts = read, lasts
        self._good_until = self._give_up = -math.inf
        self._reading: asyncio.Task[None] | None = None

    async def fresh(self) -> _Value:
        """The last value, if a new one takes too long."""
        asked = time.monotonic()
        while self._good_until < asked:
            if self._reading is None:
                self._give_up = time.monotonic() + _TIMEOUT_SECONDS
                self._reading = asyncio.create_task(self._refresh())
            reading = self._reading
            await asyncio.wait([reading], timeout=max(self._give_up - time.monotonic(), 0))
            if not reading.done():
                break
            reading.result()
        return self.last

    async def _refresh(self) -> None:
        began = time.monotonic()
        try:
            with suppress(RuntimeError):  # No thread can be had now.
                self.last = await in_background(self._read)
        finally:
            self._reading = None
            self._good_until = time.monotonic() + self._lasts if self._lasts else began
