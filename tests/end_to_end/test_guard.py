"""The accuracy guard, on emulated cards."""

from pathlib import Path

import numpy as np
import pytest

from tests.support import onnx_models
from tests.support.emulator import Emulator
from tests.support.paddle_models import copy_of, unconvertible_model
from tests.support.server import failed_start, serving
from tests.support.triton import Repository, tensor

RIGHT = pytest.approx(3.0083, rel=1e-4)
SQUARE = "(float[N, 4] x) => (float[N, 4] y) { y = Mul(x, x) }"


@pytest.fixture
def emulator(tmp_path):
    made = Emulator(tmp_path / "host", "910B3:0")
    yield made
    assert made.report() == []


def flags(emulator, model):
    return "--model", model, "--use_ascend_cl", "--cache_dir", emulator.folder.with_name("cache")


def on_card(emulator, model, *more):
    env = {"CUDA_VISIBLE_DEVICES": ""}
    return serving(*flags(emulator, model), *more, prefix=emulator.prefix, env=env)


def verdicts(server):
    checks = server.status()["models"][0]["accuracy"]
    return [(each["precision"], each["verdict"]) for each in checks]


def answer(server):
    return server.predict({"x": [[0.5] * 8]})["y"][0, 0]


@pytest.mark.slow
def test_an_overflow_is_caught_unaided_and_only_once(tmp_path, emulator):
    model, runs = onnx_models.overflowing(tmp_path), []
    for _ in range(2):
        with on_card(emulator, model) as server:
            [status] = server.status()["models"]
            assert (status["devices"], status["precision"]) == (["npu:0"], "fp32")
            assert verdicts(server) == [("fp16", "failed"), ("fp32", "passed")]
            assert status["accuracy"][0]["outputs"][0]["inf"] == 24
            assert answer(server) == RIGHT and "24 Inf. Trying fp32" in server.log
        runs.append((emulator.compiles(), emulator.loads()))

    assert runs == [(2, 4), (2, 6)]


@pytest.mark.slow
def test_a_card_that_is_wrong_in_fp32_too_is_left_loudly(tmp_path, emulator):
    model = onnx_models.overflowing(tmp_path)
    emulator.hold(0)

    with on_card(emulator, model) as server:
        [status] = server.status()["models"]
        assert status["devices"] == ["cpu"] and "in fp32, the answers" in status["fallback"]
        assert verdicts(server) == [("fp16", "failed"), ("fp32", "failed")]
        assert answer(server) == RIGHT and server.metric("npu_serving_fallback") == 1
    assert "are off" in failed_start(
        *flags(emulator, model), "--no_fallback", prefix=emulator.prefix
    )


@pytest.mark.slow
def test_the_guard_can_be_told_only_to_warn(tmp_path, emulator):
    with on_card(emulator, onnx_models.overflowing(tmp_path), "--accuracy_guard=warn") as server:
        assert verdicts(server) == [("fp16", "failed")]
        assert "served all the same" in server.log


@pytest.mark.slow
@pytest.mark.parametrize("value", [1000, 85_000])
def test_real_inputs_show_what_made_up_ones_cannot(tmp_path, emulator, value):
    model = onnx_models.save(tmp_path, "square", SQUARE)
    np.savez(tmp_path / "real.npz", x=np.full((2, 4), value))

    with on_card(emulator, model) as server:
        assert verdicts(server) == [("fp16", "passed")]
    with on_card(emulator, model, "--accuracy_inputs", tmp_path / "real.npz") as server:
        assert verdicts(server) == [("fp16", "failed"), ("fp32", "passed")]


@pytest.mark.slow
def test_outputs_that_never_vary_do_not_pass(tmp_path, emulator):
    graph = "(float[N, 4] x) => (float[N, 4] y) <float far = {99}> { s = Sub(x, far) y = Relu(s) }"

    with on_card(emulator, onnx_models.save(tmp_path, "silent", graph)) as server:
        assert verdicts(server) == [("fp16", "unchecked")] and "never varied" in server.log


@pytest.mark.slow
def test_a_paddle_models_om_is_judged_by_paddle_and_not_by_a_conversion(tmp_path, emulator):
    folder = copy_of(unconvertible_model(), tmp_path)
    other = onnx_models.save(tmp_path, "other", SQUARE.replace("4", "3"))
    compile = ("atc", f"--model={other}", "--framework=5", "--soc_version=Ascend910B3")
    emulator.run(
        *compile, f"--output={folder}/own", "--input_shape=x:1,3", check=True, cwd=tmp_path
    )

    with on_card(emulator, folder) as server:
        assert verdicts(server) == [("fp16", "failed")]
        assert "libpaddle" not in Path(f"/proc/{server.process.pid}/maps").read_text()


@pytest.mark.slow
def test_a_configs_warm_up_file_is_such_an_input(tmp_path, emulator):
    repository = Repository(tmp_path)
    sample = 'key: "x" value { data_type: TYPE_FP32 dims: [4] input_data_file: "x" }'
    config = f"max_batch_size: 4 {tensor('input', 'x')} model_warmup {{ inputs {{ {sample} }} }}"
    repository.onnx("m", SQUARE, config)
    (repository.root / "m/warmup").mkdir()
    np.full(4, 1000, np.float32).tofile(repository.root / "m/warmup/x")

    with repository.serving(*flags(emulator, None)[2:], prefix=emulator.prefix) as server:
        assert verdicts(server) == [("fp16", "failed"), ("fp32", "passed")]


@pytest.mark.slow
def test_a_supplied_om_is_judged_by_its_source_and_a_bare_one_is_called_unchecked(
    tmp_path, emulator
):
    (folder := tmp_path / "model").mkdir()
    source = onnx_models.overflowing(folder)
    compile = ("atc", f"--model={source}", "--framework=5", "--soc_version=Ascend910B3")
    emulator.run(
        *compile, f"--output={folder}/own", "--input_shape=x:1,8", check=True, cwd=tmp_path
    )

    with on_card(emulator, folder) as server:
        assert verdicts(server) == [("fp16", "failed"), ("fp32", "passed")]
    with on_card(emulator, folder / "own.om") as server:
        assert verdicts(server) == [("fp16", "unchecked")] and "is unchecked" in server.log
