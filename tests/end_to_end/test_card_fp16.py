"""fp16 is watched on every run, and ids never pass through it."""

import numpy as np
import pytest

from tests.end_to_end.cards import on_cards, where
from tests.end_to_end.test_batching import at_once
from tests.support import onnx_models
from tests.support.emulator import Emulator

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
