"""A model given by `--model`, which is loaded again when its `fluid_time_file` is touched."""

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from npu_serving.core.background import in_background
from npu_serving.core.errors import ServingError, bad_setup
from npu_serving.core.request import Request
from npu_serving.core.spec import Signature
from npu_serving.core.tensors import Tensors
from npu_serving.deployment.model import DeployedModel
from npu_serving.deployment.plan import ModelPlan
from npu_serving.scheduling.scheduler import BatchingQueue, Joinable

log = logging.getLogger(__name__)

TOUCH_FILE = "fluid_time_file"
TOUCH_POLL_SECONDS = 1
_DRAIN_POLL_SECONDS = 0.01


async def touched_at(folder: Path) -> int | None:
    with suppress(OSError, RuntimeError):  # The latter if no thread can be had now.
        return (await in_background((folder / TOUCH_FILE).stat)).st_ctime_ns
    return None


class Reloading(Joinable):
    def __init__(self, plan: ModelPlan, folder: Path, seen: int | None) -> None:
        """`seen` is when the folder was last touched."""
        self.name = plan.spec.name
        self._folder = folder
        self._seen = seen
        self.model = DeployedModel(plan)

    @property
    def signature(self) -> Signature:
        return self.model.signature

    def submit(self, request: Request) -> None:
        self.model.submit(request)

    def batching_queue(self, inputs: Tensors) -> BatchingQueue | None:
        return self.model.batching_queue(inputs)

    async def follow(
        self,
        read_plan: Callable[[], Awaitable[ModelPlan]],
        is_linked: bool,
        on_swap: Callable[[], None],
    ) -> None:
        """A model that `is_linked` to others must keep its inputs and outputs."""
        while True:
            await asyncio.sleep(TOUCH_POLL_SECONDS)
            if (now := await touched_at(self._folder)) not in (None, self._seen):
                self._seen = now
                try:
                    await self._reload(await read_plan(), is_linked, on_swap)
                except ServingError as error:
                    log.error("model %r is not reloaded, and goes on serving: %s", self.name, error)
                gc.collect()  # A copy's claims on cards go only with its last reference.

    async def _reload(self, plan: ModelPlan, is_linked: bool, on_swap: Callable[[], None]) -> None:
        old, new = self.model, DeployedModel(plan, self.model.stats)
        async with AsyncExitStack() as on_failure:
            on_failure.push_async_callback(new.unload)
            await new.load()
            if is_linked and new.signature != old.signature:
                raise bad_setup("its inputs or outputs have changed, so its chain needs a restart")
            on_failure.pop_all()
        self.model = new
        on_swap()
        log.info("model %r is reloaded", self.name)
        try:
            while not old.is_idle:
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
        finally:
            await old.unload()
