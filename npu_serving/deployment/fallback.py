"""Trying routes in order until one takes the model, and keeping the reasons of those that don't."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from npu_serving.core.background import in_background
from npu_serving.core.children import Interrupted
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, NoRoom, ServingError
from npu_serving.deployment.deployment import Deployment
from npu_serving.deployment.guard import AccuracyCheck, Inaccurate, stricter
from npu_serving.deployment.plan import ModelPlan
from npu_serving.deployment.routes import Route
from npu_serving.deployment.spread import spread
from npu_serving.runtime.runner import as_serving_error
from npu_serving.scheduling.stats import ModelStats

log = logging.getLogger(__name__)


@dataclass
class LoadResult:
    deployment: Deployment | None = None
    refusals: list[tuple[str, ServingError]] = field(default_factory=list)
    """Each with the kind of device that it came from."""
    checks: list[AccuracyCheck] = field(default_factory=list)

    @property
    def reasons(self) -> str:
        return "; ".join(f"{kind.upper()}: {error}" for kind, error in self.refusals)

    @property
    def lacked_room(self) -> bool:
        return any(isinstance(error, NoRoom) for _, error in self.refusals)

    def may_improve(self, kind: str) -> bool:
        """Whether that kind of device refused for a reason that can pass."""
        passing = (Cause.UNAVAILABLE, Cause.DEVICE, Cause.CRASH)
        return any(where == kind and error.cause in passing for where, error in self.refusals)

    def note_or_raise(self, kind: str, failure: ServingError | OSError) -> None:
        """Raises what no other route would cure."""
        error = as_serving_error(failure, Cause.UNSUPPORTED)
        if error.cause is Cause.BAD_SETUP or isinstance(error, Interrupted):
            raise error
        self.refusals.append((kind, error))


async def land(
    plan: ModelPlan, routes: Sequence[Route], stats: ModelStats, on_change: Callable[[], None]
) -> LoadResult:
    landing = LoadResult()
    deployer = _Deployer(landing, stats, on_change)
    for kind, routes_of_kind in groupby(routes, lambda route: route.kind):
        try:
            devices = await in_background(spread, kind, plan.placement)
        except (ServingError, OSError) as error:
            landing.note_or_raise(kind, error)
            continue
        for route in routes_of_kind:
            try:
                landing.deployment = await deployer.deploy(plan, route, devices)
                return landing
            except (ServingError, OSError) as error:
                landing.note_or_raise(kind, error)
    return landing


@dataclass
class _Deployer:
    """Tries one route, with the cures that are worth a second try on it."""

    landing: LoadResult
    stats: ModelStats
    on_change: Callable[[], None]

    async def deploy(self, plan: ModelPlan, route: Route, devices: dict[Device, int]) -> Deployment:
        """In fp32, if the precision that was asked for proves inaccurate."""
        try:
            return await self._start_making_room(plan, route, devices)
        except Inaccurate as error:
            exact = stricter(plan)
            if exact is None:
                raise
            log.warning("%s. Trying fp32; npu-serving compare --fix may find a faster cure", error)
            self.landing.note_or_raise(route.kind, error)
        return await self._start_making_room(exact, route, devices)

    async def _start_making_room(
        self, plan: ModelPlan, route: Route, devices: dict[Device, int]
    ) -> Deployment:
        if not plan.engine:
            await in_background(route.load_backend)  # Its first import reads the disk.
        async with plan.files_at_hand():
            while True:
                deployment = Deployment(plan, route, self.stats)
                try:
                    await deployment.start(devices, self.on_change)
                    return deployment
                except NoRoom:
                    if not (plan.make_room and await plan.make_room(devices)):
                        raise
                finally:
                    self.landing.checks += deployment.checks
