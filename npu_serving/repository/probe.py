"""Finding out, at load, an input that works and whether rows may share a batch."""

from collections.abc import Mapping

import numpy as np

from npu_serving.backends.interface import Build
from npu_serving.convert import accuracy
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.samples import likely_shapes, sample_inputs
from npu_serving.core.spec import Signature
from npu_serving.core.tensors import OPEN, Array, Shapes, Tensors
from npu_serving.runtime.runner import Loaded, Runner, run_batch
from npu_serving.scheduling.rows import has_rows

_PROBE_ROWS = 3
# As a share of an output's largest value. Kernels for other batch sizes round differently.
_TOLERANCE = {"fp32": 2e-4}
_LOW_PRECISION_TOLERANCE = 2e-2


async def find_known_good(runner: Runner, loaded: Loaded) -> Tensors | None:
    """None if the engine refuses all that we can make up, which is no fault of the model."""
    candidates = [loaded.coverage.example] if loaded.coverage else likely_shapes(loaded.signature)
    for shapes in candidates:
        inputs = sample_inputs(loaded.signature, shapes)
        if await _try(runner, inputs) is not None:
            return inputs
    return None


async def why_not_batch(
    runner: Runner, build: Build, loaded: Loaded, known_good: Tensors | None
) -> str | None:
    """None if the graph allows it, and rows run together give what they give alone."""
    if reason := build.why_not_batch or signature_objection(loaded.signature, loaded.answers_each):
        return reason
    if not loaded.signature.inputs or (loaded.coverage and loaded.coverage.max_rows < 2):
        return "it runs one row at a time"
    if known_good is None:
        return "it refuses made-up inputs, so it cannot be probed"
    shapes: Shapes = {name: (1, *array.shape[1:]) for name, array in known_good.items()}
    count = min(_PROBE_ROWS, loaded.coverage.max_rows) if loaded.coverage else _PROBE_ROWS
    rows = [sample_inputs(loaded.signature, shapes, seed) for seed in range(1, count + 1)]
    together = await _try(runner, *rows)
    if together and not isinstance(together, list) and has_rows(together, count):
        together = [{name: a[at : at + 1] for name, a in together.items()} for at in range(count)]
    if not isinstance(together, list):
        return "its outputs do not have one row for each input row"
    tolerance = _TOLERANCE.get(build.precision, _LOW_PRECISION_TOLERANCE)
    for row, outputs in zip(rows, together, strict=True):
        alone = await _try(runner, row)
        if not isinstance(alone, Mapping) or not (
            all(_agree(alone[name], array, tolerance) for name, array in outputs.items())
            or (loaded.answers_each and _have_same_boxes(alone, outputs, tolerance))
        ):
            return "rows run together differ from the same rows run alone"
    return None


def signature_objection(signature: Signature, answers_each: bool = False) -> str | None:
    joined = signature.inputs if answers_each else (*signature.inputs, *signature.outputs)
    if any(spec.has_lod for spec in joined):
        return "it has sequences (LoD)"
    for spec in signature.inputs:
        if spec.shape is not None and spec.shape[:1] != (OPEN,):
            return f"input {spec.public_name!r} has no open batch axis"
    return None


async def _try(runner: Runner, *parts: Tensors) -> Tensors | list[Tensors] | None:
    if not runner.free:
        raise ServingError(Cause.CRASH, f"the worker on {runner.label} ended as it warmed up")
    outcome = await run_batch(runner.start, parts)
    if not isinstance(outcome, ServingError):
        return outcome
    if outcome.cause in (Cause.CRASH, Cause.DEVICE):
        raise outcome
    return None


def _agree(alone: Array, together: Array, tolerance: float) -> bool:
    if alone.shape != together.shape or alone.dtype.kind != "f" or not alone.size:
        return bool(np.array_equal(alone, together))
    margin = tolerance * (float(np.abs(alone[np.isfinite(alone)]).max(initial=0)) + 1e-3)
    return bool(np.allclose(alone, together, rtol=0, atol=margin, equal_nan=True))


def _have_same_boxes(alone: Tensors, together: Tensors, tolerance: float) -> bool:
    """Rounding may swap two boxes that nearly tie."""
    boxes = {name: values for name, values in alone.items() if values.dtype.kind == "f"}
    departures = accuracy.measure([boxes], [together], are_boxes=True)
    return bool(boxes) and not accuracy.objection(
        departures, accuracy.tolerance_for("fp16", tolerance)
    )
