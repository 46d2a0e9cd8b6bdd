"""Keeps a worker running: replaces one that fails, at growing intervals if its successors do."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Generic, Protocol, TypeVar

from npu_serving.backends.interface import Build
from npu_serving.core.backoff import RESTART_SECONDS, growing_delays
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import BatchOutcome
from npu_serving.core.shortages import cannot
from npu_serving.core.tensors import Tensors
from npu_serving.runtime.channel import ArenaChannel
from npu_serving.runtime.quarantine import Quarantine
from npu_serving.runtime.runner import (
    ERRORS_BY_DEVICE,
    DeviceRunner,
    Done,
    FilesAtHand,
    Loaded,
    RunnerState,
    as_serving_error,
    run_once,
)
from npu_serving.runtime.worker import Worker

log = logging.getLogger(__name__)

_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30
_STEADY_SECONDS = 30


class Supervised(Protocol):
    """What a supervisor needs to know of a worker."""

    failed: asyncio.Future[ServingError]
    """Set to the reason as soon as it can serve no more."""

    @property
    def has_worked(self) -> bool:
        """It was seen to work, so a request is the likely cause of its end."""

    async def stop(self) -> None: ...


_Worker = TypeVar("_Worker", bound=Supervised)


class Supervisor(Generic[_Worker]):
    """Keeps one worker running, and holds what outlasts it: state, restart count and quarantine."""

    worker: _Worker
    """The latest that came up."""

    def __init__(
        self,
        subject: str,
        start: Callable[[], Awaitable[_Worker]],
        check: Callable[[_Worker], Awaitable[None]] | None = None,
        run_timeout: float = 0,
    ) -> None:
        """`start` gives a new worker, and `check` tries it before it serves. Either may raise."""
        self.state = RunnerState.STARTING
        self.fault: ServingError | None = None
        """Why it is not up."""
        self.restarts = 0
        self.quarantine = Quarantine(run_timeout)
        self.on_change: Callable[[], None] = lambda: None
        """Called when a worker fails, when a restart fails, and when a new worker is up."""
        self._subject, self._start, self._check = subject, start, check
        self._changed_at = math.inf
        self._task: asyncio.Task[None] | None = None

    @property
    def is_ready(self) -> bool:
        """A restart is worth waiting for, though not for long: a user's set-up may never return."""
        if self.state is RunnerState.STARTING:
            return time.monotonic() < self._changed_at + RESTART_SECONDS
        return self.state is RunnerState.UP

    async def load(self) -> None:
        """Starts the first worker, or raises ServingError. `watch` may follow either way."""
        try:
            self.worker = await self._new_worker()
        except ServingError as error:
            self._mark(RunnerState.DOWN, error)
            raise
        self.state = RunnerState.UP

    async def watch(self) -> None:
        """Checks the first worker, and from then on replaces each that fails."""
        if self.state is RunnerState.UP:
            try:
                await self._checked(self.worker)
            except ServingError as error:
                self._mark(RunnerState.DOWN, error)
        self._task = asyncio.create_task(self._supervise())

    def adopt(self, worker: _Worker) -> None:
        """Watches a worker that the caller started. Any earlier one is the caller's to stop."""
        if self._task:
            self._task.cancel()
        self.worker, self._task = worker, asyncio.create_task(self._supervise())
        self._mark(RunnerState.UP, None)

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        if hasattr(self, "worker"):
            await self.worker.stop()

    async def _supervise(self) -> None:
        delays = growing_delays(_FIRST_DELAY, _LONGEST_DELAY)
        while True:
            if self.state is RunnerState.UP and await self._wait_for_failure():
                delays = growing_delays(_FIRST_DELAY, _LONGEST_DELAY)
            else:
                await asyncio.sleep(next(delays))
            await self._restart()

    async def _wait_for_failure(self) -> bool:
        """Returns whether to restart at once. A worker that ends by itself might do so again."""
        steady_at = time.monotonic() + _STEADY_SECONDS
        fault = await asyncio.shield(self.worker.failed)
        log.warning("%s is out of service, and its worker restarts: %s", self._subject, fault)
        self.restarts += 1
        self._mark(RunnerState.STARTING, fault)
        return self.restarts == 1 or self.worker.has_worked or time.monotonic() > steady_at

    async def _restart(self) -> None:
        try:
            self.worker = await self._checked(await self._new_worker())
        except ServingError as error:
            if self.state is not RunnerState.DOWN:
                message = "%s stays out of service, and will be tried again: %s"
                log.warning(message, self._subject, error)
            self._mark(RunnerState.DOWN, error)
        else:
            log.info("%s is back in service", self._subject)
            self._mark(RunnerState.UP, None)

    async def _new_worker(self) -> _Worker:
        try:
            return await self._start()
        except OSError as error:
            raise cannot("start a worker", error) from None
        except Exception as error:
            raise as_serving_error(error, Cause.UNSUPPORTED) from None

    async def _checked(self, worker: _Worker) -> _Worker:
        if self._check:
            async with stopped_on_error(worker):
                await self._check(worker)
        return worker

    def _mark(self, state: RunnerState, fault: ServingError | None) -> None:
        self.state, self.fault, self._changed_at = state, fault, time.monotonic()
        self.on_change()


@asynccontextmanager
async def stopped_on_error(worker: _Worker) -> AsyncIterator[_Worker]:
    """Stops a worker whose start fails or is cancelled."""
    try:
        yield worker
    except BaseException:
        await worker.stop()
        raise


class SupervisedRunner(DeviceRunner):
    """Runs batches in a supervised worker on one device, and tells a bad input from a bad card."""

    busy = 0

    def __init__(
        self,
        build: Build,
        device: Device,
        instances: int,
        run_timeout: float,
        files_at_hand: FilesAtHand = nullcontext,
    ) -> None:
        self.label = str(device)
        self.instances = instances
        self.errors = 0
        self._files_at_hand = files_at_hand
        self._new_worker = partial(Worker, build, device, instances, run_timeout)
        self._known_good: Tensors | None = None
        self._notify: Callable[[], None] | None = None
        """Set once it is in service."""
        self._is_on_cpu = device.kind == "cpu"
        self._supervisor = Supervisor(self.label, self._start_worker, self._check, run_timeout)
        self._supervisor.on_change = self._changed
        self._quarantine = self._supervisor.quarantine

    @property
    def state(self) -> RunnerState:
        return self._supervisor.state

    @property
    def fault(self) -> str | None:
        return self._supervisor.fault.message if self._supervisor.fault else None

    @property
    def free(self) -> int:
        supervisor = self._supervisor
        is_up = supervisor.state is RunnerState.UP and supervisor.worker.is_alive
        return len(supervisor.worker.idle) if is_up else 0

    async def load(self) -> Loaded:
        await self._supervisor.load()
        return self._loaded

    async def enter_service(self, known_good: Tensors | None, notify: Callable[[], None]) -> None:
        self._known_good = known_good
        await self._supervisor.watch()
        self._notify = notify
        ERRORS_BY_DEVICE[self.label] += self.errors

    async def stop(self) -> None:
        await self._supervisor.stop()

    def start(self, parts: Sequence[Tensors], done: Done, wanted: Collection[str] = ()) -> None:
        if self._quarantine.culprits and (refusal := self._quarantine.refusal(parts)):
            done(refusal)
            return
        worker = self._supervisor.worker
        channel = worker.idle.pop(0)
        self.busy += 1
        worker.run(channel, parts, partial(self._ran, worker, channel, parts, done), wanted)

    def _ran(
        self,
        worker: Worker,
        channel: ArenaChannel,
        parts: Sequence[Tensors],
        done: Done,
        outcome: BatchOutcome,
    ) -> None:
        if not isinstance(outcome, ServingError):
            worker.has_worked = True
            if self._quarantine.culprits:
                self._quarantine.pardon(parts)
        elif outcome.cause is Cause.CRASH and worker.is_alive and self._known_good:
            # A bad token id faults a kernel just as a bad card does. A good input tells which.
            self._count_error()
            log.warning("a run on %s failed: %s", self.label, outcome)
            judge = partial(self._judge, worker, channel, parts, done, outcome)
            worker.run(channel, [self._known_good], judge)
            return
        elif outcome.cause in (Cause.CRASH, Cause.DEVICE):
            self._lose(worker, parts, outcome)
        self._release(worker, channel, done, outcome)

    def _judge(
        self,
        worker: Worker,
        channel: ArenaChannel,
        parts: Sequence[Tensors],
        done: Done,
        fault: ServingError,
        check: BatchOutcome,
    ) -> None:
        if isinstance(check, ServingError):
            self._lose(worker, parts, fault)
        self._release(worker, channel, done, fault)

    def _lose(self, worker: Worker, parts: Sequence[Tensors], fault: ServingError) -> None:
        worker.kill(fault)
        if fault.cause is Cause.CRASH and self._notify:
            # On a device that was seen to work, an input is the likelier culprit, and other
            # callers must not be made to wait for that.
            worker.has_worked |= self._is_on_cpu or self._known_good is not None
            if len(parts) == 1:
                self._quarantine.blame(parts[0], worker.pid, fault)

    def _release(
        self, worker: Worker, channel: ArenaChannel, done: Done, outcome: BatchOutcome
    ) -> None:
        self.busy -= 1
        worker.idle.append(channel)
        done(outcome)

    async def _start_worker(self) -> Worker:
        async with stopped_on_error(self._new_worker()) as worker, self._files_at_hand():
            self._loaded = await worker.load()
        return worker

    async def _check(self, worker: Worker) -> None:
        if self._known_good is not None:
            for channel in list(worker.idle):
                outcome = await run_once(partial(worker.run, channel), self._known_good)
                if isinstance(outcome, ServingError):
                    raise outcome

    def _changed(self) -> None:
        if self._supervisor.fault:
            self._count_error()
        if self._notify:
            self._notify()

    def _count_error(self) -> None:
        self.errors += 1
        if self._notify:  # A load that is given up may say more of the model than the device.
            ERRORS_BY_DEVICE[self.label] += 1
