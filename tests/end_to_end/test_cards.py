"""Choosing cards, and what runs where. Every card here is emulated."""

import re

import numpy as np
import pytest

from tests.end_to_end.cards import check_affine, device, on_cards, steady_load, where
from tests.fast_path.bursts import burst, first_outputs, kserve
from tests.support import onnx_models, paddle_models
from tests.support.emulator import Emulator
from tests.support.server import RefusedError, failed_start, serving
from tests.support.triton import Repository


@pytest.fixture
def host(tmp_path):
    return Emulator(tmp_path / "host", "910:4,5,6,7")


def test_work_goes_to_the_named_cards_only_and_status_says_so(host, affine_model):
    host.take_memory(5, 100)  # The driver counts megabytes, and this model needs none.
    with on_cards(host, affine_model, "--npu_ids", "5,7") as server:
        with steady_load(server):
            server.wait_for(lambda: len(server.status()["models"][0]["batches"]) == 2)
        assert where(server) == ["npu:5", "npu:7"]
        assert [len(host.pids(card)) for card in (4, 5, 6, 7)] == [0, 1, 0, 1]
        assert device(server, "npu:4")["state"] == "unused"
        assert device(server, "npu:5").items() >= {"state": "up", "health": "OK", "id": 5}.items()
        for name in ("up", "health", "memory_used_bytes", "memory_total_bytes"):
            assert server.metric(f"npu_serving_device_{name}", device="npu:5") > 0
        assert server.metric("npu_serving_device_utilization_ratio", device="npu:5") >= 0

    assert host.executions(4) == host.executions(6) == 0
    assert "(ascend, fp16)" in server.log


def test_a_card_that_does_not_exist_is_an_error_that_lists_those_that_do(host, affine_model):
    error = failed_start("--model", affine_model, "--npu_ids", "2", prefix=host.prefix)

    assert "davinci2" in error and "4, 5, 6, 7" in error


@pytest.mark.parametrize("flags", [["--npu_ids", "4"], ["--gpu_ids", "3"]])
def test_on_a_host_with_a_gap_card_4_is_davinci4(tmp_path, affine_model, flags):
    host = Emulator(tmp_path / "host", "910:0,1,3,4")

    with on_cards(host, affine_model, *flags) as server:
        check_affine(server)
        assert where(server) == ["npu:4"]

    assert host.executions(4) == host.executions() > 0


@pytest.mark.slow
def test_a_slow_card_gets_less_work(host, affine_model):
    with on_cards(host, affine_model, "--npu_ids", "4-5") as server:
        host.slow(4, 0.5)
        with steady_load(server):
            server.wait_for(lambda: server.status()["models"][0]["requests"] > 200)
        batches = server.status()["models"][0]["batches"]

    assert batches["npu:5"] > 2 * batches["npu:4"]


@pytest.mark.slow
def test_servers_that_start_together_compile_once_and_take_different_cards(
    host, affine_model, tmp_path
):
    host.atc(delay=2)
    flags = ["--cache_dir", tmp_path / "cache"]

    with (
        on_cards(host, affine_model, *flags, wait=False) as one,
        on_cards(host, affine_model, *flags) as two,
    ):
        one.wait_until_ready()
        assert where(one) != where(two)

    assert host.compiles() == 1


@pytest.mark.slow
def test_while_it_compiles_it_is_live_but_not_ready_and_a_stop_leaves_nothing(
    host, affine_model, tmp_path
):
    host.atc(delay=300)

    with on_cards(host, affine_model, "--cache_dir", tmp_path / "cache", wait=False) as server:
        server.wait_for(host.compiles)
        assert server.request("GET", "/v2/health/live")[0] == 200
        assert server.request("GET", "/v2/health/ready") == (400, b'{"ready":false}')
        with pytest.raises(RefusedError, match=r"503: .* still loading"):
            check_affine(server)
        compiling = server.descendants

    assert not any(each.is_running() and each.status() != "zombie" for each in compiling)
    assert [path for path in (tmp_path / "cache/om").iterdir() if path.suffix != ".lock"] == []


@pytest.mark.slow
def test_a_cached_model_is_served_on_a_host_with_no_atc(host, tmp_path):
    model, flags = paddle_models.linear_model(), ["--cache_dir", tmp_path / "c", "--no_fallback"]
    with on_cards(host, model, *flags):
        pass
    x = np.ones((1, 13), "float32")

    with on_cards(Emulator(tmp_path / "small", "910:0", atc=False), model, *flags) as server:
        price = server.predict({"x": x})["price"]

    assert price == pytest.approx(paddle_models.linear_answer(x), rel=2e-3)


def test_rows_are_padded_to_a_gear_and_a_large_request_is_cut_to_fit(host, affine_model):
    with on_cards(host, affine_model, "--batch_gears", "1,8", "--no_fallback") as server:
        rows_before = host.rows()
        for seed, rows in enumerate([8, 2, 8, 21]):
            check_affine(server, rows, seed)

        assert host.rows() - rows_before == 8 + 8 + 8 + 24


def test_a_shape_that_fits_no_gear_runs_on_the_cpu_and_is_counted(tmp_path):
    host, model = Emulator(tmp_path / "host", "310:0"), onnx_models.any_width(tmp_path)

    with on_cards(host, model, "--shape_gears", "x:-1,4", "x:-1,8") as server:
        for width in (4, 5, 5):
            y = server.predict({"x": np.ones((1, width), "float32")})["y"]
            assert y == pytest.approx(np.ones((1, width)))
        [status] = server.status()["models"]

    assert status["batches"] == {"npu:0": 1, "cpu": 2}
    assert (status["devices"], status["fallback"]) == (["npu:0"], None)
    [misfit] = status["misfits"]
    assert misfit["requests"] == 2 and "x:-1,5" in misfit["covered_by"]


def test_under_no_fallback_such_a_shape_gets_an_error_that_lists_the_gears(tmp_path):
    host, model = Emulator(tmp_path / "host", "310:0"), onnx_models.any_width(tmp_path)

    with (
        on_cards(host, model, "--shape_gears", "x:-1,4", "x:-1,8", "--no_fallback") as server,
        pytest.raises(RefusedError, match=r"400: .*-1,4.*-1,8.*x:-1,5"),
    ):
        server.predict({"x": np.ones((1, 5), "float32")})


@pytest.mark.slow
def test_a_model_that_atc_rejects_falls_back_with_atcs_reason(host, affine_model, tmp_path):
    host.atc(reject=["Add", "Neg"])

    with on_cards(host, affine_model, "--cache_dir", tmp_path / "cache") as server:
        check_affine(server)
        [model] = server.status()["models"]

    assert model["devices"] == ["cpu"] and re.search("Add|Neg", model["fallback"])


@pytest.mark.slow
@pytest.mark.parametrize("source", ["--model", "--model-repository"])
def test_an_output_that_nobody_asks_for_stays_on_the_card(tmp_path, source):
    host, repository = Emulator(tmp_path / "host", "310P:0"), Repository(tmp_path)
    graph = """(float[N, 4] x) => (float[N, 4] y, float[N, 40000] wide)
        <int64[2] times = {1, 10000}> { y = Neg(x)  wide = Tile(x, times) }"""
    file = repository.onnx("model", graph)
    flags = [source, file if source == "--model" else repository.root, "--use_ascend_cl"]
    only_y = [kserve(*[value] * 4) | {"outputs": [{"name": "y"}]} for value in range(6)]

    with serving(*flags, "--no_fallback", prefix=host.prefix) as server:
        before, x = host.downloaded_bytes(), onnx_models.rows(1)
        for _ in range(3):
            replies = burst(server, "/v2/models/model/infer", only_y)
            assert first_outputs(replies) == [[-value] * 4 for value in range(6)]
            assert np.array_equal(server.predict({"x": x}, ["y"])["y"], -x)

        assert host.downloaded_bytes() - before < 40000
        assert np.array_equal(server.predict({"x": x})["wide"], np.tile(x, 10000))
