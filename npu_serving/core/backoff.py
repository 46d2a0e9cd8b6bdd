"""Says how long to wait before trying again."""

from collections.abc import Iterator

RESTART_SECONDS = 10
"""A model stays ready for this long while its worker restarts, since its requests only wait.
Otherwise one request that ends a worker would take the server out of its load balancer."""


def growing_delays(first: float, longest: float) -> Iterator[float]:
    delay = first
    while True:
        yield delay
        delay = min(delay * 2, longest)
