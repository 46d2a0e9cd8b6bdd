"""Finds an input that works, at load, and tests whether a model with no graph may be padded."""

import numpy as np

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.samples import likely_shapes, sample_inputs
from npu_serving.core.spec import Signature
from npu_serving.core.tensors import OPEN, Array, Shapes, Tensors
from npu_serving.runtime.runner import DeviceRunner, Loaded, run_once
from npu_serving.scheduling.rows import has_rows

_PROBE_ROWS = 3
# As a share of an output's largest value. Kernels for other batch sizes round differently.
_TOLERANCE = 2e-2


async def find_known_good(runner: DeviceRunner, loaded: Loaded) -> Tensors | None:
    """None if the engine refuses all that we can make up, which is no fault of the model."""
    candidates = [loaded.coverage.example] if loaded.coverage else likely_shapes(loaded.signature)
    for shapes in candidates:
        inputs = sample_inputs(loaded.signature, shapes)
        if await _try(runner, inputs) is not None:
            return inputs
    return None


async def may_pad_rows(runner: DeviceRunner, loaded: Loaded, known_good: Tensors | None) -> bool:
    """Whether made-up rows give together what they give alone.

    That proves nothing, so it only lets a request be padded with copies of its own rows.
    """
    if known_good is None or not loaded.coverage or loaded.coverage.max_rows < 2:
        return False
    shapes: Shapes = {name: (1, *array.shape[1:]) for name, array in known_good.items()}
    count = min(_PROBE_ROWS, loaded.coverage.max_rows)
    rows = [sample_inputs(loaded.signature, shapes, seed) for seed in range(1, count + 1)]
    joined = {name: np.concatenate([row[name] for row in rows]) for name in shapes}
    together = await _try(runner, joined)
    if together is None or not has_rows(together, count):
        return False
    for at, row in enumerate(rows):
        alone = await _try(runner, row)
        if alone is None or not all(_agree(alone[n], a[at : at + 1]) for n, a in together.items()):
            return False
    return True


def signature_objection(signature: Signature, splits_outputs: bool = False) -> str | None:
    joined = signature.inputs if splits_outputs else (*signature.inputs, *signature.outputs)
    if any(spec.has_lod for spec in joined):
        return "it has sequences (LoD)"
    for spec in signature.inputs:
        if spec.shape is not None and spec.shape[:1] != (OPEN,):
            return f"input {spec.public_name!r} has no open batch axis"
    return None


async def _try(runner: DeviceRunner, inputs: Tensors) -> Tensors | None:
    if not runner.free:
        raise ServingError(Cause.CRASH, f"the worker on {runner.label} ended as it warmed up")
    outcome = await run_once(runner.start, inputs)
    if not isinstance(outcome, ServingError):
        return outcome
    if outcome.cause in (Cause.CRASH, Cause.DEVICE):
        raise outcome
    return None


def _agree(alone: Array, together: Array) -> bool:
    if alone.shape != together.shape or alone.dtype.kind != "f" or not alone.size:
        return bool(np.array_equal(alone, together))
    margin = _TOLERANCE * (float(np.abs(alone[np.isfinite(alone)]).max(initial=0)) + 1e-3)
    return bool(np.allclose(alone, together, rtol=0, atol=margin, equal_nan=True))
