"""Keeps a worker running: restarts one that fails, with exponential back-off."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Generic, Protocol, TypeVar

from npu_serving.core.backoff import RESTART_SECONDS, growing_delays
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.shortages import cannot
from npu_serving.runtime.quarantine import Quarantine
from npu_serving.runtime.runner import RunnerState, as_serving_error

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
        """Returns False, to back off, if a restarted worker failed soon and without serving."""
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
