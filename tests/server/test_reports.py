import http.client
import os
import re

from tests.support import onnx_models
from tests.support.server import failed_start, serving
from tests.support.triton import Repository

STOCK = {"model": "general", "version": "0"}


def test_health_has_the_bodies_that_kserves_client_reads(affine_server):
    assert affine_server.request("GET", "/v2/health/live") == (200, b'{"live":true}')
    assert affine_server.request("GET", "/v2/health/ready") == (200, b'{"ready":true}')


def test_status_says_where_each_model_runs(affine_server):
    [model] = affine_server.status()["models"]

    expected = {"name": "affine", "version": "1", "backend": "onnxruntime", "devices": ["cpu"]}
    assert model.items() >= {**expected, "fallback": None}.items()


def test_status_answers_whatever_becomes_of_a_repositorys_folder(tmp_path):
    (repository := Repository(tmp_path)).scale("twice")
    loaded = {"name": "twice", "version": "1", "state": "READY"}
    with repository.serving() as server:
        (repository.root / os.fsdecode(b"not utf-8 \xff")).mkdir()
        assert server.status()["index"] == [{"name": "not utf-8 ?"}, loaded]

        repository.root.rename(tmp_path / "gone")
        assert server.status().items() >= {"phase": "serving", "index": [loaded]}.items()


def test_the_stock_counters_count_on_both_ports(affine_model):
    flags = ["--enable_prometheus", "--prometheus_port", "0"]
    with serving("--model", affine_model, *flags) as server:
        server.predict({"x": onnx_models.rows(1)})
        server.predict({"x": onnx_models.rows(1)})
        server.post_json({})

        assert server.metric("pd_query_request_success_total", **STOCK) == 2
        assert server.metric("pd_query_request_failure_total", **STOCK) == 1
        assert server.metric("pd_inference_count_total", **STOCK) == 2
        assert server.metric("pd_query_request_duration_us_total", **STOCK) > 0
        assert server.metric("pd_inference_duration_us_total", **STOCK) > 0
        port = int(re.search(r"metrics are also on 127.0.0.1:(\d+)", server.log)[1])
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/metrics")
        assert b"pd_inference_count_total" in connection.getresponse().read()
        connection.close()


def test_a_models_name_stays_text_in_the_metrics(affine_model):
    name = 'a "b"\\\n模型'
    with serving("--model", affine_model, "--model_name", name) as server:
        assert server.metric("npu_serving_ready", model=name) == 1


def test_a_fallback_is_told_once_in_the_log_and_shows_in_status_and_metrics(affine_model):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    with serving("--model", affine_model, "--use_ascend_cl", env=hidden) as server:
        [model] = server.status()["models"]
        assert server.metric("npu_serving_fallback") == 1

    assert model["devices"] == ["cpu"]
    assert re.match("NPU: .*no Ascend card.*; GPU: ", model["fallback"])
    [warning] = [line for line in server.log.splitlines() if "WARNING" in line]
    assert model["fallback"] in warning


def test_no_fallback_makes_a_missing_card_an_error(affine_model):
    error = failed_start("--model", affine_model, "--use_ascend_cl", "--no_fallback")

    assert "--no_fallback" in error and "no Ascend card" in error
