"""Loads a model just as the server would, and runs it from blocking code."""

import asyncio
import math
from dataclasses import replace

from npu_serving.compiler.examples import largest_shapes_first
from npu_serving.core.errors import ServingError
from npu_serving.core.request import InternalCaller, Outcome, Request
from npu_serving.core.spec import ModelSpec, Signature
from npu_serving.core.tensors import Shapes, Tensors
from npu_serving.deployment.model import DeployedModel
from npu_serving.deployment.plan import ModelPlan, Placement, QueueConfig


class LocalModel:
    """Runs a model inside a `with`. The accuracy guard is off, since the caller checks it."""

    def __init__(self, spec: ModelSpec, placement: Placement | None = None) -> None:
        unguarded = replace(spec.options, accuracy_guard="off", checks_each_run=False)
        self._plan = ModelPlan(
            replace(spec, options=unguarded),
            replace(placement or Placement(), instances=1),
            QueueConfig(run_timeout=600),
        )
        self._loop = asyncio.new_event_loop()

    def __enter__(self) -> "LocalModel":
        try:
            self._loop.run_until_complete(self._load())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if hasattr(self, "_model"):
            self._loop.run_until_complete(self._model.unload())
        self._loop.close()

    @property
    def signature(self) -> Signature:
        return self._model.signature

    @property
    def shapes(self) -> list[Shapes]:
        """The input shapes to try, for one row."""
        coverage = self._model.deployments[0].loaded.coverage
        return [coverage.example] if coverage else largest_shapes_first(self.signature)

    @property
    def precision(self) -> str:
        """The precision that sets the tolerance for its outputs. A GPU may multiply in TF32."""
        main = self._model.deployments[0]
        uses_tf32 = main.route.kind == "gpu" and not self._plan.spec.options.precision
        return "fp16" if uses_tf32 else main.judged_as

    @property
    def label(self) -> str:
        main = self._model.deployments[0]
        return f"{main.route.backend} on {main.runners[0].label}, {main.precision}"

    def run(self, inputs: Tensors) -> Tensors:
        """Runs on the device that it was loaded on, and never on a standby."""
        return self._loop.run_until_complete(self._run(inputs))

    async def _load(self) -> None:
        self._model = DeployedModel(self._plan)
        await self._model.load()
        self._model.standby.is_possible = False

    async def _run(self, inputs: Tensors) -> Tensors:
        done: asyncio.Future[Outcome] = self._loop.create_future()
        self._model.submit(Request(dict(inputs), InternalCaller(), done.set_result, math.inf))
        if isinstance(outcome := await done, ServingError):
            raise outcome
        return {name: values.copy() for name, values in outcome.items()}
