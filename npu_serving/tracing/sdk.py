"""Records spans with OpenTelemetry's SDK, whose own thread sends them as OTLP over HTTP."""

import json
import logging
import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from npu_serving.core.errors import bad_setup, one_line
from npu_serving.tracing.options import TraceOptions
from npu_serving.tracing.span import Attributes, Role

log = logging.getLogger(__name__)

# Triton's names, so that its users' queries and dashboards go on working.
_SERVICE, _SCOPE = "triton-inference-server", "triton-server"
_EVENTS = {
    Role.MODEL: ("REQUEST_START", "REQUEST_END"),
    Role.COMPUTE: ("COMPUTE_START", "COMPUTE_END"),
}
_TRITONS_SPANS = (Role.CALL, Role.MODEL, Role.COMPUTE)
_LONGEST_TEXT = 256
_SECONDS_BETWEEN_WARNINGS = 60
_W3C = TraceContextTextMapPropagator()


@dataclass(slots=True)
class SdkSpan:
    """Implements `SpanRecord`."""

    tracer: trace.Tracer
    span: trace.Span
    role: Role
    clock_offset: int
    """From the monotonic clock to the wall's, in nanoseconds. A trace keeps one for its spans."""

    @property
    def number(self) -> int:
        return self.span.get_span_context().span_id >> 11  # JSON's readers keep only 53 bits.

    @property
    def context(self) -> str:
        headers: dict[str, str] = {}
        _W3C.inject(headers, self._as_parent())
        return json.dumps(headers, separators=(",", ":"))

    def child(
        self, name: str, role: Role, at: float, attributes: Attributes, links: Sequence["SdkSpan"]
    ) -> "SdkSpan":
        kind = trace.SpanKind.SERVER if role in _TRITONS_SPANS else trace.SpanKind.INTERNAL
        linked, start = [trace.Link(each.span.get_span_context()) for each in links], self._wall(at)
        span = self.tracer.start_span(name, self._as_parent(), kind, attributes, linked, start)
        child = SdkSpan(self.tracer, span, role, self.clock_offset)
        if role in _EVENTS:
            span.add_event(_EVENTS[role][0], timestamp=start)
        if role is Role.MODEL:
            span.set_attribute("triton.trace_id", child.number)
        elif role is Role.DETAIL and name == "queue" and self.role is Role.MODEL:
            self.span.add_event("QUEUE_START", timestamp=start)
        return child

    def link(self, other: "SdkSpan") -> None:
        self.span.add_link(other.span.get_span_context())

    def end(self, at: float, failure: str | None) -> None:
        if failure:
            self.span.set_attribute("error.type", failure)
            self.span.set_status(trace.StatusCode.ERROR, failure)
        if self.role in _EVENTS:
            self.span.add_event(_EVENTS[self.role][1], timestamp=self._wall(at))
        self.span.end(self._wall(at))

    def _as_parent(self) -> Context:
        return trace.set_span_in_context(self.span, Context())

    def _wall(self, at: float) -> int:
        return round(at * 1e9) + self.clock_offset


class Sdk:
    """Holds a provider of our own. The global one is left to a pipeline's script."""

    def __init__(self, options: TraceOptions) -> None:
        _take_over_sdks_log()
        batching = options.batching
        try:
            processor = BatchSpanProcessor(
                OTLPSpanExporter(options.url),
                max_queue_size=batching["bsp_max_queue_size"],
                schedule_delay_millis=batching["bsp_schedule_delay"],
                max_export_batch_size=min(
                    batching["bsp_max_export_batch_size"], batching["bsp_max_queue_size"]
                ),
            )
            limits = SpanLimits(max_span_attribute_length=_LONGEST_TEXT)
        except ValueError as error:
            raise bad_setup(f"an OTEL_* variable is wrong: {one_line(error)}") from None
        from_variables = OTELResourceDetector().detect().attributes
        resource = Resource.create({"service.name": _SERVICE, **from_variables, **options.resource})
        # Our own sampler has chosen already.
        self._provider = TracerProvider(ALWAYS_ON, resource, False, span_limits=limits)
        self._provider.add_span_processor(processor)
        self._tracer = self._provider.get_tracer(_SCOPE)

    def remote_parent(self, headers: Mapping[str, str]) -> SdkSpan | None:
        """Returns the span that W3C headers name, or None if they are not valid."""
        span = trace.get_current_span(_W3C.extract(headers, Context()))
        return self._above(span) if span.get_span_context().is_valid else None

    def no_parent(self) -> SdkSpan:
        """Returns what starts a new trace."""
        return self._above(trace.INVALID_SPAN)

    def shut_down(self) -> None:
        """Blocks until the spans that wait have been sent."""
        self._provider.shutdown()

    def _above(self, span: trace.Span) -> SdkSpan:
        return SdkSpan(self._tracer, span, Role.CALL, time.time_ns() - time.monotonic_ns())


class _FewWarnings(logging.Handler):
    """Passes a few of the SDK's warnings to our log. A dead collector causes one for each batch."""

    _due = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        # The rest are about a caller's bad `tracestate`, which they quote.
        is_about_sending = record.name.startswith(("opentelemetry.sdk", "opentelemetry.exporter"))
        if is_about_sending and time.monotonic() >= self._due:
            self._due = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            text = re.sub(r"\?\S+", "", record.getMessage())  # A URL's query may hold a key.
            log.warning("spans may be lost, and serving goes on: %s", one_line(text))


def _take_over_sdks_log() -> None:
    """Python's default would write to standard error from the event loop, and could block it."""
    logger = logging.getLogger("opentelemetry")
    logger.handlers, logger.propagate = [_FewWarnings(logging.WARNING)], False
