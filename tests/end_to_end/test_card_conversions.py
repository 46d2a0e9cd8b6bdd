"""A conversion serves only once it has been compared with Paddle, whichever release made it."""

import shutil

import numpy as np
import pytest

from npu_serving.compiler.to_onnx import to_onnx
from npu_serving.core.errors import Cause
from tests.compiler.sweep.programs import saved
from tests.end_to_end.cards import on_cards
from tests.support.emulator import Emulator
from tests.support.engines import RUN_CACHE, refusal, spec_of, use_pir_converter
from tests.support.paddle_models import linear_answer, linear_model
from tests.support.released import run_released
from tests.support.server import serving

pytestmark = pytest.mark.slow

ROW = np.zeros((1, 1), np.float32)
"""Each of these models ends with one more input and output, which only give it a weight."""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    cases = {
        # It takes 37 values a row, though its program says any number.
        "fussy": "sized(2, 37, 1).reshape([0, 37]) * 2",
        # The converter's form of it is right only above -17.
        "steep": "F.log_sigmoid(x(2, 2))",
    }
    saved({root / name: [case] for name, case in cases.items()}, "pdmodel")
    return root


def backend_of(server):
    [status] = server.status()["models"]
    return status["backend"]


def compiled_by_the_first_release(model, cache):
    flags = ["--use_ascend_cl", "--dry-run", "--no_fallback", "--cache_dir", cache]
    run_released("serve", "--model", model, *flags, cards="310P:0")


def test_a_conversion_that_cannot_be_compared_waits_for_real_inputs_or_consent(models, tmp_path):
    model, cache = models / "fussy", tmp_path / "cache"

    with serving("--model", model, "--cache_dir", cache) as server:
        assert backend_of(server) == "paddle"
        assert "--accuracy_inputs" in server.log and "--accuracy_guard warn" in server.log
    assert to_onnx(spec_of(model, cache, accuracy_guard="warn"))
    assert "Paddle took none" in refusal(Cause.UNSUPPORTED, to_onnx, spec_of(model, cache))
    assert to_onnx(spec_of(model, cache, accuracy_inputs=model / "feed.npz"))
    assert to_onnx(spec_of(model, cache))


def test_an_om_from_a_wrong_conversion_is_compiled_again_or_not_served(models, tmp_path):
    model, cache = models / "steep", tmp_path / "cache"
    compiled_by_the_first_release(model, cache)

    for has_atc, backend in ((False, "onnxruntime"), (True, "ascend")):
        emulator = Emulator(tmp_path / backend, "310P:0", atc=has_atc)
        with on_cards(emulator, model, "--cache_dir", cache) as server:
            answer, _ = server.predict({"x0": np.float32([[-30, 30]]), "x1": ROW}).values()
            assert backend_of(server) == backend

        assert answer[0] == pytest.approx([-30, 0], abs=0.01)
        assert "a cached .om is not used" in server.log and "wrongly" in server.log


def test_a_right_conversion_is_compared_once_and_needs_no_atc_and_no_converter(tmp_path):
    use_pir_converter()
    model, cache = linear_model("pir"), tmp_path / "cache"
    shutil.copytree(RUN_CACHE / "converter", cache / "converter")
    compiled_by_the_first_release(model, cache)
    shutil.rmtree(cache / "converter")
    emulator, logs = Emulator(tmp_path / "host", "310P:0", atc=False), []
    flags = ["--cache_dir", cache, "--no_fallback"]

    for _ in range(2):
        with on_cards(emulator, model, *flags, env={"NPU_SERVING_CACHE": str(cache)}) as server:
            price = server.predict({"x": np.ones((1, 13))})["price"]
            assert price == pytest.approx(linear_answer(np.ones((1, 13))), rel=0.01)
        logs.append(server.log)

    assert ["with Paddle" in log for log in logs] == [True, False]
