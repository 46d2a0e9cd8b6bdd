"""Paddle Serving 0.9.0's own clients, unchanged."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from tests.support import paddle_models
from tests.support.paths import shared
from tests.support.server import serving
from tests.support.stock import MODES, StockClient

CONFIG = "serving_server_conf.prototxt"


@pytest.fixture(scope="module")
def housing():
    model = shared("models/uci_housing_model")
    with serving("--model", model, "--thread", "10") as server:
        server.config = model / CONFIG
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("shape", "batch"), [((13,), False), ((1, 13), False), ((1, 13), True)])
def test_thirteen_ones_cost_9_476165(housing, mode, shape, batch):
    with StockClient(mode, housing.port, housing.config) as client:
        reply = client.predict({"x": np.ones(shape, "float32")}, ["price"], batch)

    assert reply["price"] == pytest.approx(np.array([[9.476165]]), rel=2e-7)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["http_json", "http_proto"])
def test_gzip_works_both_ways(housing, mode):
    options = {"gzip_request": True, "gzip_response": True}
    with StockClient(mode, housing.port, housing.config, **options) as client:
        reply = client.predict({"x": np.ones((200, 13), "float32")}, ["price"], batch=True)

    assert reply["price"] == pytest.approx(np.full((200, 1), 9.476165))


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_curl_line_of_the_stock_docs_works(housing):
    tensor = {"float_data": [1] * 13, "elem_type": 1, "name": "x", "alias_name": "x"}
    body = {"tensor": [{**tensor, "shape": [1, 13]}], "fetch_var_names": ["price"], "log_id": 0}
    url = f"http://127.0.0.1:{housing.port}/GeneralModelService/inference"

    printed = subprocess.check_output(["curl", "-s", "--noproxy", "*", url, "-d", json.dumps(body)])

    [price] = json.loads(printed)["outputs"][0]["tensor"]
    assert (price["float_data"], price["shape"]) == (pytest.approx([9.476165]), [1, 1])


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_after_a_refusal_the_client_goes_on(housing, mode):
    with StockClient(mode, housing.port, housing.config) as client:
        assert client.predict({"x": np.ones(12, "float32")}, ["price"]) is None
        assert client.predict({"x": np.zeros(13, "float32")}, ["price"])["price"] > 22


@pytest.mark.slow
def test_overload_does_not_make_the_brpc_client_give_the_server_up():
    model = paddle_models.lod_model()
    feed = {"words": np.ones((50_000, 1), "float32"), "words.lod": [0, 50_000]}

    with (
        serving("--model", model, "--max_queue_size", "1") as server,
        StockClient("brpc", server.port, model / CONFIG) as client,
    ):
        client.predict_concurrently([feed] * 96, ["sums"], batch=True)
        assert server.metric("npu_serving_failures_total", cause="overloaded") >= 3
        assert client.predict(feed, ["sums"], batch=True)["sums"].item() == 50_000


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_sequences_go_in_and_come_out_with_their_offsets(lod_server, mode):
    feed = {"words": np.array([[1], [2], [4]], "float32"), "words.lod": [0, 1, 3]}

    with StockClient(mode, lod_server.port, paddle_models.lod_model() / CONFIG) as client:
        reply = client.predict(feed, ["doubled", "sums"], batch=True)

    assert reply["doubled"].ravel().tolist() == [2, 4, 8]
    assert reply["doubled.lod"].tolist() == [0, 1, 3]
    assert reply["sums"].ravel().tolist() == [1, 6]


@pytest.fixture(scope="module")
def lod_server():
    with serving("--model", paddle_models.lod_model()) as server:
        yield server


@pytest.mark.parametrize("offsets", [[0, 2, 1, 3], [0, 9]])
def test_bad_offsets_never_reach_the_worker(lod_server, offsets):
    [worker] = lod_server.workers
    tensor = {"name": "words", "float_data": [1, 2, 4], "shape": [3, 1], "lod": offsets}

    status, reply = lod_server.post_json({"tensor": [tensor]})

    assert status == 400 and str(offsets) in reply["error"]
    assert lod_server.workers == [worker]
    assert lod_server.metric("npu_serving_device_errors_total") == 0
