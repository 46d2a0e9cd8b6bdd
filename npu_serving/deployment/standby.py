"""Loads a second copy of a model, off its card, when a request first needs one."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from npu_serving.core.backoff import growing_delays
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import Request
from npu_serving.deployment.deployment import Deployment, LoopClock
from npu_serving.deployment.fallback import RETRY_SECONDS, TRANSIENT_CAUSES, DeviceFallback
from npu_serving.deployment.plan import ModelPlan
from npu_serving.runtime.runner import as_serving_error
from npu_serving.scheduling.policy import FifoPolicy
from npu_serving.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)


class Standby:
    """Holds requests while it loads the copy. After a failure it waits before the next try."""

    def __init__(
        self,
        plan: ModelPlan,
        fallback: DeviceFallback[Deployment] | None,
        on_settled: Callable[[], None],
    ) -> None:
        """`fallback` is None where the model has nowhere else to go."""
        self.deployment: Deployment | None = None
        self._not_before = -math.inf
        self._delays = growing_delays(*RETRY_SECONDS)
        self._name = plan.spec.name
        self._fallback = fallback
        self._on_settled = on_settled
        self._loading: asyncio.Task[None] | None = None
        # With no runners, this only holds requests, to the usual bound and deadlines.
        queue = FifoPolicy(f"model {self._name!r}", plan.queue.max_queue_size)
        self.waiting = Scheduler(queue, (), LoopClock())

    @property
    def is_possible(self) -> bool:
        return self._fallback is not None and time.monotonic() >= self._not_before

    @is_possible.setter
    def is_possible(self, value: bool) -> None:
        self._not_before = -math.inf if value else math.inf

    def hold(self, request: Request) -> None:
        self.start_loading()
        self.waiting.submit(request)

    def start_loading(self) -> None:
        if self._fallback and self.is_possible and not (self._loading or self.deployment):
            self._loading = asyncio.create_task(self._load(self._fallback))

    async def _load(self, fallback: DeviceFallback[Deployment]) -> None:
        try:
            self.deployment = await fallback.try_load()
            if self.deployment is None:
                may_pass = any(error.cause in TRANSIENT_CAUSES for error in fallback.refusals)
                cause = Cause.UNAVAILABLE if may_pass else Cause.UNSUPPORTED
                raise ServingError(cause, fallback.reasons)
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
