"""What Triton counts for each version of a model."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from npu_serving.core.errors import Cause
from npu_serving.core.request import Request
from npu_serving.scheduling.traffic import Traffic

COMPUTE = ("compute_input", "compute_infer", "compute_output")
FIRST_REPLY_BOUNDS_MS = (100, 500, 2000, 5000)
_PHASES = ("success", "fail", "queue", *COMPUTE, "cache_hit", "cache_miss")
_RECENT = 512
_REASON_OF = {
    **dict.fromkeys([Cause.OVERLOADED, Cause.UNAVAILABLE, Cause.DEADLINE], "REJECTED"),
    **dict.fromkeys([Cause.ENGINE, Cause.CRASH, Cause.DEVICE, Cause.INTERNAL], "BACKEND"),
    Cause.CANCELLED: "CANCELED",
}
REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")


@dataclass(slots=True)
class Duration:
    count: int = 0
    seconds: float = 0.0
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT))

    def add(self, seconds: float, times: int = 1) -> None:
        self.count += times
        self.seconds += seconds * times
        self.recent.append(seconds)

    def as_document(self) -> dict[str, int]:
        return {"count": self.count, "ns": round(self.seconds * 1e9)}


class Statistics:
    def __init__(self) -> None:
        self.phases = {name: Duration() for name in _PHASES}
        self.failures: Counter[str] = Counter()
        self.rows = 0
        self.batches = 0
        self.last_at = 0.0
        """On the clock of `time.monotonic`."""
        self.first_replies: Counter[int] = Counter()
        """Of a decoupled model, by their place among FIRST_REPLY_BOUNDS_MS."""
        self.first_reply_seconds = 0.0
        self.traffic: Traffic | None = None
        """Told of each batch, unless the engine counts its own."""
        self._by_size: defaultdict[int, list[Duration]] = defaultdict(
            lambda: [Duration() for _ in COMPUTE]
        )

    def ran(self, batch: Sequence[Request], started: float, *compute: float) -> None:
        """`compute` is the seconds of each of COMPUTE. Filler rows were never queued."""
        real = [request for request in batch if request.queued_at]
        if not real:
            return
        rows = sum([request.layout.rows for request in real])
        self.rows += rows
        self.batches += 1
        if self.traffic:
            self.traffic.ran(real[0], rows, started)
        for request in real:
            self.phases["queue"].add(started - request.queued_at, request.convoy or 1)
        requests = sum([request.convoy or 1 for request in real])
        for name, of_size, seconds in zip(COMPUTE, self._by_size[rows], compute, strict=True):
            self.phases[name].add(seconds, requests)
            of_size.add(seconds)

    def failed(self, cause: Cause, seconds: float) -> None:
        self.phases["fail"].add(seconds)
        self.failures[_REASON_OF.get(cause, "OTHER")] += 1

    def first_reply(self, seconds: float) -> None:
        self.first_replies[bisect_left(FIRST_REPLY_BOUNDS_MS, seconds * 1e3)] += 1
        self.first_reply_seconds += seconds

    def as_document(self) -> dict[str, Any]:
        last = self.last_at and time.time() - (time.monotonic() - self.last_at)
        return {
            "last_inference": round(last * 1e3),
            "inference_count": self.rows,
            "execution_count": self.batches,
            "inference_stats": {name: each.as_document() for name, each in self.phases.items()},
            "batch_stats": [
                {"batch_size": size}
                | {name: each.as_document() for name, each in zip(COMPUTE, times, strict=True)}
                for size, times in sorted(self._by_size.items())
            ],
        }
