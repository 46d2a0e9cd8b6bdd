"""`convert --to om` on one emulated host, served on another that has no atc."""

import json
import platform
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from npu_serving.compiler.examples import read_references
from npu_serving.core.spec import EngineOptions
from npu_serving.formats import read_model
from npu_serving.tools.convert import as_om
from tests.support import onnx_models
from tests.support.emulator import Emulator
from tests.support.language import cases_of, client_of, served_tokens, spelt, tiny
from tests.support.paddle_models import linear_answer, linear_model
from tests.support.server import failed_start, serving

pytestmark = pytest.mark.slow


@pytest.fixture
def builder(tmp_path):
    emulator = Emulator(tmp_path / "builder", "310P:0")
    emulator.occupy()
    return emulator


def convert(builder, model, *flags):
    folder = builder.folder.parent
    places = ("-o", folder / "out", "--cache_dir", folder / "cache")
    words = ("convert", model, "--to", "om", "--soc_version", "Ascend310P3", *places, "--json")
    return builder.run(sys.executable, "-m", "npu_serving", *words, *flags)


def report_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_portable_folder_serves_as_it_is(builder, tmp_path):
    report = report_of(convert(builder, onnx_models.affine(tmp_path), "--batch_gears", "1,4"))
    assert (report["precision"], report["facts"]["chip"]) == ("fp16", "Ascend310P3")
    assert report["checks"][0]["outputs"][0]["cosine"] > 0.9999
    host, x = Emulator(tmp_path / "host", "310P:0", atc=False), onnx_models.rows(3)

    flags = ("--model", tmp_path / "out", "--cache_dir", tmp_path / "empty")
    with serving(*flags, prefix=host.prefix) as server:
        assert (server.predict({"x": x})["doubled"] == 2 * x).all()


def test_a_paddle_models_folder_keeps_paddles_own_answers(builder, tmp_path):
    report_of(convert(builder, linear_model(), "--batch_gears", "1"))

    examples, label = read_references(tmp_path / "out/references.npz")
    assert label.startswith("paddle")
    for inputs, outputs in examples:
        assert next(iter(outputs.values())) == pytest.approx(linear_answer(inputs["x"]), abs=1e-5)


def test_a_failure_of_atc_is_one_line_whose_log_is_kept(builder, tmp_path):
    builder.atc(reject=["Add", "Neg"])

    done = convert(builder, onnx_models.affine(tmp_path))

    line = done.stderr.splitlines()[-1]
    assert done.returncode == 1 and re.search(r"atc gave E\w+ .*(Add|Neg)", line)
    assert Path(line.rpartition("the log is ")[2]).is_file()
    assert not (tmp_path / "out").exists() and "Traceback" not in done.stderr


def test_int8_hands_atc_the_samples_and_one_shape(builder, tmp_path):
    model, samples, x = onnx_models.affine(tmp_path), tmp_path / "x.npz", onnx_models.rows(5)
    np.savez(samples, x=x)
    as_om.with_amct_options(
        read_model(model, None, EngineOptions(accuracy_inputs=samples)), "C", tmp_path
    )
    assert "input_shape: x:5,4\n    infer_soc: C\n" in (tmp_path / "compression.cfg").read_text()
    assert (tmp_path / "calibration_0.bin").read_bytes() == x.tobytes()

    report = report_of(convert(builder, model, "--precision", "int8", "--inputs", samples))

    [call] = builder.atc_calls()
    assert "--input_shape=x:1,4" in call and "--compression_optimize_conf=" in " ".join(call)
    assert "not been tried on hardware" in report["notes"][0]


def test_a_decoder_serves_by_the_command_that_is_printed(builder, tmp_path):
    sizes = ("--max_context", 256, "--max_streams", 1, "--precision", "fp32")
    # Of the chips, only the 910B multiplies in fp32, and so gives every token of the reference.
    report = report_of(convert(builder, tiny(), *sizes, "--soc_version", "Ascend910B3"))
    flags = shlex.split(report["notes"][-1])[2:]
    host, case = Emulator(tmp_path / "host", "910B3:0", atc=False), cases_of(tiny())[0]

    with (
        serving(*flags, "--no_fallback", prefix=host.prefix) as server,
        client_of(server) as client,
    ):
        assert served_tokens(client, "llama", case["prompt"]) == spelt(tiny(), case["answer"])
    assert host.executions() > 0


def test_a_split_model_takes_its_tail_along(builder, tmp_path):
    graph = (
        """(float[N, 4] x) => (int64[2, M] places) { active = Relu(x)  places = NonZero(active) }"""
    )
    report = report_of(convert(builder, onnx_models.save(tmp_path, "split", graph)))
    host = Emulator(tmp_path / "host", "310P:0", atc=False)

    with serving("--model", tmp_path / "out", prefix=host.prefix) as server:
        reply = server.predict({"x": np.float32([[0, 2, -1, 0], [3, 0, 0, 0], [0, 0, 0, 0]])})

    assert reply["places"].tolist() == [[0, 1], [1, 0]]
    assert "It is split" in report["notes"][0]


def test_a_range_for_another_processor_says_so_when_it_is_made_and_when_it_is_loaded(
    builder, tmp_path
):
    other = "x86_64" if platform.machine() == "aarch64" else "aarch64"
    graph = "(float[N, H, W] x) => (float[N, H, W] y) { y = Neg(x) }"
    model = onnx_models.save(tmp_path, "ranged", graph)
    report = report_of(convert(builder, model, "--host_cpu", other))
    host = Emulator(tmp_path / "host", "310P:0", atc=False)

    log = failed_start("--model", tmp_path / "out", prefix=host.prefix)

    assert f"only on an {other} host" in report["notes"][0]
    assert f"convert the model again with --host_cpu {platform.machine()}" in log
