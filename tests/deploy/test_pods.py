"""The server, started as the manifests start it. Each has a network namespace, and its cards."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.deploy.container import SECRETS, container_of
from tests.deploy.manifests import (
    inference_service,
    kserve_pod,
    manifest,
    plain_pod,
    repository_service,
)
from tests.support import onnx_models
from tests.support.paddle_models import linear_answer, linear_model
from tests.support.stock_env.once import built_once, set_up

pytestmark = pytest.mark.slow

KSERVE = "kserve==0.21.0"
KEY = SECRETS["npu-serving"]["api-keys"]
ROWS = onnx_models.rows(3, 13)
FP16_ERROR = 2e-3


@pytest.fixture(scope="module")
def kserves_python():
    def build(folder):
        uv = [sys.executable, "-m", "uv"]
        set_up("make an environment", *uv, "venv", "--python", sys.executable, folder / "venv")
        set_up(f"install {KSERVE}", *uv, "pip", "install", "--python", folder / "venv", KSERVE)

    return built_once(KSERVE.replace("==", "-"), build) / "venv/bin/python"


@pytest.fixture(scope="module")
def claims(tmp_path_factory):
    claim = tmp_path_factory.mktemp("claim")
    shutil.copytree(linear_model(), claim / "model")
    (claim / "repository/affine/1").mkdir(parents=True)
    affine = onnx_models.affine(tmp_path_factory.mktemp("onnx"), 13)
    shutil.copy(affine, claim / "repository/affine/1/model.onnx")
    return {"models": claim}


@pytest.fixture(scope="module")
def predictor(claims, tmp_path_factory):
    pod = kserve_pod(inference_service())
    with container_of(pod, claims, tmp_path_factory.mktemp("pod"), card=2) as container:
        yield container


@pytest.fixture(scope="module")
def heard(predictor, kserves_python):
    job = {"address": "127.0.0.1:8080", "model": "example", "rows": ROWS.tolist(), "key": KEY}
    script = Path(__file__).with_name("kserve_client.py")
    return json.loads(predictor.network.run(kserves_python, "-I", script, json.dumps(job)))


def status_of(container):
    [model] = json.loads(container.get("/status", KEY)[1])["models"]
    return model


def infer(container, model, key=KEY):
    tensor = {"name": "x", "datatype": "FP32", "shape": ROWS.shape, "data": ROWS.tolist()}
    status, body = container.network.curl(
        f"http://127.0.0.1:{container.port}/v2/models/{model}/infer",
        *["--header", f"Authorization: Bearer {key}", "--data", json.dumps({"inputs": [tensor]})],
    )
    return status, {each["name"]: each["data"] for each in json.loads(body).get("outputs", [])}


def check_feeds(query, pod, container):
    """Prometheus scrapes by the pod's annotations, and copies its labels with `_` for signs."""
    metric, matchers = re.search(r"(\w+)\{(.*)\}", query).groups()
    labels = {re.sub(r"\W", "_", key): value for key, value in pod["metadata"]["labels"].items()}
    wanted = dict(re.findall(r'(\w+)="([^"]*)"', matchers))
    port = int(pod["metadata"]["annotations"]["prometheus.io/port"])

    assert wanted.items() <= {"namespace": "default", **labels}.items()
    assert f"# TYPE {metric} gauge" in container.get("/metrics", port=port)[1]


@pytest.mark.parametrize("protocol", ["rest", "grpc"])
def test_kserves_client_finds_the_model_ready_under_the_services_name(heard, protocol):
    answers = heard[protocol]

    assert (answers["live"], answers["ready"], answers["model_ready"]) == (True, True, True)
    assert answers["folder_ready"] is False


@pytest.mark.parametrize("protocol", ["rest", "grpc"])
def test_kserves_client_gets_the_cards_answer_to_plain_and_binary_tensors(
    heard, predictor, protocol
):
    plain, binary = heard[protocol]["replies"]

    assert plain == binary
    assert (plain["id"], plain["model"]) == ("from-kserve", "example")
    np.testing.assert_allclose(plain["outputs"]["price"], linear_answer(ROWS), rtol=FP16_ERROR)
    assert status_of(predictor)["batches"]["npu:2"] >= 4


def test_the_services_arguments_reach_the_server(predictor):
    assert status_of(predictor)["max_batch_size"] == 16


def test_the_predictor_passes_its_probes_with_no_key_and_infers_only_with_one(predictor):
    assert predictor.passes("readinessProbe") and predictor.passes("livenessProbe")
    assert infer(predictor, "example", key="another")[0] == 401


def test_the_predictor_gives_what_its_autoscaler_asks_for(predictor):
    service = inference_service()
    [metric] = service["spec"]["predictor"]["autoScaling"]["metrics"]

    check_feeds(metric["external"]["metric"]["query"], kserve_pod(service), predictor)


def test_a_repository_is_served_and_a_services_flag_wins_over_the_runtimes(claims, tmp_path):
    service = repository_service(storageUri="pvc://models/repository", args=["--drain_delay=0"])

    with container_of(kserve_pod(service), claims, tmp_path, card=3) as container:
        status, outputs = infer(container, "affine")
        devices = status_of(container)["devices"]
        container.terminate()
        assert container.server.process.wait(120) == 0, container.server.log

    assert (status, devices) == (200, ["npu:3"])
    assert outputs["doubled"] == pytest.approx(2 * ROWS.ravel(), rel=FP16_ERROR)


def test_the_deployments_pod_serves_and_at_sigterm_is_unready_but_live_and_serving(
    claims, tmp_path
):
    [trigger] = manifest("plain/autoscaler")["spec"]["triggers"]

    with container_of(plain_pod(), claims, tmp_path, card=3) as container:
        assert container.passes("readinessProbe")
        assert status_of(container)["devices"] == ["npu:3"]
        assert infer(container, "model", key="another")[0] == 401
        check_feeds(trigger["metadata"]["query"], plain_pod(), container)

        container.terminate()
        container.server.wait_for(lambda: not container.passes("readinessProbe"))
        assert container.passes("livenessProbe")
        status, outputs = infer(container, "model")

    assert status == 200
    assert outputs["price"] == pytest.approx(linear_answer(ROWS).ravel(), rel=FP16_ERROR)
    assert list((tmp_path / "cache").rglob("*.om"))
