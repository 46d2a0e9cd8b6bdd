"""Keeps one op worker running: replaces it when it crashes or hangs, and loses no other job."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Callable, Mapping

from npu_serving.core.backoff import RESTART_SECONDS, growing_delays
from npu_serving.core.errors import Cause, ServingError
from npu_serving.pipeline.executor.fork_server import WorkerStarter
from npu_serving.pipeline.executor.op_thread import OpRunner, OpThread
from npu_serving.pipeline.plan import HostPlan, OpNode
from npu_serving.protocols.pipeline.codes import ChannelDataErrcode, PipelineError
from npu_serving.runtime.channel import Channel

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.01
_LAST_WORDS_POLLS = 20


class Workers:
    """Every op worker that is alive, by the token that it greets us with."""

    def __init__(self, nursery: WorkerStarter) -> None:
        self.nursery = nursery
        self.by_token: dict[int, OpWorker] = {}
        self.tokens = itertools.count()

    def greet_lane(self, line: Channel, token: int, index: int) -> None:
        if worker := self.by_token.get(token):
            worker.lanes[index].attach(line)
        else:
            line.abort()

    def greet_complaint(self, line: Channel, token: int, reason: str) -> None:
        if worker := self.by_token.get(token):
            worker.give_up_on(reason)

    def on_end(self, token: int | None, ending: str) -> None:
        for each in list(self.by_token) if token is None else [token]:
            if worker := self.by_token.pop(each, None):
                worker.on_end(ending)


class OpWorker:
    def __init__(self, host: "Host", workers: Workers) -> None:
        self._workers = workers
        self._name = host.name
        self._token = next(workers.tokens)
        self._ending: str | None = None
        self.is_unfit: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.lanes = [
            OpThread(node, host.stations[node], f"{node.name} {host.index}.{at}", self.give_up_on)
            for at, (node, _) in enumerate(host.plan)
        ]
        workers.nursery.start(host.index, self._token)
        workers.by_token[self._token] = self

    async def set_up(self) -> None:
        for lane in asyncio.as_completed([lane.is_set_up for lane in self.lanes]):
            if failure := await lane:
                self._workers.nursery.kill(self._token)
                raise ServingError(Cause.BAD_SETUP, failure.message)
        for each in self.lanes:
            each.enter_service()

    def give_up_on(self, reason: str) -> None:
        for lane in self.lanes:
            lane.withdraw()
        if not self.is_unfit.done():
            self.is_unfit.set_result(reason)

    def on_end(self, ending: str) -> None:
        self._ending = f"the worker of {self._name} {ending}"
        for lane in self.lanes:
            lane.end_set_up(ServingError(Cause.CRASH, f"{self._ending} in init_op"))
        self.give_up_on(self._ending)

    async def retire(self) -> None:
        """It ends once its jobs have, and if it ends sooner they are dealt with."""
        while self._ending is None and any(lane.jobs for lane in self.lanes):
            await asyncio.sleep(_POLL_SECONDS)
        self._workers.nursery.kill(self._token)
        for _ in range(_LAST_WORDS_POLLS):  # An answer may still be on its way.
            if any(lane.jobs and lane.line and not lane.line.gone for lane in self.lanes):
                await asyncio.sleep(_POLL_SECONDS)
        running = [lane for lane in self.lanes if lane.jobs]
        for lane in running:
            message = f"{self._ending} {lane.jobs[0].visit.journey.ids}"
            # Users' code is run twice only where it cannot be told which job was to blame.
            is_culprit = len(running) == 1
            error = PipelineError(ChannelDataErrcode.UNKNOW, message)
            lane.fail(error if is_culprit else ServingError(Cause.CRASH, message))
        for lane in self.lanes:
            if lane.line:
                lane.line.abort()


class Host:
    def __init__(
        self,
        index: int,
        plan: HostPlan,
        stations: Mapping[OpNode, OpRunner],
        on_change: Callable[[], None],
    ) -> None:
        self.index = index
        self.plan = plan
        self.stations = stations
        self.name = ("op " if len(stations) == 1 else "ops ") + ", ".join(
            repr(node.name) for node in stations
        )
        self.restarts = 0
        self.fault: str | None = None
        """Why its worker cannot be replaced."""
        self.ready_until = math.inf
        """It is finite while a new worker is due, whose `init_op` may never return."""
        self._on_change = on_change
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, workers: Workers) -> None:
        first = await self._new_worker(workers)
        self._keep(asyncio.create_task(self._supervise(first, workers)))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _supervise(self, worker: OpWorker, workers: Workers) -> None:
        while True:
            log.warning("%s; a new worker takes over", await worker.is_unfit)
            self.restarts += 1
            self.ready_until = time.monotonic() + RESTART_SECONDS
            self._keep(asyncio.create_task(worker.retire()))
            for delay in growing_delays(0.25, 30):
                try:
                    worker, self.fault = await self._new_worker(workers), None
                    self.ready_until = math.inf
                    break
                except ServingError as error:
                    log.error("%s cannot restart, and will be tried again: %s", self.name, error)
                    self.fault = error.message
                    self._on_change()
                    await asyncio.sleep(delay)

    async def _new_worker(self, workers: Workers) -> OpWorker:
        try:
            worker = OpWorker(self, workers)
        except OSError as error:
            raise ServingError(Cause.UNAVAILABLE, str(error)) from None
        await worker.set_up()
        return worker

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
