"""Keeps a model on its card or GPU when a script's images are not of the size that it declares.

Padding such an image, or cutting it, would change the answer. So a copy of the model is loaded
for that size, and a side that comes in a second size is left open in the next copy.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from npu_serving.compiler.gears import common_shape, format_shapes
from npu_serving.compiler.resizing import resized, takes_images
from npu_serving.core.background import Tasks, in_background
from npu_serving.core.errors import ServingError
from npu_serving.core.spec import Format, ModelSpec
from npu_serving.core.tensors import OPEN, Shapes
from npu_serving.deployment.model import DeployedModel
from npu_serving.deployment.plan import ModelPlan

log = logging.getLogger(__name__)

_MOST_COPIES = 4
_SECONDS_TO_WAIT = 5
"""Enough to load a copy that is cached. While one is compiled, Paddle answers on the CPU."""


class _Copy(NamedTuple):
    shapes: Shapes
    load: asyncio.Task[DeployedModel | None]
    waited_for_until: float

    @property
    def has_failed(self) -> bool:
        return self.load.done() and self.load.result() is None


def with_fitting_gears(spec: ModelSpec, gears: Sequence[Shapes]) -> ModelSpec:
    """Leaves out the gears for other image sizes, which belong to another copy of the model."""
    if spec.files.format is Format.PADDLE:
        gears = [gear for gear in gears if not _shapes_for(spec, [gear])]
    return replace(spec, options=replace(spec.options, shape_gears=tuple(gears)))


def _shapes_for(spec: ModelSpec, fed: Sequence[Shapes]) -> Shapes:
    """The shapes that its image inputs need to take all these. Empty if it has those already."""
    images = list(filter(takes_images, spec.signature.inputs if spec.signature else ()))
    declared = {each.name: each.shape or () for each in images}
    wanted = dict(declared)
    for each in images:
        given = (shapes.get(each.name) or shapes.get(each.public_name, ()) for shapes in fed)
        if sizes := [shape[2:] for shape in given if len(shape) == 4]:
            own = declared[each.name]
            sides = zip(own[2:], common_shape(sizes), strict=True)
            wanted[each.name] = (*own[:2], *(OPEN if old == OPEN else new for old, new in sides))
    return wanted if wanted != declared else {}


class ResizedCopies:
    """Loads and holds one model's copies for other image sizes."""

    def __init__(
        self,
        model: DeployedModel,
        gears: Sequence[Shapes],
        deploy: Callable[[ModelPlan], Awaitable[DeployedModel]],
        tasks: Tasks,
    ) -> None:
        """`gears` are all that the user lists, for any size."""
        self._model, self._gears, self._deploy, self._tasks = model, gears, deploy, tasks
        self._copies: list[_Copy] = []

    async def prepare_for(self, fed: Sequence[Shapes]) -> None:
        """Loads the copy that these shapes and the listed gears need, if any."""
        await self.find([*fed, *self._gears], must_wait=True)

    async def find(self, fed: Sequence[Shapes], must_wait: bool = False) -> DeployedModel | None:
        """A copy that takes all these input shapes, or None if there is none yet."""
        main, spec = self._model.main, self._model.plan.spec
        if not (main and main.route.kind != "cpu" and spec.files.format is Format.PADDLE):
            return None
        wanted = _shapes_for(spec, fed)
        if not (wanted and (copy := self._copy_for(wanted))):
            return None
        has_choice = self._model.plan.placement.fallback and not must_wait
        seconds = max(copy.waited_for_until - time.monotonic(), 0) if has_choice else None
        await asyncio.wait([copy.load], timeout=seconds)
        return copy.load.result() if copy.load.done() else None

    def _copy_for(self, wanted: Shapes) -> _Copy | None:
        # The last copy covers the sizes that failed too, or a few bad ones would use up the copies.
        is_last = len(self._copies) == _MOST_COPIES - 1
        for copy in sorted(self._copies, key=lambda each: each.has_failed):
            if is_last or not copy.has_failed:
                wanted = {n: common_shape([wanted[n], copy.shapes[n]]) for n in wanted}
                if wanted == copy.shapes and not copy.has_failed:
                    return copy
        if len(self._copies) == _MOST_COPIES or any(e.shapes == wanted for e in self._copies):
            return None
        load = self._tasks.start(self._load(wanted))
        self._copies.append(_Copy(wanted, load, time.monotonic() + _SECONDS_TO_WAIT))
        return self._copies[-1]

    async def _load(self, shapes: Shapes) -> DeployedModel | None:
        plan, name = self._model.plan, self._model.name
        log.info("model %r gets a copy for the shapes %s", name, format_shapes(shapes))
        try:
            async with plan.readable_files():
                spec = await in_background(resized, plan.spec, shapes)
            options = replace(spec.options, accuracy_inputs=None)  # They have the declared size.
            spec = replace(spec, name=f"{name}_resized", options=options)
            spec = with_fitting_gears(spec, self._gears)
            return await self._deploy(replace(plan, spec=spec))
        except ServingError as error:
            log.warning("model %r has no copy for %s: %s", name, format_shapes(shapes), error)
            return None
