"""Adds the spans of a traced request's steps and batches."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from npu_serving.core.errors import ServingError
from npu_serving.core.request import Outcome, Request
from npu_serving.tracing.span import Role, Span

Done = Callable[[Any], None]


def failure_in(result: object) -> str | None:
    """The cause of an outcome or a runner's result, if it is an error or holds one."""
    error = getattr(result, "error", result)
    return error.cause.name.lower() if isinstance(error, ServingError) else None


def follow(request: Request, span: Span) -> None:
    """Makes `span` the parent of the request's further spans, and ends it with the request."""
    request.span = span
    request.options = replace(request.options, trace=span.record.context)
    request.finish = partial(_end, span, request.finish)
    if request.on_reply:
        request.on_reply = partial(_note_failure, span, request.on_reply)


def trace_step(request: Request, name: str) -> None:
    """Gives a step that is no model, such as an op, its own span."""
    if request.span:
        follow(request, request.span.child(name, Role.STEP))


def trace_batch(batch: Sequence[Request], device: str, done: Done) -> Done:
    """Starts the spans of a batch that leaves a queue. Returns `done`, which now ends them."""
    if not (spans := [request.span for request in batch if request.span]):
        return done
    now = time.monotonic()
    for span in spans:
        span.leave_queue(now)
    where = {"npu_serving.device": device}
    runs = [
        span.child("run", attributes=where, at=now) for span in spans if span.role is Role.BATCH
    ]
    if not (models := [span for span in spans if span.role is Role.MODEL]):
        return partial(_end_all, runs, done)
    sizes = {
        "npu_serving.batch.requests": sum([each.count for each in batch if each.arrived_at]),
        "npu_serving.batch.rows": sum([each.layout.rows for each in batch]),
    }
    computes = [span.start_compute(now, sizes) for span in models]
    # A span has one parent, so the other requests of the batch are joined to it by links.
    shared = computes[0].child("batch", Role.BATCH, sizes, now, links=computes[1:])
    for compute in computes[1:]:
        compute.record.link(shared.record)
    for span in models:
        span.batch = shared

    def ran(result: object) -> None:
        if not shared.has_run:
            runs.append(shared.child("run", attributes=where, at=now))
        _end_all([*runs, shared, *computes], done, result)

    return ran


def take_batch_span(batch: Sequence[Request]) -> Span | None:
    """For a runner that submits a batch to a device's scheduler, which then adds the `run` span."""
    if shared := next((request.span.batch for request in batch if request.span), None):
        shared.has_run = True
    return shared


def _end(span: Span, finish: Callable[[Outcome], None], outcome: Outcome) -> None:
    span.end(failure_in(outcome))
    finish(outcome)


def _note_failure(span: Span, send: Callable[[Outcome], None], outcome: Outcome) -> None:
    span.failure = span.failure or failure_in(outcome)
    send(outcome)


def _end_all(spans: Sequence[Span], done: Done, result: object) -> None:
    now = time.monotonic()
    for span in spans:
        span.end(failure_in(result), now)
    done(result)
