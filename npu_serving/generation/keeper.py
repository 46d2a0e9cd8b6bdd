"""Keeps a language model in a worker, on the best kind of device that takes it."""

import asyncio
import logging
from collections.abc import Callable

from npu_serving.core.background import in_background
from npu_serving.core.backoff import growing_delays
from npu_serving.core.children import Interrupted
from npu_serving.core.errors import Cause, NoRoom, ServingError
from npu_serving.generation.landing import Lander, Landing
from npu_serving.generation.options import LanguagePlan
from npu_serving.generation.process import ModelProcess
from npu_serving.generation.worker.jobs import Event
from npu_serving.runtime.runner import as_serving_error

log = logging.getLogger(__name__)


class Keeper:
    def __init__(
        self,
        plan: LanguagePlan,
        lander: Lander,
        on_events: Callable[[list[Event]], None],
        on_change: Callable[[ServingError | None], None],
    ) -> None:
        """`on_change` gets a fault that ends all requests, or None once there is a worker again."""
        self.fallback: str | None = None
        self.fault: ServingError | None = None
        """Why it has not come back."""
        self.errors = 0
        self.process: ModelProcess
        self.is_up = False
        self._plan, self._lander = plan, lander
        self._on_events, self._on_change = on_events, on_change
        self._started: ModelProcess | None = None
        self._supervising: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._land()
        self._supervising = asyncio.create_task(self._supervise())

    async def stop(self) -> None:
        self.is_up = False
        if self._supervising:
            self._supervising.cancel()
            await asyncio.wait([self._supervising])
        if self._started:
            await self._started.stop()

    async def _land(self) -> None:
        name, reasons, lacked_room = self._plan.name, list[str](), False
        for kind in self._lander.kinds:
            try:
                self.process = await self._land_on(kind)
            except ServingError as error:
                if error.cause is Cause.BAD_SETUP or isinstance(error, Interrupted):
                    raise
                reasons.append(f"{kind.upper()}: {error}")
                lacked_room |= isinstance(error, NoRoom)
                continue
            self.fallback, self.fault, self.is_up = "; ".join(reasons) or None, None, True
            if self.fallback:
                log.warning(
                    "model %r falls back from the %s to the %s (--no_fallback makes this an "
                    "error). %s",
                    *(name, self._lander.wanted.upper(), kind.upper(), self.fallback),
                )
            landing = self.process.landing
            devices = ", ".join(dict.fromkeys(map(str, landing.devices)))
            log.info(
                "model %r runs on %s (%s), with a context of %d",
                name,
                devices,
                landing.precision,
                landing.context,
            )
            return
        hint = "" if self._plan.placement.fallback else " (--no_fallback is set)"
        message = f"cannot serve model {name!r}{hint}: {'; '.join(reasons)}"
        raise (NoRoom if lacked_room else ServingError)(Cause.BAD_SETUP, message)

    async def _land_on(self, kind: str) -> ModelProcess:
        make_room, is_rebuilt = self._plan.make_room, False
        while True:
            landing = None
            try:
                landing = await in_background(self._lander.land, kind)
                return await self._load(landing)
            except NoRoom as error:
                if make_room and await make_room(
                    await in_background(self._lander.devices_for, kind)
                ):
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

    async def _load(self, landing: Landing) -> ModelProcess:
        self._started = process = ModelProcess(landing, self._plan.run_timeout, self._on_events)
        try:
            await process.load()
        except ServingError:
            await process.stop()
            raise
        return process

    async def _supervise(self) -> None:
        while True:
            fault = await asyncio.shield(self.process.fault)
            log.warning(
                "model %r is out of service, and its worker restarts: %s", self._plan.name, fault
            )
            self.is_up, self.errors = False, self.errors + 1
            self._on_change(fault)
            await self.process.stop()
            for delay in growing_delays(0.25, 30):
                try:
                    await self._land()
                    break
                except ServingError as error:
                    self.fault = ServingError(Cause.UNAVAILABLE, error.message)
                    self._on_change(self.fault)
                    await asyncio.sleep(delay)
            self._on_change(None)
