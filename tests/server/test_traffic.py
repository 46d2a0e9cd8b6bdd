"""The histograms, and the gauge that autoscaling sums, for each kind of servable."""

import pytest

from tests.fast_path.bursts import burst, first_outputs, kserve
from tests.support import onnx_models
from tests.support.server import INFERENCE, serving
from tests.support.triton import GATED, Client, Gate, Repository, ensemble, row, x_to_y
from tests.support.wire import floats

IN_FLIGHT = "npu_serving_requests_in_flight"
CALLS_GATED = """
    def execute(self, requests):
        [x], terms = requests[0].inputs(), json.loads(requests[0].parameters())
        call = pb.InferenceRequest("inner", 0, [x], ["y"], "gated", parameters=terms)
        return [pb.InferenceResponse(call.exec().output_tensors())]
"""
# As many rows as it was given, unless their sum passes 900: then only the first.
LOSES_ROWS = """(float[N, 1] x) => (float[N, 1] y) <float much = {900}, int64[1] zero = {0},
    int64[1] one = {1}, int64[1] all = {999}>
    { sum = ReduceSum<keepdims = 0>(x)  is_much = Greater(sum, much)
      end = Where(is_much, one, all)  y = Slice(x, zero, end, zero) }"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("traffic"))
    repository.scale("scale", 2, x_to_y() + "dynamic_batching {}")
    repository.scale("sequenced", 2, x_to_y() + "sequence_batching {}")
    repository.onnx("loses_rows", LOSES_ROWS, x_to_y(dims=[1]) + "dynamic_batching {}")
    repository.python("gated", GATED, x_to_y())
    repository.python("calling", CALLS_GATED, x_to_y())
    repository.add("whole", x_to_y() + ensemble(("gated", {"x": "x"}, {"y": "y"})))
    with repository.serving() as server:
        yield server


def counts(server, model):
    """Requests answered, batches, and their rows."""
    names = ("request_seconds_count", "batch_rows_count", "batch_rows_sum")
    return [server.metric(f"npu_serving_{name}", model=model) for name in names]


def test_a_group_is_one_batch_of_many_requests_and_a_refusal_is_none(server):
    for size in (1, 1, 20):
        burst(server, "/v2/models/scale/infer", [kserve(1, 1, 1, 1)] * size)
    burst(server, "/v2/models/scale/infer", [kserve(1)])

    assert counts(server, "scale") == [22, 5, 22]
    assert server.metric("npu_serving_batch_rows_bucket", model="scale", le="4") == 3
    assert server.metric("npu_serving_queue_seconds_count", model="scale") == 5
    waited, whole = (
        server.metric(f"npu_serving_{name}_seconds_sum", model="scale")
        for name in ("queue", "request")
    )
    assert 0 < waited < whole
    assert server.metric(IN_FLIGHT) == 0


def test_a_sequences_requests_are_counted(server):
    for edge in ("sequence_start", "sequence_end"):
        Client(server, "grpc").run("sequenced", {"x": row(1)}, sequence_id=7, **{edge: True})

    assert counts(server, "sequenced") == [2, 2, 2]


def test_each_caller_is_in_flight_once_at_the_model_that_it_named(server, tmp_path):
    client, gate = Client(server, "http"), Gate(tmp_path)
    held = [gate.hold(client, "gated")]
    held += [gate.send(client, model, model) for model in ("gated", "whole", "calling")]
    client.wait_for_queue("gated", 3)

    in_flight = [server.metric(IN_FLIGHT, model=name) for name in ("gated", "whole", "calling")]
    gate.open()

    assert in_flight == [2, 1, 1]
    assert all(each.result() for each in held)
    assert server.metric(IN_FLIGHT) == 0
    assert [counts(server, name)[0] for name in ("gated", "whole", "calling")] == [4, 1, 1]


def test_a_name_that_a_caller_makes_up_is_never_a_label(server):
    assert server.post_json(kserve(1), "/v2/models/made_up/infer")[0] == 404

    assert b"made_up" not in server.request("GET", "/metrics")[1]


def test_a_group_whose_rows_do_not_match_is_counted_once(server):
    for values in ([1], [2], [500, 501, 502]):
        replies = burst(server, "/v2/models/loses_rows/infer", list(map(kserve, values)))
        assert first_outputs(replies) == [[value] for value in values]

    assert Client(server, "http").count("loses_rows", "success") == 5
    assert server.metric("npu_serving_requests_total", model="loses_rows") == 5
    assert counts(server, "loses_rows") == [5, 5, 5]


def test_a_chain_and_its_links_count_both_protocols_and_the_caches_hits(tmp_path):
    links = [onnx_models.affine(tmp_path), onnx_models.any_width(tmp_path)]
    with serving("--model", *links, "--request_cache_size", 1 << 20) as server:
        for _ in range(2):
            assert server.post_json({"tensor": [floats(1, 2, 3, 4)]}, INFERENCE)[0] == 200
        assert server.post_json(kserve(1, 2, 3, 4), "/v2/models/affine+any_width/infer")[0] == 200
        assert server.post_json(kserve(1, 2, 3, 4), "/v2/models/affine/infer")[0] == 200

        assert counts(server, "affine+any_width") == [3, 0, 0]
        assert counts(server, "affine") == [3, 3, 3]
        assert counts(server, "any_width") == [2, 2, 2]
        assert server.metric(IN_FLIGHT) == 0
