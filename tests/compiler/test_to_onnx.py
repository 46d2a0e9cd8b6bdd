import logging
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from npu_serving.compiler.to_onnx import to_onnx
from npu_serving.compiler.verdicts import read_verdict
from npu_serving.core.errors import Cause
from tests.support import paddle_models as models
from tests.support.engines import (
    on_onnxruntime,
    refusal,
    save_onnx,
    spec_of,
    use_pir_converter,
    without_paddle,
)

TRY_EACH_ENGINE = """
import pathlib, sys
from npu_serving.backends import onnxruntime, paddle
from npu_serving.core.device import CPU
from npu_serving.core.errors import ServingError
from npu_serving.core.spec import EngineOptions
from npu_serving.formats import read_model

spec = read_model(pathlib.Path(sys.argv[1]), None, EngineOptions(pathlib.Path(sys.argv[2])))
for backend in (onnxruntime, paddle):
    try:
        backend.build(spec, CPU).open(CPU)
        print("served")
    except ServingError as error:
        print(error)
"""
INSTALL_PADDLE = "pip install paddlepaddle==3.2.2"


def was_compared_with_paddle(model):
    return read_verdict(model.path.parent).outcome == "passed"


def unsupported(spec):
    return refusal(Cause.UNSUPPORTED, to_onnx, spec)


def test_a_model_is_converted_and_compared_once_wherever_it_lies(tmp_path, caplog):
    first = to_onnx(spec_of(models.linear_model()))
    caplog.set_level(logging.INFO, "npu_serving")

    assert to_onnx(spec_of(models.copy_of(models.linear_model(), tmp_path))) == first
    assert not caplog.text
    assert was_compared_with_paddle(first)


def test_new_weights_are_converted_anew(tmp_path):
    folder = models.copy_of(models.linear_model("separate"), tmp_path)
    ones = {"x": np.ones((1, 13), np.float32)}
    [before] = on_onnxruntime(folder).run(ones).values()
    bias = folder / "b"
    bias.write_bytes(bias.read_bytes()[:-4] + (models.BIAS + 1).tobytes())

    [after] = on_onnxruntime(folder).run(ones).values()

    assert after == pytest.approx(before + 1)


def test_an_unknown_operator_is_named_and_not_tried_twice(caplog, tmp_path):
    spec = spec_of(models.unconvertible_model())
    spec = replace(spec, options=replace(spec.options, cache_dir=tmp_path))
    first = unsupported(spec)
    caplog.set_level(logging.INFO, "npu_serving")

    assert "cannot take its operators lgamma" in first
    again, _, entry = unsupported(spec).partition(" (remembered; delete ")
    assert again == first
    assert Path(entry.split()[0]).is_dir()
    assert not caplog.text


@pytest.mark.slow
def test_a_converter_that_aborts_without_naming_an_operator_lists_the_candidates():
    use_pir_converter()

    message = unsupported(spec_of(models.unconvertible_model("pir")))

    assert "cannot take some of its operators (lgamma" in message


def test_offsets_have_no_onnx_form():
    assert "(LoD) on 'words'" in unsupported(spec_of(models.lod_model()))


def test_a_host_without_paddle_serves_no_conversion_that_is_new(tmp_path):
    printed = without_paddle(TRY_EACH_ENGINE, models.linear_model("separate"), tmp_path)

    by_onnxruntime, by_paddle = printed.splitlines()
    assert "could not be compared" in by_onnxruntime
    assert INSTALL_PADDLE in by_onnxruntime and INSTALL_PADDLE in by_paddle
    assert to_onnx(spec_of(models.linear_model("separate"), tmp_path))


def test_a_pir_model_names_the_command_that_installs_its_converter(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_SERVING_CACHE", str(tmp_path))

    assert "npu-serving install-converter" in unsupported(
        spec_of(models.linear_model("pir"), tmp_path)
    )


@pytest.mark.slow
def test_a_converted_pir_model_is_served_without_paddle_or_its_converter(tmp_path):
    use_pir_converter()
    spec = spec_of(models.linear_model("pir"))
    to_onnx(spec)
    (tmp_path / "onnx").symlink_to(spec.options.cache_dir / "onnx")

    assert without_paddle(TRY_EACH_ENGINE, spec.files.graph, tmp_path).startswith("served\n")


@pytest.mark.slow
def test_the_pir_converter_says_that_it_needs_paddle():
    use_pir_converter()
    spec = spec_of(models.upsampling_model())

    printed = without_paddle(TRY_EACH_ENGINE, spec.files.graph, spec.options.cache_dir)

    assert INSTALL_PADDLE in printed.splitlines()[0]


@pytest.mark.slow
def test_a_model_saved_by_paddle_3_3_converts_and_agrees_with_paddle():
    use_pir_converter()

    assert was_compared_with_paddle(to_onnx(spec_of(models.widened_model("3.3"))))


def test_python_3_13_says_that_it_has_no_converter(tmp_path, monkeypatch):
    spec = spec_of(models.linear_model(), tmp_path)
    monkeypatch.setattr(sys, "version_info", (3, 13, 0))

    assert "use Python 3.10 to 3.12" in unsupported(spec)


def test_a_crash_of_the_host_is_not_remembered_as_a_fault_of_the_model(tmp_path, monkeypatch):
    path = save_onnx(tmp_path / "m.onnx", "g (float[N] x) => (float[N] y) { y = Relu(x) }")
    (tmp_path / "onnxruntime.py").write_text("import os\nos.abort()")
    with monkeypatch.context() as broken:
        broken.setenv("PYTHONPATH", str(tmp_path))
        assert "SIGABRT" in unsupported(spec_of(path, tmp_path / "cache"))

    assert to_onnx(spec_of(path, tmp_path / "cache")).operators == {"Relu"}


def test_an_onnx_file_that_does_not_load_says_why(tmp_path):
    path = save_onnx(tmp_path / "odd.onnx", "g (float[N] x) => (float[N] y) { y = Frob(x) }")

    assert "Frob" in unsupported(spec_of(path))
