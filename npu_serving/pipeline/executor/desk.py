"""Where workers' calls reach the models. Ops that name one model alike share one copy."""

import asyncio
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from npu_serving.core.background import Tasks, in_background
from npu_serving.core.request import Request
from npu_serving.deployment.model import DeployedModel
from npu_serving.models.kinds.direct import DirectKind
from npu_serving.models.registry import ModelHandle, ModelRegistry
from npu_serving.pipeline.plan import ModelRef
from npu_serving.runtime.channel import Channel
from npu_serving.settings.resolve import model_plans
from npu_serving.transport.connection import for_caller


@dataclass(slots=True)
class _Asker:
    line: Channel
    request_id: str

    @property
    def gone(self) -> bool:
        """The worker hangs up when its time is over, and the request is then dropped."""
        return self.line.gone


class Desk:
    def __init__(self) -> None:
        self.registry = ModelRegistry()
        self._models: list[DeployedModel] = []
        """Workers name each by its place here."""
        self._loads: dict[str, asyncio.Task[DeployedModel]] = {}
        self._tasks = Tasks()

    def greet(self, line: Channel) -> None:
        line.on_message = partial(self._asked, line)

    def loaded(self, order: ModelRef) -> DeployedModel | None:
        load = self._loads.get(repr(order))
        return load.result() if load and load.done() and not load.cancelled() else None

    async def load(self, order: ModelRef) -> DeployedModel:
        key = repr(order)
        if key not in self._loads:
            self._loads[key] = self._tasks.start(self._load(key, order))
        return await asyncio.shield(self._loads[key])

    async def unload(self) -> None:
        await self._tasks.cancel()
        await self.registry.close()

    def count_own_run(self, number: int, rows: int, seconds: float) -> None:
        stats = self._models[number].stats
        stats.record_batch((), 0, seconds, "cpu")
        stats.record_compute(rows, 1, 0, seconds, 0)
        stats.batch_rows.add(rows)
        stats.finish(seconds)

    async def _load(self, key: str, order: ModelRef) -> DeployedModel:
        name = ""
        try:
            [plan] = await in_background(model_plans, order.settings)
            name = plan.spec.name
            while name in self.registry.entries:
                name = f"{name}_{len(self.registry.entries)}"
            plan = replace(
                plan, spec=replace(plan.spec, name=name), max_queue_delay=order.max_queue_delay
            )
            await self.registry.serve(DirectKind(model := DeployedModel(plan)))
        except BaseException:
            del self._loads[key]
            self.registry.entries.pop(name, None)
            raise
        self._models.append(model)
        return model

    def _asked(self, line: Channel, question: Any) -> None:
        if question[0] == "run":
            _, number, inputs, request_id = question
            asker = _Asker(line, request_id)
            request = Request(inputs, asker, line.send_soon, math.inf)
            ModelHandle(self.registry, self._models[number].name).submit(request)
        elif question[0] == "may use copy":
            line.send_soon(self._models[question[1]].may_run_elsewhere)
        else:
            self._tasks.start(self._answer_load(line, question[1]))

    async def _answer_load(self, line: Channel, order: ModelRef) -> None:
        try:
            model = await self.load(order)
            line.send_soon((self._models.index(model), model.signature, _opener_of_copies(model)))
        except Exception as error:
            line.send_soon(for_caller(error))


def _opener_of_copies(model: DeployedModel) -> object:
    """A tiny model on the CPU runs sooner in the worker than its tensors could get here."""
    build = model.main and model.main.quick_build
    return build.open if build and not (model.may_move or model.plan.max_queue_delay) else None
