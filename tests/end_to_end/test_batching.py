from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import onnx_models, paddle_models
from tests.support.server import as_json, serving
from tests.support.wire import Response, brpc_frame, brpc_replies, connected, encoded


def at_once(server, feeds):
    """One write, so that the server reads them all before it runs any. Floats, or an error."""
    frames = [brpc_frame(encoded(*as_json(feed)["tensor"]), id) for id, feed in enumerate(feeds)]
    with connected(server) as connection:
        connection.sendall(b"".join(frames))
        replies = sorted(brpc_replies(connection, len(feeds)), key=lambda r: r[0].correlation_id)
    return [meta.response.error_text or _first_output(message) for meta, message in replies]


def _first_output(message):
    tensor = Response.FromString(message).outputs[0].tensor[0]
    return np.reshape(tensor.float_data, tensor.shape).astype("float32").tolist()


def test_eight_rows_then_two_then_eight_are_each_as_they_are_alone(affine_server):
    for seed, count in enumerate([8, 2, 8]):
        x = onnx_models.rows(count, seed=seed)

        assert np.array_equal(affine_server.predict({"x": x})["doubled"], 2 * x)


def test_a_detector_is_not_batched_and_each_caller_gets_all_of_its_own_boxes():
    none, two, one, five = ([0.1] * (5 - count) + [0.9] * count for count in (0, 2, 1, 5))
    scores = [np.array([row], "float32") for row in (none, two, one, five)]

    with serving("--model", paddle_models.boxes_model()) as server:
        answers = at_once(server, [{"scores": each} for each in scores])
        assert "NonZero" in server.status()["models"][0]["unbatched_because"]

    assert answers == [paddle_models.boxes_answer(each).tolist() for each in scores]


def test_a_model_that_mixes_its_rows_only_for_large_values_is_not_batched(tmp_path):
    graph = """(float[N, 2] x) => (float[N, 2] y) <float least = {100.0}>
        { [peak] most = ReduceMax(x)  scale = Max(most, least)  y = Div(x, scale) }"""

    with serving("--model", onnx_models.save(tmp_path, "scaled", graph)) as server:
        answers = at_once(server, [{"x": np.float32([row])} for row in ([25, 50], [400, 800])])
        (status,) = server.status()["models"]

    assert answers == [[[0.25, 0.5]], [[0.5, 1]]]
    assert status["max_batch_size"] == 1
    assert "ReduceMax node 'peak'" in status["unbatched_because"]


def test_a_request_that_the_engine_refuses_fails_alone_in_its_batch():
    with serving("--model", paddle_models.lookup_model()) as server:
        one, bad, three = at_once(server, [{"ids": np.array([[id]])} for id in (1, 99, 3)])
        assert server.metric("npu_serving_retries_total") == 3

    assert (one, three) == ([[[10]]], [[[30]]])
    assert "99" in bad


def test_requests_of_different_widths_are_never_padded_into_one_batch(tmp_path):
    feeds = [{"x": np.ones((1, width), "float32")} for width in (2, 4, 2, 4)]

    with serving("--model", onnx_models.any_width(tmp_path)) as server:
        assert at_once(server, feeds) == [[[1] * 2], [[1] * 4]] * 2
        assert server.metric("npu_serving_batches_total") == 2


def test_batch_infer_size_bounds_a_batch(affine_model):
    with serving("--model", affine_model, "--batch_infer_size", "2") as server:
        at_once(server, [{"x": onnx_models.rows(1)}] * 6)

        assert server.metric("npu_serving_batches_total") == 3


def test_past_the_queues_bound_callers_are_refused_and_the_rest_are_served(affine_model):
    with serving("--model", affine_model, "--max_queue_size", "2") as server:
        answers = at_once(server, [{"x": np.ones((1, 4), "float32")}] * 4)

    assert answers[:2] == [[[2, 2, 2, 2]]] * 2
    assert all("--max_queue_size" in answer for answer in answers[2:])


def test_a_request_that_waits_past_its_deadline_is_told_so(tmp_path):
    flags = ["--batch_infer_size", "1", "--request_timeout", "0.05"]

    with serving("--model", onnx_models.slow(tmp_path), *flags) as server:
        answers = at_once(server, [{"x": np.ones((1, 1), "float32")}] * 10)

    assert "deadline passed" in answers[-1]


@pytest.mark.parametrize("backend", ["onnxruntime", "paddle"])
def test_sixteen_callers_each_get_their_own_rows(backend):
    feeds = [onnx_models.rows(1 + seed % 3, 13, seed) for seed in range(160)]
    flags = ["--backend", backend, "--runtime_thread_num", "2"]

    with serving("--model", paddle_models.linear_model(), *flags) as server:
        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(lambda x: server.predict({"x": x})["price"], feeds))
        assert server.status()["models"][0]["backend"] == backend

    for x, answer in zip(feeds, answers, strict=True):
        assert answer == pytest.approx(paddle_models.linear_answer(x), rel=1e-5)
