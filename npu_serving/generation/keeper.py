"""Keeps a language model in a worker, on the best kind of device that takes it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from npu_serving.core.background import Tasks, in_background
from npu_serving.core.backoff import growing_delays
from npu_serving.core.children import Interrupted
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, NoRoom, ServingError
from npu_serving.generation.loader import DecoderLoader, LoadPlan
from npu_serving.generation.options import LanguagePlan
from npu_serving.generation.process import ModelProcess
from npu_serving.generation.worker.jobs import Event
from npu_serving.runtime.runner import as_serving_error

log = logging.getLogger(__name__)

_OF_ONE_DEVICE = (Cause.DEVICE, Cause.CRASH, Cause.UNAVAILABLE)
"""Causes that another device may not share."""


class Keeper:
    def __init__(
        self,
        plan: LanguagePlan,
        lander: DecoderLoader,
        on_events: Callable[[list[Event]], None],
        on_change: Callable[[ServingError | None], None],
    ) -> None:
        """`on_change` gets the fault that ended a worker, or None once there is a new one."""
        self.fallback: str | None = None
        self.fault: ServingError | None = None
        """Why it has not come back."""
        self.errors = 0
        self.process: ModelProcess
        self.is_up = False
        self._plan, self._lander = plan, lander
        self._on_events, self._on_change = on_events, on_change
        self._processes: set[ModelProcess] = set()
        self._failed_at: dict[str, float] = {}
        self._tasks = Tasks()

    async def start(self) -> None:
        await self._land(self._lander.kinds)
        self._tasks.start(self._supervise())

    async def stop(self) -> None:
        self.is_up = False
        await self._tasks.cancel()
        await asyncio.gather(*(each.stop() for each in self._processes))

    @property
    def _kind(self) -> str:
        return self.process.landing.devices[0].kind

    async def _land(self, kinds: Sequence[str]) -> None:
        name, lacked_room = self._plan.name, False
        reasons = [self.fallback] if self.fallback and kinds[0] != self._lander.wanted else []
        for kind in kinds:
            try:
                process = await self._on_any(kind, self._land_on)
            except ServingError as error:
                # Flags that have worked are no mistake: a card that they need has gone.
                is_mistake = error.cause is Cause.BAD_SETUP and not self.errors
                if is_mistake or isinstance(error, Interrupted):
                    raise
                reasons.append(f"{kind.upper()}: {error}")
                lacked_room |= isinstance(error, NoRoom)
                continue
            self._serve_from(process, "; ".join(reasons) or None)
            return
        hint = "" if self._plan.placement.fallback else " (--no_fallback is set)"
        message = f"cannot serve model {name!r}{hint}: {'; '.join(reasons)}"
        raise (NoRoom if lacked_room else ServingError)(Cause.BAD_SETUP, message)

    def _serve_from(self, process: ModelProcess, fallback: str | None) -> None:
        self.process, self.fallback, self.fault, self.is_up = process, fallback, None, True
        name, landing = self._plan.name, process.landing
        if fallback:
            log.warning(
                "model %r falls back from the %s to the %s (--no_fallback makes this an error). %s",
                *(name, self._lander.wanted.upper(), self._kind.upper(), fallback),
            )
        devices = ", ".join(landing.device_names)
        log.info(
            "model %r runs on %s (%s), with a context of %d",
            *(name, devices, landing.precision, landing.context),
        )

    async def _on_any(
        self, kind: str, load: Callable[[str, list[Device]], Awaitable[ModelProcess]]
    ) -> ModelProcess:
        *others, last = await in_background(self._lander.choices, kind, dict(self._failed_at))
        for devices in others:
            try:
                return await load(kind, devices)
            except ServingError as error:
                if error.cause not in _OF_ONE_DEVICE or isinstance(error, Interrupted):
                    raise
                names = ", ".join(map(str, devices))
                log.warning("model %r does not load on %s: %s", self._plan.name, names, error)
        return await load(kind, last)

    async def _land_on(self, kind: str, devices: list[Device]) -> ModelProcess:
        make_room, is_rebuilt = self._plan.make_room, False
        while True:
            landing = None
            try:
                landing = await in_background(self._lander.land, kind, devices)
                return await self._load(landing)
            except NoRoom as error:
                if make_room and await make_room(devices):
                    continue
                if landing and landing.explain_no_room:
                    raise NoRoom(
                        error.cause, f"{error}; {await in_background(landing.explain_no_room)}"
                    ) from None
                raise
            except ServingError as error:
                if (
                    is_rebuilt
                    or error.cause is not Cause.UNSUPPORTED
                    or not (landing and landing.discard)
                ):
                    raise
                log.warning("model %r is built afresh: %s", self._plan.name, error)
                is_rebuilt = True
                await in_background(landing.discard)
            except Exception as error:
                raise as_serving_error(error, Cause.UNSUPPORTED) from None

    async def _load(self, landing: LoadPlan) -> ModelProcess:
        process = ModelProcess(landing, self._plan.queue.run_timeout, self._on_events)
        self._processes.add(process)
        process.ended.add_done_callback(lambda _: self._processes.discard(process))
        try:
            await process.load()
        except ServingError:
            await process.stop()
            raise
        except asyncio.CancelledError:
            self._tasks.start(process.stop())
            raise
        return process

    async def _supervise(self) -> None:
        kinds, home, fallback = self._lander.kinds, self._kind, self.fallback
        while True:
            rank = kinds.index(self._kind)
            if rank <= kinds.index(home):
                home, fallback = self._kind, self.fallback
                await self._restart(await asyncio.shield(self.process.fault), kinds)
            elif back := await self._wait_for(home):
                self._tasks.start(self._retire(self.process))
                self._serve_from(back, fallback)
                self._on_change(None)
            else:
                await self._restart(self.process.fault.result(), kinds[rank:])

    async def _restart(self, fault: ServingError, kinds: Sequence[str]) -> None:
        log.warning(
            "model %r is out of service, and its worker restarts: %s", self._plan.name, fault
        )
        self.is_up, self.errors = False, self.errors + 1
        self._failed_at |= dict.fromkeys(self.process.landing.device_names, time.monotonic())
        self._on_change(fault)
        await self.process.stop()
        for delay in growing_delays(0.25, 30):
            try:
                await self._land(kinds)
                break
            except ServingError as error:
                self.fault = ServingError(Cause.UNAVAILABLE, error.message)
                self._on_change(self.fault)
                kinds = self._lander.kinds
                await asyncio.sleep(delay)
        self._on_change(None)

    async def _wait_for(self, kind: str) -> ModelProcess | None:
        """None if the fallback's own worker fails first."""
        trying = self._tasks.start(self._keep_trying(kind))
        either: list[asyncio.Future[Any]] = [trying, self.process.fault]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return None if trying.cancel() else trying.result()

    async def _keep_trying(self, kind: str) -> ModelProcess:
        """It evicts no other model, since this one is served meanwhile."""

        async def load(kind: str, devices: list[Device]) -> ModelProcess:
            return await self._load(await in_background(self._lander.land, kind, devices))

        delays = growing_delays(1, 30)
        while True:
            await asyncio.sleep(next(delays))
            try:
                return await self._on_any(kind, load)
            except Exception as error:
                why = as_serving_error(error, Cause.UNSUPPORTED)
                log.warning("model %r stays off the %s: %s", self._plan.name, kind.upper(), why)

    async def _retire(self, process: ModelProcess) -> None:
        """An answer ends on the device where it began, which holds its cache."""
        await process.drain()
        if process.fault.done():
            self._on_change(process.fault.result())
        await process.stop()
