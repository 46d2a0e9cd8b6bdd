"""Keeps a worker on one device: takes it out at a fault, and brings it back once proved well."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from functools import partial

from npu_serving.backends.interface import Build
from npu_serving.core.backoff import growing_delays
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import BatchOutcome
from npu_serving.core.shortages import cannot
from npu_serving.core.tensors import Tensors
from npu_serving.runtime.channel import ArenaChannel
from npu_serving.runtime.quarantine import Quarantine
from npu_serving.runtime.runner import (
    ERRORS_BY_DEVICE,
    Done,
    FilesAtHand,
    Loaded,
    RunnerState,
    run_once,
)
from npu_serving.runtime.worker import Worker

log = logging.getLogger(__name__)


class SupervisedRunner:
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
        self._files_at_hand = files_at_hand
        self.state = RunnerState.STARTING
        self.fault: str | None = None
        self.errors = 0
        self.busy = 0
        self._new_worker = partial(Worker, build, device, instances, run_timeout)
        self._worker: Worker | None = None
        self._known_good: Tensors | None = None
        self._notify: Callable[[], None] = lambda: None
        self._supervising: asyncio.Task[None] | None = None
        self._is_trusted = True
        """Its next restart need not wait."""
        self._is_on_cpu = device.kind == "cpu"
        self._quarantine = Quarantine(run_timeout)

    @property
    def free(self) -> int:
        worker = self._worker
        return (
            len(worker.idle) if worker and worker.is_alive and self.state is RunnerState.UP else 0
        )

    async def load(self) -> Loaded:
        try:
            loaded = await self._replace_worker()
        except ServingError as error:
            self._mark(RunnerState.DOWN, error)
            raise
        self.state = RunnerState.UP
        return loaded

    async def enter_service(self, known_good: Tensors | None, notify: Callable[[], None]) -> None:
        self._known_good = known_good
        if self.state is RunnerState.UP:
            try:
                await self._prove_well()
            except ServingError as error:
                self._mark(RunnerState.DOWN, error)
        self._notify = notify
        ERRORS_BY_DEVICE[self.label] += self.errors
        self._supervising = asyncio.create_task(self._supervise())

    async def stop(self) -> None:
        if self._supervising:
            self._supervising.cancel()
        if self._worker:
            await self._worker.stop()

    def start(self, parts: Sequence[Tensors], done: Done, wanted: Collection[str] = ()) -> None:
        if self._quarantine.culprits and (refusal := self._quarantine.refusal(parts)):
            done(refusal)
            return
        worker = self._worker
        assert worker is not None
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
            self._is_trusted = True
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
        if fault.cause is Cause.CRASH and self._supervising:
            # On a device that was seen to work, an input is the likelier culprit, and other
            # callers must not be made to wait for that.
            self._is_trusted |= self._is_on_cpu or self._known_good is not None
            if len(parts) == 1:
                self._quarantine.blame(parts[0], worker.pid, fault)

    def _release(
        self, worker: Worker, channel: ArenaChannel, done: Done, outcome: BatchOutcome
    ) -> None:
        self.busy -= 1
        worker.idle.append(channel)
        done(outcome)

    async def _supervise(self) -> None:
        delays = growing_delays(0.25, 30)
        while True:
            if self.state is RunnerState.UP and self._worker:
                fault = await asyncio.shield(self._worker.ended)
                log.warning("%s is out of service, and its worker restarts: %s", self.label, fault)
                self._mark(RunnerState.STARTING, fault)
                if self._is_trusted:
                    delays = growing_delays(0.25, 30)
            if self.state is RunnerState.DOWN or not self._is_trusted:
                await asyncio.sleep(next(delays))
            await self._try_to_return()

    async def _try_to_return(self) -> None:
        self._is_trusted = False
        try:
            await self._replace_worker()
            await self._prove_well()
        except ServingError as error:
            if self.state is not RunnerState.DOWN:
                log.warning(
                    "%s stays out of service, and will be tried again: %s", self.label, error
                )
            self._mark(RunnerState.DOWN, error)
        else:
            log.info("%s is back in service", self.label)
            self._mark(RunnerState.UP, None)

    async def _replace_worker(self) -> Loaded:
        try:
            async with self._files_at_hand():
                self._worker = self._new_worker()
                return await self._worker.load()
        except (OSError, ServingError) as error:
            if self._worker:
                await self._worker.stop()
            if isinstance(error, ServingError):
                raise
            raise cannot("start a worker", error) from None

    async def _prove_well(self) -> None:
        worker = self._worker
        if worker is None or self._known_good is None:
            return
        for channel in list(worker.idle):
            outcome = await run_once(partial(worker.run, channel), self._known_good)
            if isinstance(outcome, ServingError):
                await worker.stop()
                raise outcome

    def _mark(self, state: RunnerState, fault: ServingError | None) -> None:
        self.state = state
        self.fault = fault.message if fault else None
        if fault:
            self._count_error()
        self._notify()

    def _count_error(self) -> None:
        self.errors += 1
        if self._supervising:  # A load that is given up may say more of the model than the device.
            ERRORS_BY_DEVICE[self.label] += 1
