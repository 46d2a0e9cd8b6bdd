"""Every protocol shares a model's cache and statistics, and no request is counted twice."""

import asyncio
import time
from types import SimpleNamespace

import numpy as np
import pytest

from npu_serving.core.request import FITS_SIGNATURE, InternalCaller, Request
from npu_serving.core.spec import EngineOptions
from npu_serving.deployment.model import DeployedModel
from npu_serving.deployment.plan import ModelPlan
from npu_serving.fast_path.group_run import GroupRun
from npu_serving.fast_path.response_template import ResponseTemplateCache
from npu_serving.formats.model import read_model
from npu_serving.models.kinds.direct import DirectKind
from npu_serving.models.registry import ModelRegistry
from npu_serving.scheduling.admission import Admission
from tests.end_to_end.cards import on_cards
from tests.fast_path.bursts import burst, first_outputs, kserve
from tests.support import onnx_models, paddle_models
from tests.support.emulator import Emulator
from tests.support.server import INFERENCE, from_json, serving
from tests.support.wire import floats

AFFINE = "/v2/models/affine/infer"


def counted(server):
    """Triton's successes, failures and rows, and then our own count of the requests run."""
    names = ("nv_inference_request_success", "nv_inference_request_failure", "nv_inference_count")
    tritons = [server.metric(name) or server.metric(f"{name}_total") or 0 for name in names]
    return [*tritons, server.metric("npu_serving_requests_total")]


def test_under_model_the_cache_serves_kserves_calls_as_well_as_paddles(affine_model):
    with serving("--model", affine_model, "--request_cache_size", 1 << 20) as server:
        for _ in range(3):
            assert first_outputs([server.post_json(kserve(1, 2, 3, 4), AFFINE)]) == [[2, 4, 6, 8]]
            assert server.predict({"x": np.float32([[1, 2, 3, 4]])})["negated"].sum() == -10

        assert server.metric("npu_serving_batches_total") == 2
        assert counted(server) == [6, 0, 2, 2]
        assert (
            b'nv_cache_num_hits_per_model{model="affine",version="1"} 4'
            in (server.request("GET", "/metrics")[1])
        )


def test_under_model_tritons_metrics_count_paddles_calls_as_well_as_kserves(affine_model):
    with serving("--model", affine_model) as server:
        for size in (1, 1, 10):  # The last goes as a group.
            burst(server, INFERENCE, [{"tensor": [floats(1, 2, 3, 4)]}] * size)
        assert counted(server) == [12, 0, 12, 12]

        burst(server, AFFINE, [kserve(1, 2, 3, 4)])
        assert counted(server) == [13, 0, 13, 13]


@pytest.mark.parametrize("protocol", ["kserve", "paddle"])
def test_a_group_that_fails_and_is_sent_again_one_by_one_is_counted_once(tmp_path, protocol):
    graph = "(float[N, 1] x) => (float[N, 1] y) <float[3] table = {10, 20, 30}>"
    graph += "{ at = Cast<to = 7>(x)  y = Gather(table, at) }"
    with serving("--model", onnx_models.save(tmp_path, "m", graph)) as server:
        for values in ([0], [1], [0, 1, 99, 2]):
            if protocol == "kserve":
                burst(server, "/v2/models/m/infer", map(kserve, values))
            else:
                burst(server, INFERENCE, [{"tensor": [floats(value)]} for value in values])

        assert counted(server) == [5, 1, 5, 5]
        assert server.metric("npu_serving_retries_total") == 4
        assert server.metric("pd_query_request_success_total") == 5
        assert server.metric("pd_query_request_failure_total") == 1
        assert server.metric("npu_serving_requests_in_flight") == 0


def test_of_a_group_only_the_requests_that_fp16_cannot_hold_fall_back(tmp_path):
    graph = "(float[N, 1] x) => (float[N, 1] y) { y = Add(x, x) }"
    with on_cards(Emulator(tmp_path / "host"), onnx_models.save(tmp_path, "m", graph)) as server:
        for values in ([1], [2], [3, 90_000, 4, 80_000]):
            replies = burst(server, "/v2/models/m/infer", map(kserve, values))
            assert first_outputs(replies) == [[2 * value] for value in values]

        assert counted(server) == [6, 0, 6, 6]
        assert server.metric("npu_serving_answered_in_fp32_total") == 2


def test_a_group_that_reaches_a_deployment_that_does_not_batch_is_counted_once(tmp_path):
    path, sent = (
        onnx_models.save(tmp_path, "m", "(float[N, 1] x) => (float[N, 1] y) { y = Neg(x) }"),
        [],
    )
    rows = {"x": np.float32([[[500]], [[501]], [[502]]])}
    codec = SimpleNamespace(
        options=FITS_SIGNATURE,
        wanted=(),
        raw_kinds="",
        encoder=lambda model, seconds: lambda outputs: (outputs["y"].item(), None),
        send=lambda call, body, length: sent.append(body),
        fail=lambda call, error: sent.append(error),
    )

    async def scenario():
        model = DeployedModel(ModelPlan(read_model(path, "m", EngineOptions())))
        registry = ModelRegistry()
        await registry.serve(DirectKind(model))
        served = registry.find("m")
        # The group is formed for a deployment that batches, as it is just before a card fails.
        queue = served.batching_queue({"x": rows["x"][0]}, FITS_SIGNATURE)
        served.batching_queue = lambda inputs, options: queue
        model.main.stop_batching("it is a fallback")
        calls = [SimpleNamespace(gone=False, timeout=None) for _ in range(3)]
        admission = Admission(time.monotonic, 60)
        assert GroupRun(codec, ResponseTemplateCache(), served, admission, calls, rows).start()
        while served.in_flight:
            await asyncio.sleep(0.005)
        await registry.close()
        return served.stats

    stats = asyncio.run(scenario())

    assert sorted(sent) == [-502, -501, -500]
    assert [stats.phases[name].count for name in ("success", "queue", "fail")] == [3, 3, 0]
    assert (stats.batches, stats.rows) == (3, 3)


def test_a_replaced_copy_puts_no_reply_in_the_cache_of_its_successor(tmp_path):
    registry = ModelRegistry(1 << 20)

    async def serve(op):
        graph = f"(float[N, 1] x) => (float[N, 1] y) {{ y = {op}(x) }}"
        spec = read_model(onnx_models.save(tmp_path, op, graph), "m", EngineOptions())
        await registry.serve(DirectKind(DeployedModel(ModelPlan(spec))))
        return registry.find("m")

    async def ask(served):
        done = asyncio.get_running_loop().create_future()
        inputs = {"x": np.float32([[3]])}
        served.submit(Request(inputs, InternalCaller(), done.set_result, time.monotonic() + 60))
        return (await done)["y"].item()

    async def scenario():
        old = await serve("Neg")
        with old.held():
            new = await serve("Abs")
            answers = [await ask(old), await ask(new)]
        await registry.close()
        return answers

    assert asyncio.run(scenario()) == [-3, 3]


def test_a_type_that_kserve_lacks_is_served_to_paddles_clients_and_refused_to_kserves():
    wave = {"name": "z", "shape": [1, 2], "complex64_data": [3, 4, 0, 1]}
    with serving("--model", paddle_models.complex_model(), "--model_name", "m") as server:
        status, reply = server.post_json({"tensor": [wave]}, INFERENCE)
        assert (status, from_json(reply)["size"].tolist()) == (200, [[5, 1]])

        status, reply = server.post_json(kserve(1), "/v2/models/m/infer")
        assert (status, reply["error"]) == (501, "KServe v2 has no complex types")
        assert counted(server) == [1, 1, 1, 1]
