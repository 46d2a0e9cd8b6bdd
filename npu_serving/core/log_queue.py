"""Writes a log from a thread, so that a slow reader or disk delays nothing else."""

import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import ClassVar

from npu_serving.core import dropped_lines

log = logging.getLogger(__name__)

_MOST_BYTES = 4 << 20
_LONGEST_WAIT_SECONDS = 0.1
_MOST_SECONDS_SAVED_UP = 0.5
_SHARE_OF_TIME_WAITING = 0.05
_FLUSH_SECONDS = 1


class LogQueue:
    """Queues lines for one file or stream. When it is full, lines are dropped and counted.

    A caller waits for its line while that takes next to no time. So a healthy log has the line
    before a reply leaves or the process crashes.
    """

    is_on: ClassVar[bool] = False
    """Only in a server and its workers. A command such as `convert` must lose no output."""

    def __init__(self, write: Callable[[Sequence[bytes]], None]) -> None:
        self._write = write
        self._reset()
        _queues.add(self)

    def put(self, line: bytes, keeps_pace: bool = False) -> None:
        """Queueing takes no lock, since a finalizer or a signal handler may log at any point.

        A caller that `keeps_pace` goes at the writer's pace for as long as that does not stall.
        """
        if not self.is_on:
            with self._writing:
                self._write([line])
        elif self._bytes_put - self._bytes_written >= _MOST_BYTES:
            self._dropped += (count := line.count(b"\n") or 1)
            dropped_lines.add(count)
        else:
            was_idle, size = self.is_idle, len(line)
            self._bytes_put += size
            self._lines.append(line)
            if was_idle and keeps_pace:
                self.wait(_LONGEST_WAIT_SECONDS)
            elif was_idle:
                _wait_budget.spend(self.wait)
            elif self._wakeups.empty():
                self.wait(0)

    @property
    def is_idle(self) -> bool:
        return self._bytes_put == self._bytes_written

    def wait(self, seconds: float) -> None:
        """Wakes the thread, and gives it that long to write what is queued."""
        if self._has_thread.acquire(blocking=False):
            try:
                threading.Thread(target=self._run, name="npu_serving-log", daemon=True).start()
            except RuntimeError:  # No thread can be had now. The next line tries again.
                self._has_thread.release()
        (written := threading.Lock()).acquire()
        self._wakeups.put(written)
        written.acquire(timeout=seconds)

    def _run(self) -> None:
        while True:
            written = self._wakeups.get()
            if lines := [self._lines.popleft() for _ in range(len(self._lines))]:
                self._write(lines)
                self._bytes_written += sum(map(len, lines))
            written.release()
            if dropped := self._dropped:
                self._dropped -= dropped
                log.warning("%d log lines were dropped: their reader or disk is too slow", dropped)

    def _reset(self) -> None:
        self._lines: deque[bytes] = deque()
        self._wakeups: SimpleQueue[threading.Lock] = SimpleQueue()
        self._has_thread, self._writing = threading.Lock(), threading.RLock()
        self._bytes_put = self._bytes_written = self._dropped = 0


class _WaitBudget:
    """The time that this process may still spend waiting for its logs."""

    def __init__(self) -> None:
        self._seconds, self._as_of = _MOST_SECONDS_SAVED_UP, time.monotonic()

    def spend(self, wait: Callable[[float], None]) -> None:
        now = time.monotonic()
        earned = (now - self._as_of) * _SHARE_OF_TIME_WAITING
        self._seconds, self._as_of = min(self._seconds + earned, _MOST_SECONDS_SAVED_UP), now
        wait(min(max(self._seconds, 0), _LONGEST_WAIT_SECONDS))
        self._seconds -= time.monotonic() - now


def in_pieces(lines: Sequence[bytes], most_bytes: int) -> Iterator[bytes]:
    """Whole lines, joined. A line that is longer than `most_bytes` is a piece of its own."""
    piece = bytearray()
    for line in lines:
        if piece and len(piece) + len(line) > most_bytes:
            yield bytes(piece)
            piece.clear()
        piece += line
    yield bytes(piece)


def flush_queues() -> None:
    give_up = time.monotonic() + _FLUSH_SECONDS
    for queue in list(_queues):
        if not queue.is_idle:
            queue.wait(max(give_up - time.monotonic(), 0))


def _reset_after_fork() -> None:
    for queue in _queues:
        queue._reset()


_wait_budget = _WaitBudget()
_queues: weakref.WeakSet[LogQueue] = weakref.WeakSet()
os.register_at_fork(after_in_child=_reset_after_fork)
