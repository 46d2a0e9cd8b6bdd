"""Runs one instance of a Python model, and starts it again if its process ends."""

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from npu_serving.core.background import in_background
from npu_serving.core.errors import ServingError
from npu_serving.core.request import Attempt, Request
from npu_serving.core.snapshot import Snapshot
from npu_serving.runtime.python_worker import PythonWorker
from npu_serving.runtime.runner import RunDone, RunnerState, WorkerLost
from npu_serving.runtime.supervisor import Supervisor, stopped_on_error


class PythonRunner:
    """Loads one instance of a Python model in a supervised process, and runs its batches."""

    def __init__(
        self,
        model: str,
        device: str,
        record_batch: Callable[[list[Request], float, float], None],
        new_worker: Callable[[], PythonWorker],
        snapshot: Snapshot,
        script: Path,
        *folders: Path,
    ) -> None:
        """`folders` are the version's and the model's."""
        self.label = device
        self.busy_since = math.inf
        self._record_batch = record_batch
        self._snapshot = snapshot
        self._new_worker = new_worker
        self._script = self._originals = (script, *folders)
        self._worker = new_worker()
        self._arguments: dict[str, str] = {}
        timeout = self._worker.run_timeout or 0
        self.supervisor = Supervisor(f"model {model!r}", self._start_again, run_timeout=timeout)
        self._quarantine = self.supervisor.quarantine

    @property
    def state(self) -> RunnerState:
        return self.supervisor.state

    @property
    def fault(self) -> ServingError | None:
        return self.supervisor.fault

    @property
    def is_up(self) -> bool:
        return self.state is RunnerState.UP and self._worker.is_alive

    @property
    def free(self) -> int:
        return self.is_up and not self.busy

    @property
    def busy(self) -> int:
        return self.busy_since < math.inf

    @property
    def is_ready(self) -> bool:
        return self.supervisor.is_ready and self._worker.says_it_is_ready

    @property
    def calls(self) -> set[str]:
        return self._worker.calls

    @property
    def working_since(self) -> float:
        """As `busy_since`, but a wait for the reader of a stream starts it again."""
        return max(self.busy_since, self._worker.held_at)

    async def read_script(self) -> None:
        await self._worker.start()
        await self._worker.command("read", *map(str, self._script))

    async def complete(self, config: str) -> str | None:
        completed: str | None = await self._worker.command("complete", config)
        return completed

    async def initialize(self, arguments: dict[str, str]) -> None:
        self._arguments = arguments
        await self._worker.command("initialize", arguments)
        self.supervisor.adopt(self._worker)

    def run(self, batch: list[Request], done: RunDone) -> None:
        self.busy_since = time.monotonic()
        if self._quarantine.culprits:
            batch = [each for each in batch if self._admits(each)]
        if batch:
            self._worker.execute(batch, partial(self._executed, batch, done))
        else:
            self._executed(batch, done, lost=[])

    async def stop(self) -> None:
        await self.supervisor.stop()
        await self._worker.stop()  # The first may never have come up.

    def _admits(self, request: Request) -> bool:
        refusal = self._quarantine.refusal([request.inputs], _options_of(request))
        if refusal and request.attempt is not Attempt.ONLY:
            request.finish(refusal)
            return False
        return True

    def _executed(self, batch: list[Request], done: RunDone, lost: list[Request]) -> None:
        started, self.busy_since = self.busy_since, math.inf
        if lost:
            fault, first = self._worker.ended.result(), batch[0]
            if len(batch) == 1 and first.attempt is not Attempt.ONLY:
                self._quarantine.blame(first.inputs, self._worker.pid, fault, _options_of(first))
            done(WorkerLost(fault, lost, was_shared=len(batch) > 1))
            return
        if self._quarantine.culprits and self._worker.is_alive:
            for request in batch:
                self._quarantine.release([request.inputs], _options_of(request))
        self._record_batch(batch, started, time.monotonic() - started)
        done(None)

    async def _start_again(self) -> PythonWorker:
        async with stopped_on_error(self._new_worker()) as self._worker:
            if await in_background(lambda: self._snapshot.changed):
                await in_background(self._move_to_snapshot)
            await self.read_script()
            await self._worker.command("initialize", self._arguments)
        return self._worker

    def _move_to_snapshot(self) -> None:
        """A model runs from its own folder only while that holds the files that were loaded."""
        self._snapshot.check()
        self._script = tuple(map(self._snapshot.path_of, self._originals))
        self._arguments = {**self._arguments, "model_repository": str(self._script[-1])}


def _options_of(request: Request) -> str:
    return repr((request.options.outputs, request.options.parameters))
