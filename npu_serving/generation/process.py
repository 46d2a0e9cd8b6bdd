"""The server's end of a language model's worker."""

import asyncio
from collections.abc import Callable
from typing import Any

from npu_serving.core.errors import ServingError
from npu_serving.generation.loader import LoadPlan
from npu_serving.generation.worker.jobs import Event, GenerationJob
from npu_serving.runtime.channel import Channel
from npu_serving.runtime.child import WorkerProcess

_LOAD_SECONDS = 1800
_AFTER_A_FAULT_SECONDS = 3


class ModelProcess(WorkerProcess):
    def __init__(
        self, landing: LoadPlan, run_timeout: float, on_events: Callable[[list[Event]], None]
    ) -> None:
        super().__init__(f"the worker on {', '.join(landing.device_names)}")
        self.landing = landing
        self.vocabulary = 0
        self.memory: dict[str, int] = {}
        self.fault: asyncio.Future[ServingError] = self._loop.create_future()
        """Set as soon as it can serve no more, which may be before it has ended."""
        self._run_timeout = run_timeout
        self._on_events = on_events
        self._channel = Channel(self._take, self._end)
        self._answered = asyncio.Event()
        self._jobs: set[int] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        self._watchdog: asyncio.TimerHandle | None = None

    async def load(self) -> None:
        landing = self.landing
        await self._spawn(
            "npu_serving.generation.worker.main",
            [self._channel],
            landing.environment,
            landing.devices,
        )
        watchdog = self._watch(_LOAD_SECONDS, "loading")
        try:
            await self._command("load", self.landing.open)
        finally:
            watchdog.cancel()

    async def measure_memory(self) -> dict[str, int]:
        await self._command("memory", None)
        return self.memory

    def add(self, job: GenerationJob) -> None:
        if not self.fault.done():
            self._channel.send(("add", job))
            self._jobs.add(job.key)
            self._idle.clear()
            self._expect_steps(True)

    def remove(self, job: GenerationJob) -> None:
        self._channel.send(("cancel", job.key))
        self._jobs.discard(job.key)
        if not self._jobs:
            self._idle.set()
            self._expect_steps(False)

    async def drain(self) -> None:
        """Until it has no job left, or has failed."""
        await self._idle.wait()

    def _expect_steps(self, are_due: bool, from_now: bool = False) -> None:
        """While there is work, each step must end within the run timeout."""
        if self._watchdog and (from_now or not are_due):
            self._watchdog.cancel()
            self._watchdog = None
        if are_due and not self._watchdog:
            self._watchdog = self._watch(self._run_timeout, "a step (--run_timeout)")

    async def _command(self, verb: str, argument: object) -> None:
        self._answered.clear()
        if not self.fault.done():
            self._channel.send((verb, argument))
            await self._answered.wait()
        if self.fault.done():
            raise self.fault.result()

    def _take(self, message: tuple[Any, ...]) -> None:
        kind, *rest = message
        if kind == "events":
            self._on_events(*rest)
            self._expect_steps(bool(self._jobs), from_now=True)
        elif kind == "trying":
            # Trial steps are timed too, or a hung card would hold a restart for _LOAD_SECONDS.
            self._expect_steps(True, from_now=True)
        elif kind == "failed":
            self._fail_open_runs(*rest)
            self._end(rest[0], patience=_AFTER_A_FAULT_SECONDS)
        elif kind == "loaded":
            self.vocabulary, self.memory = rest
            self._expect_steps(False)
            self._answered.set()
        else:
            [self.memory] = rest
            self._answered.set()

    def _fail_open_runs(self, reason: ServingError) -> None:
        if not self.fault.done():
            self.fault.set_result(reason)
        self._expect_steps(False)
        self._idle.set()
        self._answered.set()
