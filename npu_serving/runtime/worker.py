"""Runs a backend's instances on one device, in a worker process."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial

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
from npu_serving.runtime.channel import ArenaChannel
from npu_serving.runtime.memory import RUN_LIMITS
from npu_serving.runtime.runner import Done, Loaded
from npu_serving.runtime.watchdog import RunWatchdog
from npu_serving.runtime.worker_process import WorkerProcess

_MAIN = "npu_serving.runtime.worker_main"
_LOAD_SECONDS = 900


class Worker(WorkerProcess):
    """Talks to one engine worker, which has a channel for each instance."""

    def __init__(self, build: Build, device: Device, instances: int, run_timeout: float) -> None:
        super().__init__(f"the worker on {device}")
        self._build = build
        self._device = device
        self._run_timeout = run_timeout
        self._instances = instances
        self._arenas = ExitStack()
        self.idle: list[ArenaChannel] = []

    async def load(self) -> Loaded:
        channels = []
        for _ in range(self._instances):
            channels.append(ArenaChannel(self._end))
            self._arenas.callback(channels[-1].close_arenas)
        await self._spawn(_MAIN, channels, self._build.environment, [self._device])
        command = self._build.open, self._device, RUN_LIMITS.memory, BOUNDS.max_body_size
        timer = self._watch(_LOAD_SECONDS, "loading")
        try:
            loaded: list[Loaded] = [await self._ask(channel, command) for channel in channels]
        except ServingError as error:
            if error.cause is Cause.CRASH:
                raise ServingError(Cause.CRASH, f"{error} while it loaded the model") from None
            raise
        finally:
            timer.cancel()
        self._watchdogs = {channel: self._new_watchdog(self._run_timeout) for channel in channels}
        self.idle = list(channels)
        return loaded[0]

    def run(
        self,
        channel: ArenaChannel,
        parts: Sequence[Tensors],
        done: Done,
        wanted: Collection[str] = (),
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
        watchdog = self._watchdogs[channel]
        watchdog.start()
        rows = [len(next(iter(part.values()))) for part in parts] if len(parts) > 1 else []
        command = contents, rows, wanted, channel.outputs.first_free
        deliver = partial(_deliver, channel, watchdog, done)
        pickled = {name: each for name, each in contents.items() if isinstance(each, np.ndarray)}
        if copies or (pickled and is_slow_to_encode(pickled, "V")):
            channel.ask_in_background(command, deliver, copies)
        else:
            channel.ask(command, deliver)

    def _fail_open_runs(self, reason: ServingError) -> None:
        super()._fail_open_runs(reason)
        self._arenas.close()


def _deliver(
    channel: ArenaChannel,
    watchdog: RunWatchdog,
    done: Done,
    answer: Contents | list[Contents] | ServingError,
) -> None:
    watchdog.stop()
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
