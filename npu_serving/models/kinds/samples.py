"""Builds the tensors that a config describes: a sequence's first state, and warm-up requests."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from npu_serving.core.background import in_background
from npu_serving.core.datatypes import dtype_in_config, from_raw
from npu_serving.core.errors import ServingError
from npu_serving.core.request import NO_OPTIONS, Attempt, InternalCaller, Outcome, Request
from npu_serving.core.spec import Signature
from npu_serving.core.tensors import STRING, Array, Shape, Tensors
from npu_serving.formats.triton.reading import ConfigError, FieldPath
from npu_serving.formats.triton.rules import require
from npu_serving.formats.triton.schema import Config, enum_name
from npu_serving.models.contract import Contract
from npu_serving.models.kinds.completion import supplied_by_server
from npu_serving.models.kinds.load_context import LoadContext
from npu_serving.runtime.runner import NotStarted, Runner, RunResult, WorkerLost
from npu_serving.scheduling.sequences import Controls

_MOST_ELEMENTS = 1 << 31


def sample_tensor(
    context: LoadContext,
    place: FieldPath,
    typed: Config,
    dims: Sequence[int],
    file: str,
    subfolder: str,
) -> Array:
    """One row of zeros, or of the raw bytes of `file`."""
    require(typed.data_type and enum_name(typed, "data_type"), place, "it needs a data_type")
    is_sized = min(dims, default=0) >= 0 and math.prod(dims) <= _MOST_ELEMENTS
    require(is_sized, place, f"it needs fixed dims of at most {_MOST_ELEMENTS} elements")
    dtype = dtype_in_config(enum_name(typed, "data_type"))
    shape: Shape = (*[1] * bool(context.config.max_batch_size), *dims)
    if not file:
        return np.full(shape, b"" if dtype == STRING else 0, dtype)
    data = context.data_file(place, file, subfolder).read_bytes()
    if dtype != STRING:
        data = data[: math.prod(shape) * dtype.itemsize]
    try:
        return from_raw(file, dtype, shape, data)
    except ServingError as error:
        raise ConfigError(place, error.message) from None


def real_inputs(context: LoadContext, graph: Signature) -> list[Tensors]:
    """The warm-up requests that come from files, as the graph takes them."""
    examples: list[Any] = []
    for index, sample in enumerate(context.config.model_warmup):
        if any(each.input_data_file for each in sample.inputs.values()):
            with suppress(ServingError):  # The warm-up itself reports a mistake.
                inputs = _inputs(context, ("model_warmup", index), sample, None)
                named = {
                    spec.name: inputs.get(spec.public_name, inputs.get(spec.name))
                    for spec in graph.inputs
                }
                if all(values is not None for values in named.values()):
                    examples.append(named)
    return examples


async def warm_up(context: LoadContext, runners: Sequence[Runner], controls: Controls) -> None:
    for index, sample in enumerate(context.config.model_warmup):
        place = ("model_warmup", index)
        rows, most = sample.batch_size or 1, max(context.config.max_batch_size, 1)
        require(rows <= most, (*place, "batch_size"), f"it may be at most {most}")
        try:
            inputs = await in_background(_inputs, context, place, sample, controls)
            for _ in range(sample.count or 1):
                await asyncio.gather(*(_run(runner, inputs, rows) for runner in runners))
        except ConfigError:
            raise
        except ServingError as error:
            raise ConfigError(place, f"the warm-up {sample.name!r} failed: {error}") from None


def _inputs(
    context: LoadContext, place: FieldPath, sample: Config, controls: Controls | None
) -> Tensors:
    inputs = {}
    for name, each in sample.inputs.items():
        file = each.input_data_file
        values = sample_tensor(context, (*place, "inputs"), each, each.dims, file, "warmup")
        if each.random_data and values.dtype != STRING:
            # Whole numbers stay at 0 and 1, which are valid as token ids and masks alike.
            top = 1 if values.dtype.kind in "fV" else 2
            values = np.random.default_rng(0).uniform(0, top, values.shape).astype(values.dtype)
        inputs[name] = values
    from_server = supplied_by_server(context.config)
    supplied = {name: inputs.pop(name) for name in from_server if name in inputs}
    contract = Contract(context.config, True, ())
    contract.layout_of(inputs)
    usual = controls.first_state() | controls.tensors(NO_OPTIONS, is_ready=True) if controls else {}
    return {**contract.for_model(inputs), **usual, **supplied}


async def _run(runner: Runner, inputs: Tensors, rows: int) -> None:
    loop = asyncio.get_running_loop()
    ends: list[asyncio.Future[RunResult]] = [loop.create_future() for _ in range(rows + 1)]
    done, *finishes = [partial(_settle, end) for end in ends]
    early: list[Outcome] = []
    batch = [
        Request(
            inputs, InternalCaller(), each, math.inf, on_reply=early.append, attempt=Attempt.ONLY
        )
        for each in finishes
    ]
    runner.run(batch, done)
    result = await ends[0]
    if isinstance(result, NotStarted):
        for _ in range(rows):
            await _run(runner, inputs, 1)
    for outcome in [*await asyncio.gather(*ends[1:]), *early] if result is None else [result]:
        if isinstance(outcome, WorkerLost):
            raise outcome.error
        if isinstance(outcome, ServingError):
            raise outcome


def _settle(end: "asyncio.Future[RunResult]", result: RunResult) -> None:
    if not end.done():
        end.set_result(result)
