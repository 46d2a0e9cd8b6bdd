"""Finds the step that made a served answer differ from that of the model's own framework."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from npu_serving.compiler.gears import Gears
from npu_serving.core.background import in_background
from npu_serving.core.errors import ServingError
from npu_serving.core.request import InternalCaller, Outcome, Request
from npu_serving.core.tensors import Tensors
from npu_serving.deployment.audit.comparing import Comparer, Difference, nudged
from npu_serving.deployment.audit.reference import ReferenceModel
from npu_serving.deployment.audit.samples import Sample
from npu_serving.deployment.deployment import Deployment

Transform = Literal["batching", "padding", "fp16", "conversion"]
"""A step of serving that can change a model's answers. `/status` and metrics call it a step."""
TRANSFORMS: tuple[Transform, ...] = get_args(Transform)


@dataclass(frozen=True)
class Disagreement:
    """Names the step that changed an answer, and the output that shows it."""

    step: Transform
    output: str
    is_certain: bool
    """It showed between two runs in fp32, in values that no tie can explain."""


@dataclass(frozen=True)
class Blamer:
    """Runs a sample again with one step at a time, to find which changes its answer."""

    deployment: Deployment
    comparer: Comparer
    own: ReferenceModel
    """The model's own framework."""
    converted: Callable[[], Awaitable[ReferenceModel]] | None
    """Its ONNX form in fp32, if it is served in that form."""

    @property
    def precision(self) -> str:
        """A GPU may multiply in TF32, which has fp16's bits."""
        is_tf32 = self.deployment.route.kind == "gpu" and self.deployment.judged_as == "fp32"
        return "fp16" if is_tf32 else self.deployment.judged_as

    async def blame(self, sample: Sample, expected: Tensors) -> Disagreement | None:
        """None if the served answer is right or near a tie, or if the model is random."""
        if not (found := await self._differs(expected, sample.outputs, self.precision)):
            return None
        if await self._differs(expected, await self.own(sample.inputs), "fp32"):
            return None
        if found.may_be_a_tie and await self._is_near_a_tie(sample, expected, found):
            return None
        is_certain = self.precision == "fp32" and not found.may_be_a_tie
        if sample.was_batched and (alone := await self._served_alone(sample.inputs)):
            alone = {name: alone[name] for name in sample.outputs}
            if not await self._differs(expected, alone, self.precision):
                return Disagreement("batching", found.output, is_certain)
        if shown := await self._differs(expected, await self._padded(sample.inputs), "fp32"):
            return Disagreement("padding", shown.output, not shown.may_be_a_tie)
        if self.converted:
            in_onnx = await self.converted()
            if shown := await self._differs(expected, await in_onnx(sample.inputs), "fp32"):
                return Disagreement("conversion", shown.output, not shown.may_be_a_tie)
        is_compiled = self.deployment.route.kind != "cpu"
        return Disagreement("fp16", found.output, is_certain=False) if is_compiled else None

    async def _differs(
        self, expected: Tensors, actual: Tensors | None, precision: str
    ) -> Difference | None:
        if actual is None:
            return None
        return await in_background(self.comparer.difference, expected, actual, precision)

    async def _is_near_a_tie(self, sample: Sample, expected: Tensors, found: Difference) -> bool:
        """Whether a change of the inputs as small as rounding changes the answer about as much."""
        wanted = {name: expected[name] for name in sample.outputs if name in expected}
        for inputs in await in_background(nudged, sample.inputs, self.precision):
            if (outputs := await self.own(inputs)) is None:
                continue
            moved = await self._differs(outputs, wanted, self.precision)
            if moved and moved.extent >= found.extent / 3:
                return True
        return False

    async def _served_alone(self, inputs: Tensors) -> Tensors | None:
        if not self.deployment.is_up:
            return None
        outcomes: asyncio.Queue[Outcome] = asyncio.Queue()
        request = Request(inputs, InternalCaller(), outcomes.put_nowait, math.inf)
        self.deployment.scheduler.submit(request)
        outcome = await outcomes.get()
        return None if isinstance(outcome, ServingError) else outcome

    async def _padded(self, inputs: Tensors) -> Tensors | None:
        """The framework's answer for the inputs as the card got them, if they were padded."""
        gears, shapes = self.deployment.loaded.coverage, {n: a.shape for n, a in inputs.items()}
        gears = getattr(gears, "gears", gears)
        if not (isinstance(gears, Gears) and gears.padding) or (at := gears.choose(shapes)) is None:
            return None
        padded = dict(inputs)
        for name, shape in gears.shapes[at].items():
            sizes = enumerate(zip(shape, shapes[name], strict=True))
            if room := [(0, size - own if axis else 0) for axis, (size, own) in sizes]:
                padded[name] = np.pad(inputs[name], room, constant_values=gears.filler(name))
        outputs = await self.own(padded)
        return outputs and gears.cropped(outputs, shapes, at)
