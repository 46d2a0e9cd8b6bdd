"""Holds the metrics that Python models define. Every instance adds to the same values."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from npu_serving.core.errors import invalid, quoted

Labels: TypeAlias = tuple[tuple[str, str], ...]
Sample: TypeAlias = tuple[str, Labels, float]
"""What follows the family's name, the labels, and the value."""

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_OURS = ("nv_inference_", "nv_gpu_", "nv_cpu_", "nv_cache_", "npu_serving_", "pd_", "process_")


class Family(NamedTuple):
    """Holds one metric's samples, with its name, help text and type."""

    name: str
    meaning: str
    kind: str
    samples: list[Sample]


@dataclass
class _Metric:
    bounds: Sequence[float] | None
    counts: list[int]
    value: float = 0.0


@dataclass
class _Defined:
    meaning: str
    kind: str
    metrics: dict[Labels, _Metric] = field(default_factory=dict)


class CustomMetrics:
    """Stores the counters, gauges and histograms that Python models create."""

    def __init__(self) -> None:
        self._families: dict[str, _Defined] = {}

    def add_metric_family(self, name: str, meaning: str, kind: str) -> None:
        if not _NAME.fullmatch(name.replace(":", "_")) or name.startswith(_OURS):
            raise invalid(f"{quoted(name)} cannot name a metric: it is malformed, or the server's")
        if kind not in ("counter", "gauge", "histogram"):
            raise invalid(f"{quoted(kind)} is not a kind of metric")
        if (family := self._families.setdefault(name, _Defined(meaning, kind))).kind != kind:
            raise invalid(f"metric {name!r} is already a {family.kind}")

    def add_metric(self, name: str, labels: Labels, bounds: list[float] | None) -> None:
        family, buckets = self._families[name], bounds or []
        if (family.kind == "histogram") != (bounds is not None) or sorted(buckets) != buckets:
            raise invalid(f"metric {name!r}: a histogram, and no other kind, needs rising buckets")
        if odd := [label for label, _ in labels if not _NAME.fullmatch(label)]:
            raise invalid(f"metric {name!r}: {quoted(odd[0])} cannot name a label")
        family.metrics.setdefault(labels, _Metric(bounds, [0] * (len(buckets) + 1)))

    def change_metric(self, name: str, labels: Labels, how: str, value: float) -> None:
        metric = self._families[name].metrics[labels]
        metric.value = value if how == "set" else metric.value + value
        metric.counts[bisect_left(metric.bounds or [], value)] += 1

    def read_metric(self, name: str, labels: Labels) -> float:
        return self._families[name].metrics[labels].value

    def families(self) -> Iterator[Family]:
        for name, family in self._families.items():
            samples: list[Sample] = []
            for labels, each in family.metrics.items():
                if each.bounds is None:
                    samples.append(("", labels, each.value))
                else:
                    samples += histogram(labels, each.bounds, each.counts, each.value)
            yield Family(name, family.meaning, family.kind, samples)


def histogram(
    labels: Labels, bounds: Sequence[float], counts: Sequence[int], total: float
) -> list[Sample]:
    """`counts` has one more than `bounds`, for what lies past them all."""
    edges = ["+Inf" if bound == math.inf else f"{bound:.15g}" for bound in (*bounds, math.inf)]
    within = dict(zip(edges, accumulate(counts), strict=True))
    buckets: list[Sample] = [("_bucket", (*labels, ("le", le)), n) for le, n in within.items()]
    return [("_count", labels, sum(counts)), ("_sum", labels, total), *buckets]
