"""Runs a model in fp32 on the CPU, in a low-priority worker that lives only during a check."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from npu_serving.backends.interface import Instance
from npu_serving.core.background import in_background
from npu_serving.core.device import CPU, Device
from npu_serving.core.errors import ServingError
from npu_serving.core.spec import Format
from npu_serving.core.tensors import Tensors
from npu_serving.deployment.plan import ModelPlan, Placement
from npu_serving.deployment.routes import DeviceRoute
from npu_serving.runtime.runner import run_once
from npu_serving.runtime.worker import Worker

_NICENESS = 10
_RUN_SECONDS = 300

ReferenceModel = Callable[[Tensors], Awaitable[Tensors | None]]
"""Runs one request at a time. It gives None for a request that the engine refuses."""


def own_framework(plan: ModelPlan) -> str | None:
    """The engine that the model was made for. None for a model that has no source."""
    engines = {Format.PADDLE: "paddle", Format.PIR: "paddle", Format.ONNX: "onnxruntime"}
    return engines.get(plan.spec.files.format)


def in_fp32_on_cpu(plan: ModelPlan) -> ModelPlan:
    options = replace(plan.spec.options, precision=None, use_trt=False)
    return replace(plan, spec=replace(plan.spec, options=options), placement=Placement())


async def _run_on(worker: Worker, inputs: Tensors) -> Tensors | None:
    outcome = await run_once(partial(worker.run, worker.idle[0]), inputs)
    if isinstance(outcome, ServingError):
        return None
    return {name: values.copy() for name, values in outcome.items()}


@asynccontextmanager
async def opened(
    plan: ModelPlan, backend: str, charge: Callable[[float], None]
) -> AsyncIterator[ReferenceModel]:
    """At the end, `charge` is given the seconds of CPU that the worker used."""
    spec = in_fp32_on_cpu(plan).spec
    spec = replace(spec, options=replace(spec.options, threads=1))
    worker = None
    try:
        async with plan.readable_files():
            engine = await in_background(DeviceRoute("cpu", backend).load_backend)
            build = await in_background(engine.build, spec, CPU)
            build = replace(build, open=partial(_at_low_priority, build.open))
            worker = Worker(build, CPU, 1, _RUN_SECONDS)
            await worker.load()
        yield partial(_run_on, worker)
    finally:
        if worker:
            charge(_cpu_seconds(worker.pid))
            await worker.stop()


def _at_low_priority(open_instance: Callable[[Device], Instance], device: Device) -> Instance:
    os.nice(_NICENESS)
    return open_instance(device)


def _cpu_seconds(pid: int | None) -> float:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:  # It has crashed, which is seldom cheap.
        return 1.0
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
