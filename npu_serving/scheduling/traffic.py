"""What passes through each model, chain or pipeline: how much, how quickly, in what batches."""

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakValueDictionary

from npu_serving.core.errors import ServingError
from npu_serving.core.request import Outcome, Request

SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300),
)
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)

ITS_MAKER = object()
"""The `counted_by` of a request that a model or an op makes, in its work for another."""


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        """The last is for what lies past every bound."""
        self.total = 0.0

    def add(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times


class Traffic:
    def __init__(self, model: str, version: str) -> None:
        self.labels = {"model": model, "version": version}
        self.in_flight = 0
        """Steps of other requests are left out, so that a sum over models counts callers."""
        self.request_seconds = Histogram(SECONDS)
        """Of those that succeeded."""
        self.batch_rows = Histogram(ROWS)
        self.queue_seconds = Histogram(SECONDS)
        """Of each batch's first request."""
        self.first_token_seconds: Histogram | None = None

    def follow(self, request: Request) -> None:
        """Counts it until it is finished: once, however often it or its pieces come by."""
        if request.counted_by is not self:
            now = time.monotonic()
            callers = self.enter(request, now)
            request.finish = partial(self._end, request.finish, callers, request.convoy or 1, now)

    def enter(self, request: Request, now: float) -> int:
        """For an owner that sees the end itself. Gives what it must take off `in_flight` then."""
        callers = 0 if request.counted_by else request.convoy or 1
        self.in_flight += callers
        request.counted_by, request.counted_at = self, now
        return callers

    def ran(self, first: Request, rows: int, started: float) -> None:
        self.batch_rows.add(rows)
        self.queue_seconds.add(started - first.counted_at)

    def _end(
        self,
        finish: Callable[[Outcome], None],
        callers: int,
        requests: int,
        arrived: float,
        outcome: Outcome,
    ) -> None:
        self.in_flight -= callers
        if not isinstance(outcome, ServingError):
            self.request_seconds.add(time.monotonic() - arrived, requests)
        finish(outcome)


_in_use: WeakValueDictionary[tuple[str, str], Traffic] = WeakValueDictionary()


def traffic_of(model: str, version: str = "1") -> Traffic:
    """One for all who serve under a name: every way in to a model, and both copies in a reload."""
    return _in_use.setdefault((model, version), Traffic(model, version))
