"""Defines a span: one timed part of a traced request. Times are those of `time.monotonic`."""

import time
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, Protocol, TypeAlias

Attributes: TypeAlias = Mapping[str, str | int]


class Role(Enum):
    """Says what a span stands for, and so which spans a scheduler adds under it."""

    CALL = auto()
    MODEL = auto()
    """Gets `queue` and `compute`."""
    COMPUTE = auto()
    BATCH = auto()
    """Gets `run`, if the batch goes on to a device's scheduler."""
    STEP = auto()
    """A pipeline, an op or another step. Gets `queue`."""
    DETAIL = auto()


class SpanRecord(Protocol):
    """Is the SDK's side of a span. `sdk.py` implements it."""

    @property
    def number(self) -> int:
        """What Triton calls a trace's id."""

    @property
    def context(self) -> str:
        """The W3C headers that continue the trace from here, as a JSON object."""

    def child(
        self, name: str, role: Role, at: float, attributes: Attributes, links: Sequence[Any]
    ) -> "SpanRecord": ...

    def link(self, other: Any) -> None: ...
    def end(self, at: float, failure: str | None) -> None: ...


class Span:
    """Is an open span. Only the event loop uses it."""

    __slots__ = (
        "_computes",
        "_queue",
        "batch",
        "failure",
        "has_ended",
        "has_run",
        "record",
        "role",
    )

    def __init__(self, record: SpanRecord, role: Role) -> None:
        self.record = record
        self.role = role
        self.failure: str | None = None
        """The kind of the error. It is never its message, which may quote the request."""
        self.has_ended = False
        self.batch: Span | None = None
        """The batch that its request joined last."""
        self.has_run = False
        """Of a batch: a device's scheduler adds its `run` span."""
        self._queue: Span | None = None
        self._computes: list[Span] = []

    def child(
        self,
        name: str,
        role: Role = Role.DETAIL,
        attributes: Attributes | None = None,
        at: float | None = None,
        links: Sequence["Span"] = (),
    ) -> "Span":
        linked = [each.record for each in links]
        return Span(
            self.record.child(name, role, at or time.monotonic(), attributes or {}, linked), role
        )

    def enter_queue(self) -> None:
        """The pieces of a request that was cut up share one wait."""
        if not (self._queue or self.role is Role.BATCH):
            self._queue = self.child("queue")

    def leave_queue(self, at: float | None = None) -> None:
        if self._queue:
            self._queue.end(at=at)
            self._queue = None

    def start_compute(self, at: float | None = None, sizes: Attributes | None = None) -> "Span":
        """The new span ends with this one at the latest."""
        self.leave_queue(at)
        self._computes.append(compute := self.child("compute", Role.COMPUTE, sizes, at))
        return compute

    def end(self, failure: str | None = None, at: float | None = None) -> None:
        """Only the first call counts. An earlier failure is kept."""
        if self.has_ended:
            return
        self.has_ended, self.failure, at = True, self.failure or failure, at or time.monotonic()
        for inner in filter(None, [self._queue, *self._computes]):
            inner.end(self.failure, at)
        self.record.end(at, self.failure)
