"""A second home for a model that is on a card, loaded when a request first needs it."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from npu_serving.core.backoff import growing_delays
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import Request
from npu_serving.deployment.deployment import Deployment, LoopClock
from npu_serving.deployment.fallback import LoadResult
from npu_serving.deployment.plan import ModelPlan
from npu_serving.runtime.runner import as_serving_error
from npu_serving.scheduling.dispatcher import Dispatcher
from npu_serving.scheduling.stats import ModelStats

log = logging.getLogger(__name__)


class Standby:
    def __init__(
        self,
        plan: ModelPlan,
        land: Callable[[], Awaitable[LoadResult]] | None,
        on_settled: Callable[[], None],
    ) -> None:
        """`land` is None where the model has nowhere else to go."""
        self.deployment: Deployment | None = None
        self._not_before = -math.inf
        self._delays = growing_delays(2, 60)
        self._name = plan.spec.name
        self._land = land
        self._on_settled = on_settled
        self._loading: asyncio.Task[None] | None = None
        # With no runners, this only holds requests, to the usual bound and deadlines.
        self.waiting = Dispatcher(self._name, plan.queue.max_queue_size, LoopClock(), ModelStats())

    @property
    def is_possible(self) -> bool:
        return self._land is not None and time.monotonic() >= self._not_before

    @is_possible.setter
    def is_possible(self, value: bool) -> None:
        self._not_before = -math.inf if value else math.inf

    def hold(self, request: Request) -> None:
        self.start_loading()
        self.waiting.submit(request)

    def start_loading(self) -> None:
        if self._land and self.is_possible and not (self._loading or self.deployment):
            self._loading = asyncio.create_task(self._load(self._land))

    async def _load(self, land: Callable[[], Awaitable[LoadResult]]) -> None:
        try:
            landing = await land()
            if landing.deployment is None:
                may_pass = landing.may_improve("cpu") or landing.may_improve("gpu")
                cause = Cause.UNAVAILABLE if may_pass else Cause.UNSUPPORTED
                raise ServingError(cause, landing.reasons)
            self.deployment = landing.deployment
        except Exception as failure:
            error = as_serving_error(failure, Cause.INTERNAL)
            log.warning("model %r has no device to fall back to: %s", self._name, error)
            wait = math.inf if error.cause is Cause.UNSUPPORTED else next(self._delays)
            self._not_before = time.monotonic() + wait
        self._loading = None
        self._on_settled()

    async def stop(self) -> None:
        if loading := self._loading:
            loading.cancel()
            await asyncio.wait([loading])
        if self.deployment:
            await self.deployment.stop()
