"""Feeds a model's runners from one queue, so that a slow device simply gets less work."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Protocol

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import ALONE, BatchOutcome, Request, wanted_by
from npu_serving.core.tensors import Tensors
from npu_serving.scheduling.batcher import Batcher, QueueDelay, is_wanted
from npu_serving.scheduling.retries import prepare_retry
from npu_serving.scheduling.rows import has_rows, share_out
from npu_serving.scheduling.stats import ModelStats

SWEEP_SECONDS = 0.1
TIMER_SLACK_SECONDS = 0.001  # uvloop's timers round to this, and so can fire early.


class Clock(Protocol):
    def now(self) -> float: ...
    def soon(self, callback: Callable[[], None]) -> object: ...
    def later(self, delay: float, callback: Callable[[], None]) -> object: ...


class Runner(Protocol):
    """The little that a queue needs to know of what it feeds."""

    label: str

    @property
    def free(self) -> int: ...
    @property
    def busy(self) -> int: ...
    def start(
        self,
        parts: Sequence[Tensors],
        done: Callable[[BatchOutcome], None],
        wanted: Collection[str],
    ) -> None: ...


class Dispatcher:
    def __init__(
        self, name: str, capacity: int, clock: Clock, stats: ModelStats, kind: str = "model"
    ) -> None:
        self.queue = Batcher(capacity)
        self.runners: Sequence[Runner] = ()
        self.linger: QueueDelay | None = None
        self.on_rows_mismatch: Callable[[], None] = lambda: None
        self.on_failure: Callable[[str, Sequence[Request], ServingError], None] | None = None
        """Told of each batch that fails, with its runner's label, before any retry."""
        self.on_refusal: Callable[[Request, ServingError], None] = _finish
        """Given each request that has failed for good."""
        self.on_sample: Callable[[Sequence[Request], Tensors | list[Tensors]], None] | None = None
        """Shown each batch that succeeds, while an audit wants samples."""
        self._subject = f"{kind} {name!r}"
        self._clock = clock
        self._stats = stats
        self._reserved: set[Runner] = set()
        self._wake_is_due = False
        self._sweep_is_due = False
        self._lingers_until = 0.0

    @property
    def would_start_at_once(self) -> bool:
        is_waiting = self.queue or self.linger
        return not is_waiting and any(r.free and r not in self._reserved for r in self.runners)

    def submit(self, request: Request) -> None:
        if self.linger:
            request.queued_at = self._clock.now()
        if request.is_resent:
            request.is_resent, request.layout = False, ALONE
            self._run_again([request])
            return
        if self.queue.add(request):
            self._feed_runners() if request.convoy else self.wake()
            return
        message = (
            f"{self._subject} is overloaded: {self.queue.capacity} requests are already "
            "waiting (--max_queue_size); try again later"
        )
        request.finish(ServingError(Cause.OVERLOADED, message))

    def wake(self) -> None:
        """Waits for the end of the loop's turn, so that requests read together run together."""
        if not self._wake_is_due:
            self._wake_is_due = True
            self._clock.soon(self._feed_runners)

    def _feed_runners(self) -> None:
        self._wake_is_due = False
        while self.queue and (runner := self._runner_for(self.queue.oldest)):
            now = self._clock.now()
            if self.linger and self._lingers(self.linger, now):
                break
            batch = self._still_wanted(self.queue.take(), now)
            if not batch:
                continue
            if batch[0].suspect:
                self._reserved.add(runner)
            done = partial(self._ran, runner, batch, now)
            runner.start([each.inputs for each in batch], done, wanted_by(batch))
        if self.queue and not self._sweep_is_due:
            self._sweep_is_due = True
            self._clock.later(SWEEP_SECONDS, self._sweep)

    def _lingers(self, linger: QueueDelay, now: float) -> bool:
        due = linger.due_at(self.queue)
        if now < due != self._lingers_until:
            self._lingers_until = due
            self._clock.later(due - now + TIMER_SLACK_SECONDS, self.wake)
        return now < due

    def _still_wanted(self, requests: list[Request], now: float) -> list[Request]:
        wanted = []
        for request in requests:
            if is_wanted(request, now):
                wanted.append(request)
            else:
                self._drop(request)
        return wanted

    def _runner_for(self, request: Request) -> Runner | None:
        best = None
        for runner in self.runners:
            if (
                runner.free
                and runner not in self._reserved
                and (not best or runner.busy < best.busy)
            ):
                best = runner
        return None if best and request.suspect and best.busy else best

    def _ran(
        self, runner: Runner, batch: list[Request], started: float, outcome: BatchOutcome
    ) -> None:
        self._reserved.discard(runner)
        if self.queue:
            self.wake()
        if isinstance(outcome, ServingError):
            if self.on_failure:
                self.on_failure(runner.label, batch, outcome)
            self._retry_or_fail(batch, outcome)
            return
        rows = sum([each.layout.rows for each in batch])
        is_joined = len(batch) > 1 or (batch[0].convoy > 1 and batch[0].layout.kind is not None)
        if is_joined and not (isinstance(outcome, list) or has_rows(outcome, rows)):
            self.on_rows_mismatch()
            self._retry_or_fail(batch, ServingError(Cause.ENGINE, "the rows do not match"))
            return
        self._stats.record_batch(batch, started, self._clock.now() - started, runner.label)
        if self.on_sample:
            self.on_sample(batch, outcome)
        if isinstance(outcome, list):
            for request, outputs in zip(batch, outcome, strict=True):
                request.finish(outputs)
        elif len(batch) == 1:
            batch[0].finish(outcome)
        else:
            share_out(outcome, batch)

    def _retry_or_fail(self, batch: list[Request], error: ServingError) -> None:
        if prepare_retry(batch, error):
            self._run_again(batch)
        else:
            self.on_refusal(batch[0], error)

    def _run_again(self, requests: list[Request]) -> None:
        self._stats.retried += len(requests)
        self.queue.put_back(requests)
        self.wake()

    def _sweep(self) -> None:
        """Deadlines pass, and callers leave, while every runner is busy."""
        self._sweep_is_due = False
        for request in self.queue.remove_unwanted(self._clock.now()):
            self._drop(request)
        self.wake()

    def _drop(self, request: Request) -> None:
        message = f"the request's deadline passed while it waited for {self._subject}"
        request.finish(ServingError(Cause.DEADLINE, message))


def _finish(request: Request, error: ServingError) -> None:
    request.finish(error)
