"""A config that asks for batching is held to what the model's graph shows."""

import numpy as np
import pytest

from tests.support.triton import Client, tensor, x_to_y

pytestmark = pytest.mark.slow

BATCHING = "dynamic_batching { max_queue_delay_microseconds: 200000 }"
FEEDS = [{"x": np.float32([[1, 2, 3, 4]]) * n} for n in (1, 2)]


def test_it_is_refused_if_an_outputs_first_axis_is_not_the_batch(repository):
    graph = "(float[N, 4] x) => (float[A, B] y) { y = Transpose(x) }"
    ends = tensor("input", "x") + tensor("output", "y", dims=[-1])
    repository.onnx("turned", graph, f"max_batch_size: 4\n{ends}{BATCHING}")
    repository.scale("other")

    with repository.serving("--exit-on-error=false", "--strict-readiness=false") as server:
        error = server.status()["repository"]["errors"]["turned"]

    assert "config.pbtxt:4: dynamic_batching: the first axis of output 'y' is not the" in error


def test_requests_run_apart_if_the_graph_mixes_their_rows(repository):
    graph = """(float[N, 4] x) => (float[N, 4] y)
        { [centre] mean = ReduceMean<axes = [0]>(x)  y = Sub(x, mean) }"""
    repository.onnx("m", graph, x_to_y(rows=2) + BATCHING)

    with repository.serving() as server:
        replies = Client(server, "http").run_together("m", FEEDS)
        assert "'centre'" in server.status()["models"][0]["unbatched_because"]

    assert [each["y"].tolist() for each in replies] == [[[0, 0, 0, 0]]] * 2
