"""Whether two forms of a model give the same answers on made-up inputs."""

import numpy as np

from npu_serving.convert.onnx_session import Run
from npu_serving.core.errors import ServingError, one_line
from npu_serving.core.samples import likely_shapes, sample_inputs
from npu_serving.core.spec import Signature
from npu_serving.core.tensors import Array

# Shares of an output's largest value: far above rounding, and far below a wrong operator.
_TOLERANCE = 1e-3
_HALF_TOLERANCE = 1e-2
_FLOOR = 1e-5


class NoSample(Exception):
    """The original took none of the inputs that we could make up."""


def difference(
    signature: Signature, original: Run, converted: Run, *, rows_in_any_order: bool = False
) -> str | None:
    """None if they agree; otherwise how `converted` departs from `original`."""
    for shapes in likely_shapes(signature):
        inputs = sample_inputs(signature, shapes)
        try:
            expected = original(inputs)
        except ServingError:
            continue
        try:
            actual = converted(inputs)
        except MemoryError:
            raise
        except Exception as error:
            return f"it fails on inputs that the original takes: {one_line(error, 200)}"
        for spec in signature.outputs:
            wanted, got = expected[spec.name], actual[spec.name]
            if how := _departure(wanted, _reordered(got, wanted) if rows_in_any_order else got):
                return f"output {spec.public_name!r} {how}"
        return None
    raise NoSample("the original takes none of the made-up inputs")


def _reordered(rows: Array, like: Array) -> Array:
    """Nearest rows are paired, since sorting would part boxes whose scores all but tie."""
    if rows.shape != like.shape or rows.ndim != 2 or not rows.size:
        return rows
    unpaired = list(range(len(rows)))
    order = [
        unpaired.pop(np.abs(rows[unpaired] - row.astype(float)).max(axis=1).argmin())
        for row in like
    ]
    return rows[order]


def _departure(expected: Array, actual: Array) -> str | None:
    # Releases of Paddle disagree on whether a lone value has an axis.
    if expected.shape != actual.shape and {expected.shape, actual.shape} != {(), (1,)}:
        return f"has shape {list(actual.shape)} in place of {list(expected.shape)}"
    if expected.dtype != actual.dtype:
        return f"has type {actual.dtype} in place of {expected.dtype}"
    if expected.dtype.kind != "f":
        wrong = np.count_nonzero(expected != actual)
        return f"differs in {wrong} of {expected.size} values" if wrong else None
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    share = _HALF_TOLERANCE if expected.dtype == np.float16 else _TOLERANCE
    close = np.isclose(actual, expected, rtol=0, atol=share * scale + _FLOOR, equal_nan=True)
    if close.all():
        return None
    return f"is off by {np.abs(np.where(close, 0, actual - expected)).max():.3g}"
