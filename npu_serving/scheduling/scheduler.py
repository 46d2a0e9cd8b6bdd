"""Queues requests, starts them in batches on free runners, and retries those that fail."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Protocol

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import Attempt, BatchLayout, BatchOutcome, Outputs, Request
from npu_serving.core.tenants import WITHHELD, is_shared
from npu_serving.runtime.runner import NotStarted, Runner, RunResult, WorkerLost
from npu_serving.scheduling.ordering import InOrder
from npu_serving.scheduling.policy import FifoPolicy, Policy
from npu_serving.scheduling.retries import RunApart, next_attempt
from npu_serving.scheduling.rows import has_rows, rows_of, share_out
from npu_serving.scheduling.stats import ModelStats
from npu_serving.tracing.requests import trace_batch
from npu_serving.tracing.tracer import TRACING

_TIMER_SLACK_SECONDS = 0.001  # uvloop's timers round to this, and so can fire early.
_RETRIES = (Attempt.APART, Attempt.SUSPECT)
_load_of = attrgetter("busy")


class Clock(Protocol):
    """Gives the time and sets timers. A test passes one that it drives by hand."""

    def now(self) -> float: ...
    def soon(self, callback: Callable[[], None]) -> object: ...
    def later(self, delay: float, callback: Callable[[], None]) -> object: ...


class Scheduler:
    """Feeds runners with the batches that its policy forms. A slow runner gets less work."""

    def __init__(
        self, policy: Policy, runners: Sequence[Runner], clock: Clock, may_run_twice: bool = False
    ) -> None:
        """`may_run_twice` is the parameter of the retry rule, `next_attempt`."""
        self.policy = policy
        self.retries = FifoPolicy(policy.subject, math.inf)
        """Requests to run again. They go before the policy's, and are never refused."""
        self.runners = list(runners)
        self.order: InOrder | None = None
        """Set if responses must leave in the order that their requests started."""
        self.stats: ModelStats | None = None
        """Where its retries are counted."""
        self.on_result: Callable[[str, list[Request], BatchOutcome, float], None] | None = None
        """Given each batch's runner's label, requests, outcome and start time, before any retry."""
        self.on_rows_mismatch: Callable[[], None] = lambda: None
        self.on_refusal: Callable[[Request, ServingError], None] = _finish
        """Given each request that has failed for good."""
        self._clock = clock
        self._may_run_twice = may_run_twice
        self._reserved: set[Runner] = set()
        """Runners that a suspect has to itself."""
        self._is_closed = False
        self._wake_is_due = False
        self._timer_at = math.inf

    @property
    def queued(self) -> int:
        return len(self.policy) + len(self.retries.waiting)

    def submit(self, request: Request) -> None:
        """A group of requests starts at once if it can, since it is a batch already."""
        if request.attempt in _RETRIES:
            self._run_again(request, request.attempt)
            return
        if request.span:
            request.span.enter_queue()
        try:
            self._add(request)
        except ServingError as error:
            request.finish(error)
            return
        if request.count > 1:
            self._dispatch()
        else:
            self.wake()

    def group_size(self, layout: BatchLayout, count: int) -> int:
        """Of `count` new requests with this layout, how many would start now as one batch."""
        can_start = not self.queued and self._free_runners()
        return self.policy.group_size(layout, count) if can_start else 0

    def wake(self) -> None:
        """Waits for the end of the loop's turn, so that requests read together run together."""
        if not self._wake_is_due:
            self._wake_is_due = True
            self._clock.soon(self._dispatch)

    def take_all(self) -> list[Request]:
        """Empties the queue. The caller must finish the requests, or submit them elsewhere."""
        return self.retries.take_all() + self.policy.take_all()

    def fail_all(self, error: ServingError) -> None:
        for request in self.take_all():
            request.finish(error)

    def close(self, error: ServingError) -> None:
        """Fails the requests that wait. Those that are running get no retry."""
        self._is_closed = True
        self.fail_all(error)

    def _add(self, request: Request) -> None:
        try:
            self.policy.add(request, self._clock.now())
        except ServingError as error:
            if error.cause is not Cause.OVERLOADED or not self.policy.absorbs_bursts:
                raise
            self._start_batches()
            self.policy.add(request, self._clock.now())

    def _dispatch(self) -> None:
        self._wake_is_due = False
        self._start_batches()
        due = self.policy.due_at()
        if self.retries.waiting:
            due = min(due, self.retries.due_at())
        if due < self._timer_at:
            self._timer_at = due
            delay = max(due - self._clock.now(), 0) + _TIMER_SLACK_SECONDS
            self._clock.later(delay, partial(self._on_timer, due))

    def _on_timer(self, due: float) -> None:
        if due == self._timer_at:
            self._timer_at = math.inf
            self.wake()

    def _start_batches(self) -> None:
        policy, retries, now = self.policy, self.retries, self._clock.now()
        policy.expire(now)
        if retries.waiting:
            retries.expire(now)
        while (retries.waiting or len(policy)) and self._start_batch():
            pass
        for refusals in (retries.refusals, policy.refusals):
            while refusals:
                _finish(*refusals.popleft())

    def _start_batch(self) -> bool:
        now, retries = self._clock.now(), self.retries
        for runner in self._free_runners():
            batch = retries.take(runner, now) if retries.waiting else None
            if not (batch or retries.waiting):
                batch = self.policy.take(runner, now)
                if self.order:
                    self.order.keep_order_of(batch)
            if batch:
                if batch[0].attempt is Attempt.SUSPECT:
                    self._reserved.add(runner)
                done = partial(self._ran, runner, batch, now)
                runner.run(
                    batch, trace_batch(batch, runner.label, done) if TRACING.tracer else done
                )
                return True
        return False

    def _free_runners(self) -> list[Runner]:
        """The least busy comes first."""
        free = [each for each in self.runners if each.free and each not in self._reserved]
        return sorted(free, key=_load_of) if len(free) > 1 else free

    def _ran(self, runner: Runner, batch: list[Request], started: float, result: RunResult) -> None:
        self._reserved.discard(runner)
        try:
            if isinstance(result, ServingError):
                if self.on_result:
                    self.on_result(runner.label, batch, result, started)
                self._retry_or_fail(batch, result, len(batch) > 1)
            elif isinstance(result, WorkerLost):
                self._retry_or_fail(result.requests, result.error, result.was_shared)
            elif isinstance(result, NotStarted):
                for request in batch:
                    self._run_again(request, Attempt.APART)
            elif result is not None:
                self._answer(runner, batch, started, result)
        finally:  # A bug in one response must not cost the model a runner for good.
            self.policy.release(runner, self._clock.now())
            if self.policy.rotates_runners:
                self.runners.remove(runner)
                self.runners.append(runner)
            if self.queued:
                self.wake()

    def _answer(
        self, runner: Runner, batch: list[Request], started: float, outputs: Outputs
    ) -> None:
        first = batch[0]
        is_joined = len(batch) > 1 or (first.count > 1 and first.layout.batch_key is not None)
        if is_joined and not (isinstance(outputs, list) or has_rows(outputs, rows_of(batch))):
            self.on_rows_mismatch()
            error = ServingError(Cause.ENGINE, "the rows do not match")
            self._retry_or_fail(batch, error, len(batch) > 1)
            return
        if self.on_result:
            self.on_result(runner.label, batch, outputs, started)
        if isinstance(outputs, list):
            for request, own in zip(batch, outputs, strict=True):
                request.finish(own)
        elif len(batch) == 1:
            first.finish(outputs)
        else:
            share_out(outputs, batch)

    def _retry_or_fail(self, batch: list[Request], error: ServingError, was_shared: bool) -> None:
        first = batch[0]
        attempt = next_attempt(first, error, was_shared or first.count > 1, self._may_run_twice)
        if attempt is None or self._is_closed:
            if error.cause is Cause.ENGINE and is_shared(batch):
                error = ServingError(error.cause, f"the engine refused a batch; {WITHHELD}")
            for request in batch:
                self.on_refusal(request, error)
            return
        if self.stats:
            self.stats.retried += sum([request.count for request in batch])
        for request in batch:
            if request.count > 1 and attempt in _RETRIES:
                request.finish(RunApart(error, attempt))
            else:
                self._run_again(request, attempt)

    def _run_again(self, request: Request, attempt: Attempt) -> None:
        if attempt in _RETRIES:
            request.layout = replace(request.layout, batch_key=None)
        if attempt is Attempt.SUSPECT:
            request.attempt = attempt
        elif request.attempt is Attempt.APART:  # Reset, since a retry skips queues' limits.
            request.attempt = Attempt.FIRST
        if request.span:
            request.span.enter_queue()
        self.retries.waiting.append(request)
        self.wake()


BatchingQueue = tuple[Scheduler, BatchLayout]


def _finish(request: Request, error: ServingError) -> None:
    request.finish(error)
