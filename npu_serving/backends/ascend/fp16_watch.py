"""The checks, on every run, that fp16 has not changed an answer beyond its usual rounding."""

from collections.abc import Iterable

import numpy as np

from npu_serving.core.errors import Cause, WrongOnCard
from npu_serving.core.tensors import Array, Tensors

_LARGEST = float(np.finfo(np.float16).max)
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)


def check_inputs(inputs: Tensors, names: Iterable[str]) -> None:
    """A row fails if a value is too large, or if all its values are small enough to lose bits."""
    for name in names:
        if (values := inputs[name]).dtype.itemsize < 4 or not values.size:
            continue
        rows = values.reshape(len(values) if values.ndim else 1, -1)
        peaks = np.maximum(rows.max(axis=1), -rows.min(axis=1).astype(np.float64))
        if not np.isfinite(peaks).all():  # fp16 holds an infinity, but what lies beside it?
            peaks = np.abs(np.where(np.isfinite(rows), rows, 0)).max(axis=1)
        if (peaks > _LARGEST).any() or ((peaks < _SMALLEST_NORMAL) & (peaks > 0)).any():
            raise WrongOnCard(Cause.ENGINE, f"input {name!r} has values that fp16 cannot hold")


def check_outputs(inputs: Tensors, outputs: Tensors, allows_minus_infinity: bool) -> None:
    """The 310 and the first 910 give fp16's largest value where the others give infinity."""

    def overflows(values: Array) -> bool:
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        if allows_minus_infinity and low == -np.inf:
            low = 0
        return not np.isfinite([low, high]).all() or _LARGEST in (high, -low)

    for name, values in outputs.items():
        if values.dtype.kind == "f" and overflows(values) and overflows(_of_finite(inputs, values)):
            error = WrongOnCard(Cause.ENGINE, f"output {name!r} overflowed in fp16")
            error.outputs = {each: outputs[each].copy() for each in outputs}
            raise error


def _of_finite(inputs: Tensors, output: Array) -> Array:
    """The output without the rows whose inputs already had a NaN or an infinity."""
    floats = [each for each in inputs.values() if each.dtype.kind == "f" and each.size]
    if not floats or any(not each.ndim or each.shape[:1] != output.shape[:1] for each in floats):
        return output
    finite = [np.isfinite(each).reshape(len(each), -1).all(axis=1) for each in floats]
    return output[np.flatnonzero(np.all(finite, axis=0))]
