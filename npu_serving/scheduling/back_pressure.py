"""Decides when a model may wait for the reader of a stream, so that no reader stalls the others."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from npu_serving.core.request import Caller, Outcome, Request, Room

STALL_SECONDS = 0.25
"""A stream that has had no reply for this long is stalled."""
LONGEST_WAIT_SECONDS = 300
"""Even a reader that delays no other caller must not keep a model from unloading."""


class ReaderRoom:
    """Gives the room of a reader that may never read, such as a client.

    After an urgent call there is room until the reader has caught up. Its replies then collect.
    """

    def __init__(self) -> None:
        self._is_overruled = False

    def given(self, is_behind: bool, is_urgent: bool) -> float:
        self._is_overruled = is_behind and (is_urgent or self._is_overruled)
        return 0 if is_behind and not self._is_overruled else math.inf


@dataclass(slots=True, eq=False)
class _Stream:
    caller: Caller
    room: Room
    replied_at: float


class OpenStreams:
    """Watches the unfinished requests of one decoupled model, whether they run or are queued.

    A sender that waits blocks a thread, which others may need. We cannot see that, so a wait
    becomes urgent once another stream, which could take a reply, is stalled too.
    """

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._streams: set[_Stream] = set()
        self._checked_at = -math.inf
        self._is_one_delayed = False

    def watch(self, request: Request) -> None:
        send, finish = request.on_reply, request.finish
        if not (send and request.room):
            return
        self._streams.add(stream := _Stream(request.caller, request.room, self._now()))

        def reply(outcome: Outcome) -> None:
            stream.replied_at = self._now()
            send(outcome)

        def end(outcome: Outcome) -> None:
            self._streams.discard(stream)
            finish(outcome)

        request.on_reply, request.finish = reply, end
        request.room = lambda is_urgent: stream.room(is_urgent or self._is_urgent(stream))

    def _is_urgent(self, stream: _Stream) -> bool:
        now = self._now()
        if now - stream.replied_at < STALL_SECONDS:
            return False
        if now - self._checked_at >= STALL_SECONDS:  # Each sender that waits asks many times.
            self._checked_at = now
            stalled = (each for each in self._streams if now - each.replied_at >= STALL_SECONDS)
            self._is_one_delayed = any(not s.caller.gone and s.room(False) >= 1 for s in stalled)
        return self._is_one_delayed or now - stream.replied_at >= LONGEST_WAIT_SECONDS
