"""An OTLP receiver on loopback. It decodes what it gets with the official message classes."""

import secrets
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.server import wait_until

CALLERS_SPAN = "00f067aa0ba902b7"
RUNS = "queue compute(batch(run))"
"""The outline of what a scheduler adds under a model's span."""


@dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str
    attributes: dict[str, Any]
    resource: dict[str, Any]
    message: Any

    @property
    def error(self):
        status = self.message.status
        return status.message if status.code == status.STATUS_CODE_ERROR else None


def new_trace(flags="01"):
    """A trace's id, and the headers that continue it."""
    trace = secrets.token_hex(16)
    return trace, {"traceparent": f"00-{trace}-{CALLERS_SPAN}-{flags}"}


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1/traces"
        self.spans, self.bodies = [], []
        self.may_answer = threading.Event()
        self.may_answer.set()

    def flags(self, *more):
        """Only requests with a trace context are traced, unless `more` gives a rate."""
        settings = ["mode=opentelemetry", "level=TIMESTAMPS", "rate=0"]
        settings += [f"opentelemetry,url={self.url}", "opentelemetry,bsp_schedule_delay=10"]
        return [f"--trace-config={each}" for each in (*settings, *more)]

    def named(self, name, trace=None):
        return [each for each in self.spans if each.name == name and trace in (None, each.trace)]

    def outline(self, trace):
        """The names of a trace's spans in the order of their starts, with children in brackets."""
        spans = [each for each in self.spans if each.trace == trace]
        spans.sort(key=lambda each: each.message.start_time_unix_nano)

        def under(parents):
            own = [(each.name, under({each.id})) for each in spans if each.parent in parents]
            return " ".join(f"{name}({inner})" if inner else name for name, inner in own)

        return under({"", CALLERS_SPAN})

    def expect(self, trace, outline):
        """Waits for a trace to have that outline. Returns its spans, the last of each name."""
        with suppress(AssertionError):
            wait_until(lambda: self.outline(trace) == outline, 20)
        assert self.outline(trace) == outline, self.outline(trace)
        return {each.name: each for each in self.spans if each.trace == trace}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self._body()
        self.server.bodies.append(body)
        self.server.may_answer.wait(120)
        if self.path == "/v1/traces":
            self.server.spans += _spans_in(body)
        with suppress(OSError):
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def log_message(self, *arguments):
        pass


def _spans_in(body):
    return [
        Span(
            *(span.name, span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()),
            *(_values(span.attributes), _values(group.resource.attributes), span),
        )
        for group in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in group.scope_spans
        for span in scope.spans
    ]


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


@contextmanager
def collecting():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield collector
        finally:
            collector.may_answer.set()
            collector.shutdown()
