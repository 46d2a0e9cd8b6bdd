"""Feeds a configured model's instances with the batches that its policy forms."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import Request
from npu_serving.scheduling.dispatcher import TIMER_SLACK_SECONDS, Clock
from npu_serving.scheduling.ordering import InOrder

Refusals = list[tuple[Request, ServingError]]


class Seat(Protocol):
    """One instance of a model."""

    @property
    def is_up(self) -> bool: ...

    def run(self, batch: list[Request], release: Callable[[], None]) -> None:
        """Finish each request, and call `release` when another batch may come."""


class Policy(Protocol):
    """Holds requests, and says which run together, and when. It finishes none itself."""

    refusals: Refusals
    """Requests that it has given up, for the feeder to fail."""

    def __len__(self) -> int: ...

    def add(self, request: Request, now: float) -> None:
        """Raises ServingError to refuse it."""

    def expire(self, now: float) -> None:
        """Called before each round of `take`."""

    def take(self, seat: int, now: float) -> list[Request]: ...
    def release(self, seat: int, now: float) -> None: ...

    def due_at(self) -> float:
        """When time alone will change something."""

    def give_up(self, error: ServingError) -> None:
        """Refuse all that it holds."""


class Feeder:
    def __init__(
        self, policy: Policy, seats: Sequence[Seat], clock: Clock, keeps_order: bool = False
    ) -> None:
        self.policy = policy
        self.seats = list(seats)
        self._free = deque(range(len(seats)))
        self._clock = clock
        self._order = InOrder() if keeps_order else None
        self._wake_is_due = False
        self._timer_at = math.inf

    def submit(self, request: Request) -> None:
        request.queued_at = now = self._clock.now()
        try:
            self._add(request, now)
        except ServingError as error:
            request.finish(error)
            return
        if request.convoy:
            self._start_batches(now)
        self.wake()

    @property
    def would_start_at_once(self) -> bool:
        return not len(self.policy) and any(self.seats[seat].is_up for seat in self._free)

    def add_seat(self, seat: Seat) -> None:
        self._free.append(len(self.seats))
        self.seats.append(seat)

    def wake(self) -> None:
        """Waits for the end of the loop's turn, so that requests read together run together."""
        if not self._wake_is_due:
            self._wake_is_due = True
            self._clock.soon(self._feed)

    def give_up(self, error: ServingError) -> None:
        self.policy.give_up(error)
        self._fail_refused()

    def _add(self, request: Request, now: float) -> None:
        try:
            self.policy.add(request, now)
        except ServingError as error:
            if error.cause is not Cause.OVERLOADED or not self._free:
                raise
            # A burst can fill a short queue within one turn of the loop, while instances idle.
            self._start_batches(now)
            self.policy.add(request, now)

    def _feed(self) -> None:
        self._wake_is_due = False
        now = self._clock.now()
        self._start_batches(now)
        if (due := self.policy.due_at()) < self._timer_at:
            self._timer_at = due
            self._clock.later(max(due - now, 0) + TIMER_SLACK_SECONDS, partial(self._ring, due))

    def _start_batches(self, now: float) -> None:
        self.policy.expire(now)
        for seat in list(self._free):
            is_free = seat in self._free and self.seats[seat].is_up
            if is_free and (batch := self.policy.take(seat, now)):
                self._free.remove(seat)
                if self._order is not None:
                    self._order.enrol(batch)
                self.seats[seat].run(batch, partial(self._release, seat))
        self._fail_refused()

    def _ring(self, due: float) -> None:
        if due == self._timer_at:
            self._timer_at = math.inf
            self.wake()

    def _release(self, seat: int) -> None:
        self.policy.release(seat, self._clock.now())
        self._free.append(seat)
        self.wake()

    def _fail_refused(self) -> None:
        refusals = self.policy.refusals
        while refusals:
            request, error = refusals.pop(0)
            request.finish(error)
