"""Converts a model of some cases, and compares it with Paddle on the cases' own inputs."""

import numpy as np
import onnx

from npu_serving.compiler import converters
from npu_serving.compiler.onnx_session import open_on_cpu
from npu_serving.compiler.paddle_conversion import convert
from npu_serving.compiler.paddle_predictor import Predictor
from npu_serving.core.device import CPU
from tests.compiler.sweep import programs
from tests.support.engines import spec_of


def stages(cases, folder, corrects=True):
    """Yields what it would mean if the next step failed, and at last the outcome."""
    yield "no such program"
    feed, origins = programs.save(cases, folder / "model")
    spec = spec_of(folder / "model")
    expected = Predictor(spec, CPU, optimised=False).run(feed)
    yield "left to Paddle"
    (folder / "scratch").mkdir()
    model = convert(spec, converters.extension_for(spec), folder / "scratch", corrects)
    onnx.save(model, folder / "model.onnx")
    run = open_on_cpu(folder / "model.onnx")
    yield "FAILS"
    actual = run(feed)
    wrong = [
        case
        for case, tensor in zip(origins, spec.signature.outputs, strict=False)
        if not is_same(expected[tensor.name], actual[tensor.name])
    ]
    yield f"WRONG: {wrong}" if wrong else "same"


def is_same(expected, actual):
    expected, actual = np.atleast_1d(expected, actual)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(expected, actual)
    return np.allclose(actual, expected, rtol=1e-4, atol=3e-5, equal_nan=True)
