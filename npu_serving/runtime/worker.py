"""A worker process that runs a backend's instances on one device."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np

from npu_serving.backends.interface import Build
from npu_serving.core.bounds import BOUNDS
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.offload import is_slow_to_encode
from npu_serving.core.request import BatchOutcome
from npu_serving.core.shortages import cannot
from npu_serving.core.tensors import Tensors
from npu_serving.runtime.arena import Contents, Copy
from npu_serving.runtime.channel import Channel
from npu_serving.runtime.child import WorkerProcess
from npu_serving.runtime.memory import RUN_LIMITS
from npu_serving.runtime.runner import Done, Loaded
from npu_serving.runtime.watchdog import RunWatchdog

_MAIN = "npu_serving.runtime.worker_main"
_LOAD_SECONDS = 900


class Worker(WorkerProcess):
    def __init__(self, build: Build, device: Device, instances: int, run_timeout: float) -> None:
        super().__init__(f"the worker on {device}")
        self._build = build
        self._device = device
        self._run_timeout = run_timeout
        with ExitStack() as half_made:
            self._channels = [
                half_made.enter_context(closing(Channel(self._end))) for _ in range(instances)
            ]
            half_made.pop_all()
        self.idle: list[Channel] = []

    async def load(self) -> Loaded:
        groups = [channel.worker_descriptors for channel in self._channels]
        self._spawn(_MAIN, groups, self._build.environment, [self._device])
        for channel in self._channels:
            await channel.connect()
        watchdog = self._watch(_LOAD_SECONDS, "loading")
        try:
            loaded = [await self._open(channel) for channel in self._channels]
        finally:
            watchdog.cancel()
        self.idle = list(self._channels)
        return loaded[0]

    async def _open(self, channel: Channel) -> Loaded:
        answer: asyncio.Future[Loaded | ServingError] = self._loop.create_future()
        limits = RUN_LIMITS.memory, BOUNDS.max_body_size
        channel.ask((self._build.open, self._device, *limits), answer.set_result)
        either: list[asyncio.Future[Any]] = [answer, self.ended]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        result = answer.result() if answer.done() else self.ended.result()
        if isinstance(result, Loaded):
            return result
        if result.cause is Cause.CRASH:
            raise ServingError(Cause.CRASH, f"{result} while it loaded the model")
        raise result

    def run(
        self, channel: Channel, parts: Sequence[Tensors], done: Done, wanted: Collection[str] = ()
    ) -> None:
        if self.ended.done():
            done(self.ended.result())
            return
        copies: list[Copy] = []
        try:
            contents = channel.inputs.write(parts, later=copies)
        except OSError as error:
            done(cannot("share the inputs with the worker", error))
            return
        watchdog = self._watch_run(self._run_timeout)
        rows = [len(next(iter(part.values()))) for part in parts] if len(parts) > 1 else []
        order = contents, rows, wanted, channel.outputs.first_free
        deliver = partial(_deliver, channel, watchdog, done)
        pickled = {name: each for name, each in contents.items() if isinstance(each, np.ndarray)}
        if copies or (pickled and is_slow_to_encode(pickled, "V")):
            channel.ask_at_length(order, deliver, copies)
        else:
            channel.ask(order, deliver)

    def _hang_up(self) -> None:
        for channel in self._channels:
            channel.hang_up()

    def _fail_open_runs(self, reason: ServingError) -> None:
        for channel in self._channels:
            channel.answer(reason)
            channel.close()


def _deliver(
    channel: Channel,
    watchdog: RunWatchdog,
    done: Done,
    answer: Contents | list[Contents] | ServingError,
) -> None:
    watchdog.cancel()
    outcome: BatchOutcome
    try:
        if isinstance(answer, list):
            outcome = [channel.outputs.keep(each) for each in answer]
        else:
            outcome = answer if isinstance(answer, ServingError) else channel.outputs.keep(answer)
    except OSError as error:
        outcome = cannot("take the outputs from the worker", error)
    channel.trim_when_due()
    done(outcome)
