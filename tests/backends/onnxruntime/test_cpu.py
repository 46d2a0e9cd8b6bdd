import subprocess
import sys

import numpy as np
import onnx
import pytest

from npu_serving.backends import onnxruntime
from npu_serving.compiler.to_onnx import to_onnx
from npu_serving.core.device import CPU
from npu_serving.core.errors import Cause
from tests.support import paddle_models as models
from tests.support.engines import (
    RUN_CACHE,
    on_onnxruntime,
    onnx_model,
    refusal,
    save_onnx,
    spec_of,
    use_pir_converter,
)
from tests.support.paths import ROOT, shared
from tests.support.real_models import ocr_model, paddle_reference

WARM_START = """
import pathlib, sys
children = []
sys.addaudithook(lambda event, what: event == "subprocess.Popen" and children.append(what))
from npu_serving.backends import onnxruntime
from npu_serving.core.device import CPU
from npu_serving.core.spec import EngineOptions
from npu_serving.formats import read_model

spec = read_model(pathlib.Path(sys.argv[1]), None, EngineOptions(pathlib.Path(sys.argv[2])))
onnxruntime.build(spec, CPU).open(CPU)
print(children, {"onnx", "paddle", "paddle2onnx"} & set(sys.modules))
"""


def test_the_housing_model_gives_the_answer_of_the_stock_server():
    instance = on_onnxruntime(shared("models/uci_housing_model"))

    outputs = instance.run({"x": np.ones((1, 13), np.float32)})

    assert outputs["fc_0.tmp_1"].item() == pytest.approx(9.476165, abs=1e-5)


@pytest.mark.parametrize(
    "form", [pytest.param(f, marks=[pytest.mark.slow] * (f == "pir")) for f in models.LINEAR_FORMS]
)
def test_every_form_gives_the_right_answer(form):
    if form == "pir":
        use_pir_converter()
    x = np.arange(39, dtype=np.float32).reshape(3, 13)

    [price] = on_onnxruntime(models.linear_model(form)).run({"x": x}).values()

    np.testing.assert_allclose(price, models.linear_answer(x), rtol=1e-6)


def test_every_feed_type_passes_through():
    instance = on_onnxruntime(models.many_types_model())

    outputs = instance.run({f"in_{name}": np.array([[0, 1]], name) for name in models.FEED_TYPES})

    for tensor in instance.signature.outputs:
        assert f"out_{outputs[tensor.name].dtype}" == tensor.alias
        assert outputs[tensor.name].tolist() == [[1, 0]]


def test_views_on_a_received_buffer_are_read_rightly():
    x = np.arange(52, dtype=np.float32).reshape(4, 13)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(4, 13)
    instance = on_onnxruntime(models.linear_model())

    for view in (unaligned, unaligned[::2], np.asfortranarray(x)):
        [price] = instance.run({"x": view}).values()
        np.testing.assert_allclose(price, models.linear_answer(view), rtol=1e-6)


@pytest.mark.slow
def test_the_real_text_detector_agrees_with_paddle():
    from skimage import data

    page = data.page()[:96, :192].astype(np.float32) / 127.5 - 1
    feed = {"x": np.tile(page, (1, 3, 1, 1))}
    [expected] = paddle_reference(ocr_model("det"), [feed])

    text = on_onnxruntime(ocr_model("det")).run(feed)["sigmoid_0.tmp_0"]

    assert text.max() > 0.9
    np.testing.assert_allclose(text, expected["sigmoid_0.tmp_0"], atol=1e-4)


def test_a_model_whose_rows_are_boxes_is_never_batched():
    build = onnxruntime.build(spec_of(models.boxes_model()), CPU)

    assert "NonZero" in build.why_not_batch


def test_a_detector_gives_offsets_for_each_image():
    instance = on_onnxruntime(models.detector_model())
    boxes = np.float32([[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5], [6, 6, 7, 7]]])
    scores = np.float32([[[0.75, 0, 0, 0], [0, 1, 0, 0]]])
    rows = [[0, 0.75, 0, 0, 1, 1], [1, 1, 2, 2, 3, 3]]

    one = instance.run({"boxes": boxes, "scores": scores})
    two = instance.run({"boxes": boxes.repeat(2, 0), "scores": scores.repeat(2, 0)})

    assert (one["Out"].tolist(), one["Out.lod"].tolist()) == (rows, [0, 2])
    assert (two["Out"].tolist(), two["Out.lod"].tolist()) == (rows * 2, [0, 2, 4])


def test_external_data_is_used_and_a_failed_run_harms_nothing(tmp_path):
    model = onnx_model("g (int64[N] i) => (float[N] y) { y = Gather(table, i) }")
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(np.arange(300.0, dtype="f"), "table")
    )
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location="net.data")
    instance = on_onnxruntime(tmp_path)

    assert "out of data bounds" in refusal(Cause.ENGINE, instance.run, {"i": np.int64([300])})
    assert instance.run({"i": np.int64([299])})["y"].tolist() == [299]


def test_text_goes_in_and_comes_out_as_bytes(tmp_path):
    graph = "g (string[N] x) => (string[N] y) { y = Identity(x) }"
    instance = on_onnxruntime(save_onnx(tmp_path / "echo.onnx", graph))
    words = np.array([b"a", "昇腾".encode()], object)

    assert instance.run({"x": words})["y"].tolist() == words.tolist()
    assert "UTF-8" in refusal(Cause.ENGINE, instance.run, {"x": np.array([b"\xff"], object)})


def test_a_precision_that_has_no_effect_is_named(caplog):
    build = onnxruntime.build(spec_of(models.linear_model(), precision="fp16"), CPU)

    assert build.precision == "fp32"
    assert "--precision fp16 has no effect" in caplog.text


def test_a_warm_start_runs_no_child_and_imports_no_converter():
    to_onnx(spec_of(models.linear_model()))
    command = [sys.executable, "-c", WARM_START, models.linear_model(), RUN_CACHE]

    assert subprocess.check_output(command, cwd=ROOT, text=True) == "[] set()\n"
