"""Runs models that cannot crash, hang or grow large in threads of the server."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np

from npu_serving.backends.interface import Build, Instance
from npu_serving.core.background import Tasks
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import Outcome
from npu_serving.core.shortages import cannot
from npu_serving.core.tensors import Tensors
from npu_serving.runtime.runner import (
    DeviceRunner,
    Done,
    Loaded,
    ReadableFiles,
    RunnerState,
    as_serving_error,
    run_once,
)
from npu_serving.runtime.worker import Worker

# A trip to a thread and back costs about this much, so quicker batches run on the loop.
_QUICK_SECONDS = 200e-6
# Well above that, so that one run on cold caches does not send the next to a thread again.
_SLOW_SECONDS = 1e-3
_TIMING_RUNS = 8


@dataclass
class _Slot:
    instance: Instance
    thread: ThreadPoolExecutor
    worker: Worker | None = None
    """For the rare run that is too large for the server's process."""


class ThreadRunner(DeviceRunner):
    """Runs a model's instances in threads of the server, or on its loop while they are quick."""

    state = RunnerState.STARTING
    fault = None

    def __init__(
        self,
        build: Build,
        device: Device,
        instances: int,
        run_timeout: float,
        readable_files: ReadableFiles = nullcontext,
    ) -> None:
        self.label = str(device)
        self.errors = 0
        self._build = build
        self._device = device
        self.instances = instances
        self._loop = asyncio.get_running_loop()
        self._slots: list[_Slot] = []
        self._idle: list[_Slot] = []
        # Where shapes depend on values, so does time, and no measurement can be trusted.
        self._may_run_on_loop = device.kind == "cpu" and build.why_not_batch is None
        self._largest_quick_bytes = -1
        self._new_worker = partial(Worker, build, device, 1, run_timeout)
        self._readable_files = readable_files
        self._tasks = Tasks()

    @property
    def free(self) -> int:
        return len(self._idle)

    @property
    def busy(self) -> int:
        return len(self._slots) - len(self._idle)

    @property
    def is_quick(self) -> bool:
        return self._largest_quick_bytes > 0

    async def load(self) -> Loaded:
        for _ in range(self.instances):
            thread = ThreadPoolExecutor(1, f"engine-{self.label}")
            try:
                instance = await self._loop.run_in_executor(thread, self._build.open, self._device)
            except Exception as error:
                thread.shutdown(wait=False)
                raise as_serving_error(error, Cause.UNSUPPORTED) from None
            self._slots.append(_Slot(instance, thread))
        self._idle = list(self._slots)
        self.state = RunnerState.UP
        return Loaded.of(instance)

    async def enter_service(self, known_good: Tensors | None, notify: Callable[[], None]) -> None:
        if known_good is not None and len(self._slots) > 1:
            await asyncio.gather(*(run_once(self.start, known_good) for _ in self._slots))
        # A first run is slow, and a pipeline asks at once whether the model is quick.
        for _ in range(_TIMING_RUNS):
            if known_good is not None and self._may_run_on_loop and not self.is_quick:
                await run_once(self.start, known_good)

    def start(self, parts: Sequence[Tensors], done: Done, wanted: Collection[str] = ()) -> None:
        size = sum([array.nbytes for part in parts for array in part.values()])
        most = self._build.most_rows_in_server
        # Several parts are one batch, for which there is always room.
        if most and not (size if len(parts) > 1 else 0 < _rows(parts[0]) <= most):
            self._tasks.start(self._run_in_worker(self._idle.pop(), _joined(parts), done))
            return
        if size > self._largest_quick_bytes:
            slot = self._idle.pop()
            slot.thread.submit(self._run_in_thread, slot, parts, size, done)
            return
        started = time.thread_time()
        outcome = _run(self._idle[-1].instance, parts)
        if time.thread_time() - started > _SLOW_SECONDS:
            self._largest_quick_bytes = size // 2
        done(outcome)

    def _run_in_thread(self, slot: _Slot, parts: Sequence[Tensors], size: int, done: Done) -> None:
        started = time.thread_time()  # Wall time would count the wait for the GIL.
        outcome = _run(slot.instance, parts)
        was_quick = time.thread_time() - started < _QUICK_SECONDS and isinstance(outcome, dict)
        self._loop.call_soon_threadsafe(
            self._finish, slot, size if was_quick else -1, outcome, done
        )

    async def _run_in_worker(self, slot: _Slot, inputs: Tensors, done: Done) -> None:
        try:
            if not (slot.worker and slot.worker.is_alive):
                async with self._readable_files():
                    slot.worker = self._new_worker()
                    await slot.worker.load()
            outcome = await run_once(partial(slot.worker.run, slot.worker.idle[0]), inputs)
        except (OSError, ServingError) as error:
            outcome = cannot("start a worker", error) if isinstance(error, OSError) else error
            if slot.worker:
                await slot.worker.stop()
        self._finish(slot, -1, outcome, done)

    def _finish(self, slot: _Slot, quick_bytes: int, outcome: Outcome, done: Done) -> None:
        self._idle.append(slot)
        if self._may_run_on_loop:
            self._largest_quick_bytes = max(self._largest_quick_bytes, quick_bytes)
        done(outcome)

    async def stop(self) -> None:
        slots, self._slots, self._idle = self._slots, [], []
        for slot in slots:
            if slot.worker:
                await slot.worker.stop()
            await self._loop.run_in_executor(slot.thread, slot.instance.close)
            slot.thread.shutdown(wait=False)


def _rows(inputs: Tensors) -> int:
    """Inputs whose first axes differ may be broadcast against each other."""
    return math.prod({len(array) for array in inputs.values() if array.ndim})


def _joined(parts: Sequence[Tensors]) -> Tensors:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _run(instance: Instance, parts: Sequence[Tensors]) -> Outcome:
    try:
        return instance.run(_joined(parts))
    except Exception as error:
        return as_serving_error(error, Cause.ENGINE)
