"""Holds what the trace flags say: which requests are traced, and where their spans go."""

from collections.abc import Mapping
from dataclasses import dataclass, field

OFF, TIMESTAMPS, TENSORS = "OFF", "TIMESTAMPS", "TENSORS"
LARGEST_NUMBER = 2**31 - 1
BATCHING_DEFAULTS = {
    "bsp_max_queue_size": 2048,
    "bsp_schedule_delay": 5000,
    "bsp_max_export_batch_size": 512,
}
"""For the SDK's batch span processor, by Triton's names. The delay is in milliseconds."""


@dataclass(slots=True)
class SamplingRule:
    """Says which requests are traced. The defaults are Triton's."""

    level: tuple[str, ...] = ()
    """Empty is off. The other levels all give the same spans."""
    rate: int = 1000
    """One request in so many. With 0, only those that bring a trace context."""
    count: int = -1
    """How many more `rate` may choose; -1 is no limit."""


@dataclass(frozen=True)
class TraceOptions:
    """Holds the settings of `--trace-config mode=opentelemetry`."""

    rule: SamplingRule = field(default_factory=SamplingRule)
    url: str | None = None
    """None leaves it to the SDK, which reads OTEL_EXPORTER_OTLP_ENDPOINT."""
    resource: Mapping[str, str] = field(default_factory=dict)
    batching: Mapping[str, int] = field(default_factory=BATCHING_DEFAULTS.copy)
