"""Collects the figures of one step, and warns when the measurement itself is doubtful."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from npu_serving.core.errors import ServingError, one_line
from npu_serving.tools.bench.load import Clients, Load
from npu_serving.tools.bench.server_times import ServerTimes

_TOO_BUSY = 0.75
_NOTABLE_DELAY_MS = 2.0
_NOTABLE_SHARE_OF_LATENCY = 0.25
_NOTABLE_SHARE_HELD_BACK = 0.01
_FEWEST_FOR_P99 = 100


def _times() -> "array[float]":
    return array("d")


@dataclass
class Measurements:
    """Collects what is noted while requests run. Times are in seconds."""

    latencies: "array[float]" = field(default_factory=_times)
    first_tokens: "array[float]" = field(default_factory=_times)
    delays: "array[float]" = field(default_factory=_times)
    """How long after they were due requests left, of those that had a connection to take."""
    held_back: int = 0
    """Requests that came due while every connection was busy."""
    tokens: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    first_messages: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    busy: float = 0.0
    """The share of the time that the generator ran, or waited for a core."""

    def add_failure(self, error: ServingError) -> None:
        cause = error.cause.name.lower()
        self.failures[cause] += 1
        if cause not in self.first_messages:
            self.first_messages[cause] = one_line(error, 200)


@dataclass(frozen=True)
class Percentiles:
    """Summarises times, in milliseconds."""

    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Percentiles | None":
        if not seconds:
            return None
        times = np.asarray(seconds) * 1e3
        marks = np.percentile(times, [50, 90, 95, 99, 100], method="inverted_cdf")
        return cls(float(times.mean()), *marks.tolist())


@dataclass(frozen=True)
class Failures:
    cause: str
    count: int
    first_message: str


@dataclass(frozen=True)
class LoadStep:
    """Holds the results at one level of load."""

    load: Load
    seconds: float
    succeeded: int
    latency: Percentiles | None
    failures: tuple[Failures, ...] = ()
    server: ServerTimes | None = None
    tokens: int = 0
    first_token: Percentiles | None = None
    generator_busy: float = 0.0
    send_delay: Percentiles | None = None
    held_back: int = 0

    @classmethod
    def of(cls, load: Load, measured: Measurements, server: ServerTimes | None) -> "LoadStep":
        failures = tuple(
            Failures(cause, count, measured.first_messages[cause])
            for cause, count in measured.failures.most_common()
        )
        return cls(
            load,
            measured.seconds,
            len(measured.latencies),
            Percentiles.of(measured.latencies),
            failures,
            server,
            measured.tokens,
            Percentiles.of(measured.first_tokens),
            measured.busy,
            Percentiles.of(measured.delays),
            measured.held_back,
        )

    @property
    def level(self) -> float:
        return self.load.count if isinstance(self.load, Clients) else self.load.rate

    @property
    def throughput(self) -> float:
        return self.succeeded / self.seconds

    @property
    def failed(self) -> int:
        return sum(each.count for each in self.failures)

    def meets(self, p99_ms: float) -> bool:
        return self.latency is not None and self.latency.p99 <= p99_ms and not self.failures

    def warnings(self) -> Iterator[str]:
        if self.generator_busy > _TOO_BUSY:
            yield (
                f"the load generator was busy {self.generator_busy:.0%} of the time, so it may be "
                "the limit; give it a core of its own, or run several"
            )
        elif self._sent_late() and self.send_delay:
            yield (
                f"the load generator sent up to {self.send_delay.p99:.1f} ms late (p99), which is "
                "in the latency; give it a core of its own"
            )
        if self.held_back > _NOTABLE_SHARE_HELD_BACK * (self.succeeded + self.failed):
            yield (
                f"{self.held_back} requests waited for a connection, which is in the latency; "
                "if the server has room, raise --max_connections"
            )
        if 0 < self.succeeded < _FEWEST_FOR_P99:
            yield f"p99 is only the slowest of {self.succeeded} requests; raise --duration"

    def as_json(self) -> dict[str, Any]:
        return {
            "concurrency" if isinstance(self.load, Clients) else "rate": self.level,
            "seconds": self.seconds,
            "succeeded": self.succeeded,
            "failed": self.failed,
            "requests_per_second": self.throughput,
            "latency_ms": self.latency and asdict(self.latency),
            "tokens_per_second": self.tokens / self.seconds if self.tokens else None,
            "first_token_ms": self.first_token and asdict(self.first_token),
            "server": self.server and asdict(self.server),
            "errors": [asdict(each) for each in self.failures],
            "generator": {
                "busy": self.generator_busy,
                "send_delay_ms": self.send_delay and asdict(self.send_delay),
                "held_back": self.held_back,
            },
            "warnings": list(self.warnings()),
        }

    def _sent_late(self) -> bool:
        if not (self.send_delay and self.latency):
            return False
        notable = max(_NOTABLE_DELAY_MS, _NOTABLE_SHARE_OF_LATENCY * self.latency.p99)
        return self.send_delay.p99 > notable


def fastest_within(steps: Iterable[LoadStep], p99_ms: float) -> LoadStep | None:
    within = [step for step in steps if step.meets(p99_ms)]
    return max(within, key=lambda step: step.throughput, default=None)
