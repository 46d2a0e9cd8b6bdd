"""The workload of `--model`: one model, or several that each feed the next."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from npu_serving.core.background import Tasks, in_background
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import Servable
from npu_serving.deployment.model import DeployedModel
from npu_serving.deployment.plan import ModelPlan
from npu_serving.deployment.reloading import Reloading, touched_at
from npu_serving.models.fixed import FixedRegistry
from npu_serving.protocols.paddle.service import ChosenModel, GeneralModelService, add_methods
from npu_serving.scheduling.admission import Admission
from npu_serving.scheduling.chain import Chain
from npu_serving.scheduling.reply_cache import Replies, ReplyCache
from npu_serving.server.key_exchange import KeyExchange
from npu_serving.server.ocr_chain import OcrChain
from npu_serving.server.workload import Workload
from npu_serving.transport.routes import Routes


@dataclass(frozen=True)
class ChainOrder:
    paths: Sequence[Path]
    read_plans: Callable[[], Awaitable[Sequence[ModelPlan]]]
    """From the files as they are now."""
    reply_cache_size: int = 0
    is_ocr: bool = False
    key_exchange: KeyExchange | None = None


class ModelChain(Workload):
    def __init__(self, order: ChainOrder) -> None:
        self._order = order
        self._steps: list[Reloading] = []
        self._joined: list[Servable] = []
        self._replies = Replies(order.reply_cache_size)
        self._watching = Tasks()
        self.registry = FixedRegistry(lambda: [*self.models, *self._joined])

    @property
    def models(self) -> list[DeployedModel]:
        return [step.model for step in self._steps]

    def add_to(self, routes: Routes, admission: Admission) -> None:
        self._routes, self._admission = routes, admission
        add_methods(routes, self._refuse)
        if self._order.key_exchange:
            self._order.key_exchange.add_to(routes)

    async def load(self) -> None:
        order = self._order
        if order.key_exchange:
            await order.key_exchange.wait_for_key()
        folders = [
            path if await in_background(path.is_dir) else path.parent for path in order.paths
        ]
        touches = [await touched_at(folder) for folder in folders]
        self._steps = list(map(Reloading, await order.read_plans(), folders, touches))
        self.registry.aliases = {
            str(path): step.name for path, step in zip(order.paths, self._steps, strict=True)
        }
        whole = self._link()
        for model in self.models:
            await model.load()
        _ = whole.signature  # Raises if one model cannot feed the next.
        if order.key_exchange:
            order.key_exchange.has_loaded.set()
        for index, step in enumerate(self._steps):
            read = partial(self._read_plan, index)
            self._watching.start(step.follow(read, bool(self._joined), self._replies.forget))

    async def unload(self) -> None:
        await self._watching.cancel()
        for model in self.models:
            await model.unload()

    def _link(self) -> Servable:
        steps, order = self._steps, self._order
        whole: Servable = Chain(steps) if len(steps) > 1 else steps[0]
        last_node = f"GeneralInferOp_{len(steps) - 1}"
        if order.is_ocr:
            whole = OcrChain(steps, steps[0].model.plan.queue.max_queue_size)
            last_node = "GeneralInferOp_0"
        self._joined = [whole] if len(steps) > 1 else []
        if order.reply_cache_size:
            whole = ReplyCache(whole, self._replies)
        service = GeneralModelService(self._admission, ChosenModel(whole, last_node, len(steps)))
        add_methods(self._routes, service.serve)
        return whole

    async def _read_plan(self, index: int) -> ModelPlan:
        return (await self._order.read_plans())[index]

    def _refuse(self, call: object, form: object) -> None:
        why = "waits for its key" if self._order.key_exchange else "is still loading"
        raise ServingError(Cause.UNAVAILABLE, f"the model {why}; wait for /v2/health/ready")
