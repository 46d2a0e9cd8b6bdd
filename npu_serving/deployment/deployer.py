"""Deploys a tensor model on one kind of device, by the first route that takes it."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from npu_serving.backends.plugins import BUILT_IN
from npu_serving.compiler.om_manifest import TAIL_FILE
from npu_serving.core.background import in_background
from npu_serving.core.device import Device
from npu_serving.core.errors import NoRoom, ServingError
from npu_serving.core.snapshot import Snapshot
from npu_serving.core.spec import Format
from npu_serving.core.temporary_caches import is_private
from npu_serving.deployment.audit.blaming import Transform
from npu_serving.deployment.deployment import Deployment
from npu_serving.deployment.fallback import Refuse
from npu_serving.deployment.guard import AccuracyCheck, Inaccurate, in_fp32
from npu_serving.deployment.plan import ModelPlan
from npu_serving.deployment.routes import DeviceRoute
from npu_serving.deployment.spread import spread
from npu_serving.formats import portable
from npu_serving.formats.folder import file_named
from npu_serving.scheduling.stats import ModelStats

log = logging.getLogger(__name__)


@dataclass
class Deployer:
    """Tries a tensor model's routes, each again in fp32 or after room is made if that may help."""

    routes: Sequence[DeviceRoute]
    stats: ModelStats
    on_change: Callable[[], None]
    checks: list[AccuracyCheck] = field(default_factory=list)
    """Those made since the first route was last tried."""

    async def deploy(self, plan: ModelPlan, kind: str, refuse: Refuse) -> Deployment:
        if kind == self.routes[0].kind:
            self.checks = []
        devices = await in_background(spread, kind, plan.placement)
        *others, last = [route for route in self.routes if route.kind == kind]
        for route in others:
            try:
                return await self._try_route(plan, route, devices, refuse)
            except (ServingError, OSError) as error:
                refuse(error)
        return await self._try_route(plan, last, devices, refuse)

    async def _try_route(
        self, plan: ModelPlan, route: DeviceRoute, devices: dict[Device, int], refuse: Refuse
    ) -> Deployment:
        """In fp32, if the precision that was asked for proves inaccurate."""
        try:
            return await self._start_making_room(plan, route, devices)
        except Inaccurate as error:
            if (exact := in_fp32(plan)) is None:
                raise
            log.warning("%s. Trying fp32; npu-serving compare --fix may find a faster fix", error)
            refuse(error)
        return await self._start_making_room(exact, route, devices)

    async def _start_making_room(
        self, plan: ModelPlan, route: DeviceRoute, devices: dict[Device, int]
    ) -> Deployment:
        if not plan.fixed_backend:
            await in_background(route.load_backend)  # Its first import reads the disk.
        async with plan.readable_files():
            while True:
                deployment = Deployment(plan, route, self.stats)
                try:
                    await deployment.start(devices, self.on_change)
                    return deployment
                except NoRoom:
                    if not (plan.make_room and await plan.make_room(devices)):
                        raise
                finally:
                    self.checks += deployment.checks


def without(
    step: Transform, plan: ModelPlan, routes: list[DeviceRoute]
) -> tuple[ModelPlan, list[DeviceRoute]]:
    """Returns the plan and routes for a model once an audit finds that a step changes its answers.

    No routes are left if the model's devices cannot do without that step.
    """
    if step == "padding":
        options = replace(plan.spec.options, pads=False)
        return replace(plan, spec=replace(plan.spec, options=options)), routes
    if step == "conversion":
        return plan, [route for route in routes if route.backend == "paddle"]
    exact = in_fp32(plan)
    return (exact, routes) if exact else (plan, [route for route in routes if route.kind == "cpu"])


def with_snapshot(plan: ModelPlan) -> tuple[ModelPlan, Snapshot | None]:
    """Returns a plan that reads a snapshot, so later writes have no effect. Close it after use."""
    files = plan.spec.files
    if is_private(files.graph):  # An encrypted model keeps its own, still encrypted.
        return plan, None
    # A third-party backend may find further files by the path that it is given.
    is_ours = files.format is not Format.OTHER or plan.placement.backend in BUILT_IN
    paths = [files.graph, *files.weights, *files.compiled, *_companions(files.graph, files.format)]
    cache_dir = plan.spec.options.cache_dir if is_ours else None
    snapshot = Snapshot(filter(Path.is_file, paths), cache_dir)

    @asynccontextmanager
    async def readable_files() -> AsyncIterator[None]:
        await in_background(snapshot.check)
        async with plan.readable_files():
            with snapshot.holds.collecting():
                yield

    own = replace(
        files,
        graph=snapshot.path_of(files.graph),
        weights=tuple(map(snapshot.path_of, files.weights)),
        compiled=tuple(map(snapshot.path_of, files.compiled)),
    )
    return replace(
        plan, spec=replace(plan.spec, files=own), readable_files=readable_files
    ), snapshot


def _companions(graph: Path, form: Format) -> list[Path]:
    if form is Format.OTHER:
        return [graph.with_suffix(".bin")]  # OpenVINO's weights.
    names = (portable.MANIFEST, portable.REFERENCES, TAIL_FILE) if form is Format.OM else ()
    return [path for name in names if (path := file_named(graph.parent, name))]
