"""Describes how much load to apply, and for how long."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Clients:
    """Is a closed-loop load: each client sends a request as soon as its last is answered."""

    count: int

    def __str__(self) -> str:
        return f"concurrency {self.count}"


@dataclass(frozen=True)
class Arrivals:
    """Is an open-loop load: requests are due on a schedule, even if the server falls behind."""

    rate: float
    is_poisson: bool = False
    max_connections: int = 256

    def __str__(self) -> str:
        return f"{self.rate:g} requests/s"

    def schedule(self, seconds: float) -> Iterator[float]:
        """Seconds from the start."""
        if self.is_poisson:
            gaps = map(random.Random(0).expovariate, itertools.repeat(self.rate))
            times: Iterator[float] = itertools.accumulate(gaps, initial=0.0)
        else:
            times = (index / self.rate for index in itertools.count())
        return itertools.takewhile(lambda time: time < seconds, times)


Load = Clients | Arrivals


@dataclass(frozen=True)
class Timing:
    """Holds the seconds of one step, and of the warm-up before it."""

    seconds: float
    warm_up: float
