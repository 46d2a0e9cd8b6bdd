"""Reads the server's own queue and compute times, from its statistics or its metrics."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from npu_serving.core.errors import ServingError
from npu_serving.tools.bench import kserve
from npu_serving.tools.bench.target import Target

_LONGEST_WAIT_SECONDS = 5.0
_COMPUTE_PHASES = ("compute_input", "compute_infer", "compute_output")


class Counters(NamedTuple):
    """Totals since the server started, in seconds where they are times."""

    source: str
    requests: float
    runs: float
    compute: float
    queue: float | None
    """None where the server counts compute once a run, and has only `whole` beside it."""
    whole: float = 0.0


@dataclass(frozen=True)
class ServerTimes:
    """Holds the mean times for a request."""

    source: str
    queue_ms: float
    compute_ms: float
    requests_per_batch: float | None

    @classmethod
    def between(cls, before: Counters | None, after: Counters | None) -> "ServerTimes | None":
        if not (before and after) or (requests := after.requests - before.requests) <= 0:
            return None
        runs, compute = after.runs - before.runs, after.compute - before.compute
        if after.queue is not None and before.queue is not None:
            queue, compute = (after.queue - before.queue) / requests, compute / requests
        elif runs > 0:
            compute /= runs
            queue = max((after.whole - before.whole) / requests - compute, 0)
        else:
            return None
        return cls(after.source, queue * 1e3, compute * 1e3, requests / runs if runs > 0 else None)


class CounterReader:
    """Gives None for a server that has no counters, and then asks it no more."""

    def __init__(self, target: Target) -> None:
        self._target = replace(target, timeout=min(target.timeout, _LONGEST_WAIT_SECONDS))
        self._has_some = target.family != "openai"

    def __call__(self) -> Counters | None:
        try:
            counters = self._read() if self._has_some else None
        except (ServingError, LookupError, TypeError, ValueError, AttributeError):
            counters = None
        self._has_some = counters is not None
        return counters

    def _read(self) -> Counters | None:
        target = self._target
        if target.family == "kserve":
            return _from_statistics(kserve.statistics(target))
        if target.metrics:  # The caller's headers may hold a key, which is meant for one address.
            target = replace(target, address=target.metrics, headers={})
        return _from_metrics(target.get("/metrics").decode())


def _from_statistics(versions: list[Any]) -> Counters:
    def total(phase: str, field: str) -> int:
        return sum(int(each["inference_stats"].get(phase, {}).get(field, 0)) for each in versions)

    return Counters(
        "KServe statistics",
        requests=total("success", "count"),
        runs=sum(int(each.get("execution_count", 0)) for each in versions),
        compute=sum(total(phase, "ns") for phase in _COMPUTE_PHASES) / 1e9,
        queue=total("queue", "ns") / 1e9,
    )


def _from_metrics(text: str) -> Counters | None:
    totals: defaultdict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            totals[sample.name] += sample.value
    if (requests := totals.get("pd_query_request_success_total")) is None:
        return None
    if (queue := totals.get("npu_serving_op_queue_seconds_total")) is not None:
        work = totals["npu_serving_op_work_seconds_total"]
        return Counters("/metrics, summed over the ops", requests, 0, work, queue)
    return Counters(
        "/metrics; queue is all of the server's time outside the engine",
        requests,
        runs=totals["pd_inference_count_total"],
        compute=totals["pd_inference_duration_us_total"] / 1e6,
        queue=None,
        whole=totals["pd_query_request_duration_us_total"] / 1e6,
    )
