"""fp16 is watched on every run, and ids never pass through it."""

import numpy as np
import pytest

from tests.end_to_end.cards import on_cards, where
from tests.end_to_end.test_batching import at_once
from tests.support import onnx_models
from tests.support.emulator import Emulator
from tests.support.server import RefusedError

pytestmark = pytest.mark.slow

CUBE = "(float[N, 2] x) => (float[N, 2] y) { s = Mul(x, x)  c = Mul(s, x)  y = Div(c, s) }"


@pytest.mark.parametrize("cards", ["910B3:0", "310P:0"])
def test_what_fp16_cannot_hold_is_answered_in_fp32_and_counted(tmp_path, cards):
    emulator, model = Emulator(tmp_path / "host", cards), onnx_models.save(tmp_path, "cube", CUBE)
    rows = [[1, 2], [85_000, 1], [3, 4], [100, 1], [2e-6, 3e-6]]

    with on_cards(emulator, model, "--no_fallback") as server:
        answers = at_once(server, [{"x": np.float32([row])} for row in rows])

        assert np.array(answers)[:, 0] == pytest.approx(np.array(rows), rel=1e-3, abs=0)
        assert server.metric("npu_serving_answered_in_fp32_total") == 3
        assert where(server) == ["npu:0"]


def test_a_nan_that_the_caller_sent_comes_back(tmp_path, affine_model):
    with on_cards(Emulator(tmp_path, "910B3:0"), affine_model) as server:
        (answer,) = at_once(server, [{"x": np.float32([[np.nan, np.inf, 1, 2]])}])

        assert np.array_equal(answer, [[np.nan, np.inf, 2, 4]], equal_nan=True)
        assert server.metric("npu_serving_answered_in_fp32_total") == 0


def test_ids_that_come_as_floats_stay_exact_on_the_card(tmp_path):
    graph = """(float[N, 2] x) => (int64[N, 1] id, float[N, 2] y)
        <int64[1] zero = {0}, int64[1] one = {1}, float first = {1.0}> {
            column = Slice(x, zero, one, one)  counted = Sub(column, first)
            id = Cast<to = 7>(counted)  y = Tanh(x) }"""
    emulator, model = Emulator(tmp_path / "host"), onnx_models.save(tmp_path, "ids", graph)

    with on_cards(emulator, model) as server:
        assert server.predict({"x": np.float32([[4098, 1], [50_002, 1]])})["id"].tolist() == [
            [4097],
            [50_001],
        ]
        assert server.status()["models"][0]["precision"] == "fp16"
        assert server.metric("npu_serving_answered_in_fp32_total") == 0


def test_ids_that_are_matched_as_floats_stay_exact_on_the_card(tmp_path):
    graph = """(float[N, 1] x) => (float[N, 3] y) <float[3] codes = {10001, 10002, 10003}>
        { is_code = Equal(x, codes)  y = Cast<to = 1>(is_code) }"""

    with on_cards(Emulator(tmp_path / "host"), onnx_models.save(tmp_path, "hot", graph)) as server:
        assert server.predict({"x": [[10002.0]]})["y"].tolist() == [[0, 1, 0]]


def test_a_label_that_is_fetched_alone_is_held_to_its_scores(tmp_path):
    graph = """(float[N, 2] x) => (int64[N, 1] label, float[N, 2] y) <float[2] by = {2, 3}>
        { y = Mul(x, by)  label = ArgMax<axis = 1>(y) }"""

    with on_cards(Emulator(tmp_path / "host"), onnx_models.save(tmp_path, "best", graph)) as server:
        assert server.predict({"x": [[6e4, 6e4]]}, ["label"])["label"].tolist() == [[1]]


def test_a_bare_om_refuses_what_fp16_cannot_hold_unless_it_is_called_fp32(tmp_path):
    emulator = Emulator(tmp_path / "host", "910B3:0")
    source = onnx_models.save(tmp_path, "m", "(float[1, 1] x) => (float[1, 1] y) { y = Sqrt(x) }")
    flags = ["--framework=5", "--soc_version=Ascend910B3", "--precision_mode=force_fp32"]
    emulator.run("atc", f"--model={source}", "--output=bare", *flags, check=True, cwd=tmp_path)

    refused = pytest.raises(RefusedError, match=r"'x' has values that fp16 cannot hold.*fp32")
    with on_cards(emulator, tmp_path / "bare.om") as server, refused:
        server.predict({"x": [[90_000.0]]})
    with on_cards(emulator, tmp_path / "bare.om", "--precision", "fp32") as server:
        assert [each.item() for each in server.predict({"x": [[90_000.0]]}).values()] == [300]


def test_a_row_whose_mask_hides_every_place_is_not_padded(tmp_path):
    graph = """(float[N, L] x, float[N, L] mask) => (float[N, L] y)
        <float zero = {0.0}, float low = {-10000.0}>
        { hidden = Equal(mask, zero)  scores = Where(hidden, low, x)  y = Softmax(scores) }"""
    x = np.zeros((1, 4), "f")

    with on_cards(
        Emulator(tmp_path / "host"), onnx_models.save(tmp_path, "weigh", graph)
    ) as server:
        for mask in (x + 1, x):
            assert server.predict({"x": x, "mask": mask})["y"].tolist() == [[0.25] * 4]
        assert server.metric("npu_serving_answered_in_fp32_total") == 1
