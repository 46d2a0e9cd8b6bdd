import pytest

from tests.end_to_end.cards import check_affine, on_cards
from tests.support import onnx_models
from tests.support.emulator import Emulator
from tests.support.server import wait_until
from tests.support.triton import Client, Repository, row

pytestmark = pytest.mark.slow


def test_a_full_cache_keeps_only_what_some_server_serves(tmp_path):
    emulator, models = Emulator(tmp_path / "host", "310P:0,1"), Repository(tmp_path)
    models.scale("m", config="instance_group { kind: KIND_NPU gpus: 1 }")
    cache, shared = tmp_path / "cache", ["--cache_dir", tmp_path / "cache"]
    flags = [*shared, "--cache_max_size=1", "--model-control-mode=explicit", "--load-model=m"]

    with on_cards(emulator, onnx_models.affine(tmp_path), *shared, "--npu_ids=0") as other:
        others = set(cache.glob("om/*"))
        with models.serving(*flags, "--no_fallback", prefix=emulator.prefix) as server:
            server.wait_for(lambda: "stays over its limit" in server.log)
            assert len(set(cache.glob("om/*")) - others) == len(others) == 1
            assert not any(cache.glob("operators/*"))
            assert Client(server, "http").run("m", {"x": row(2)})["y"][0, 0] == 4

            Client(server, "http").unload_model("m")

            wait_until(lambda: set(cache.glob("om/*")) == others)
        check_affine(other)
