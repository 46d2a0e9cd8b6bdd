import pytest

from tests.support import onnx_models
from tests.support.commands import reported
from tests.support.emulator import Emulator
from tests.support.server import serving

pytestmark = pytest.mark.slow


def test_the_card_itself_shows_the_node_and_serves_the_cure_in_fp16(tmp_path):
    emulator, cure = Emulator(tmp_path / "host", "310P:2"), tmp_path / "cure.yml"
    model, cache = onnx_models.overflowing(tmp_path), ("--cache_dir", tmp_path / "cache")

    found = reported("compare", model, "--layers", "--fix", cure, *cache, prefix=emulator.prefix)

    assert found["candidate"] == "ascend on npu:2, fp16"
    assert found["first_to_diverge"]["node"] == "square"
    assert not found["passed"] and found["fix"]["after"]["passed"]
    flags = ("--model", model, "--config", cure, "--use_ascend_cl", *cache)
    with serving(*flags, prefix=emulator.prefix) as server:
        [status] = server.status()["models"]
        assert (status["devices"], status["precision"]) == (["npu:2"], "fp16")
        assert server.predict({"x": [[0.5] * 8]})["y"][0, 0] == pytest.approx(3.0083, rel=5e-3)
    assert emulator.report() == []
