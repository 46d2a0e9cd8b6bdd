import numpy as np
import pytest

from tests.fast_path.bursts import burst, first_outputs, kserve
from tests.support import onnx_models
from tests.support.server import INFERENCE, from_json, serving
from tests.support.triton import Client, Repository, x_to_y
from tests.support.wire import (
    Response,
    brpc_frame,
    brpc_replies,
    connected,
    encoded,
    first_floats,
    floats,
)

LOOK_UP = """(int64[N, 1] x) => (float[N, 1] y) <float[3] table = {10, 20, 30}>
    { y = Gather(table, x) }"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("groups"))
    for name in ("counted", "reloaded"):
        repository.scale(name, 2, x_to_y() + "dynamic_batching {}")
    repository.scale("preferring", 2, x_to_y() + "dynamic_batching { preferred_batch_size: [3] }")
    repository.scale("unbatched", 2, x_to_y() + "dynamic_batching {}")
    repository.onnx("look_up", LOOK_UP, "max_batch_size: 8 dynamic_batching {}")
    with repository.serving("--model-control-mode=explicit", "--load-model=*") as server:
        repository.server = server
        yield repository
    assert "Traceback" not in server.log


def ask(server, model, values, **options):
    width = 1 if model == "look_up" else 4
    documents = [kserve(*[value] * width, **options) for value in values]
    return first_outputs(burst(server, f"/v2/models/{model}/infer", documents))


def teach(server, model):
    for value in range(2):
        ask(server, model, [value])


def test_each_caller_gets_its_own_answer_and_each_is_counted(repository):
    server, client = repository.server, Client(repository.server, "http")
    teach(server, "counted")

    for start in (0, 100, 200):
        values = range(start, start + 20)
        assert ask(server, "counted", values) == [[2 * value] * 4 for value in values]

    assert [client.count("counted", phase) for phase in ("success", "queue", "fail")] == [62, 62, 0]
    assert client.count("counted", "compute_infer") == client.stats("counted")["inference_count"]
    assert client.batches("counted") == {8: 6, 4: 3, 1: 2}


@pytest.mark.parametrize("at", [0, 3], ids=["first", "last"])
def test_a_new_kind_of_request_shares_a_batch_with_known_ones(tmp_path, at):
    documents = [kserve(1, 1, 1, 1)] * 3
    documents.insert(at, kserve(1, 1, 1, 1) | {"id": "new"})
    with serving("--model", onnx_models.affine(tmp_path)) as server:
        teach(server, "affine")
        burst(server, "/v2/models/affine/infer", documents)

        assert Client(server, "http").batches("affine") == {1: 2, 4: 1}


def test_a_configs_preferred_size_still_forms_the_batches(repository):
    teach(repository.server, "preferring")

    for _ in range(3):
        ask(repository.server, "preferring", range(7))

    assert Client(repository.server, "http").batches("preferring") == {3: 6, 1: 5}


@pytest.mark.parametrize(("bad", "status"), [(99, 500), (1.5, 400)], ids=["to run", "to read"])
def test_a_bad_request_fails_alone_and_is_counted_once(repository, bad, status):
    server, client = repository.server, Client(repository.server, "http")
    ask(server, "look_up", [0, 1, 2] * 3, datatype="INT64")
    before = client.count("look_up", "fail")

    answers = ask(server, "look_up", [0, 1, bad, 2], datatype="INT64")

    assert answers == [[10], [20], status, [30]]
    assert client.count("look_up", "fail") == before + 1


@pytest.mark.parametrize("has_config", [True, False], ids=["a repository", "--model"])
def test_a_failed_groups_requests_run_apart_past_the_queues_bound(tmp_path, has_config):
    repository = Repository(tmp_path)
    model = repository.onnx("look_up", LOOK_UP, "max_batch_size: 8 dynamic_batching {}")
    source = ["--model-repository", repository.root] if has_config else ["--model", model]
    named = [] if has_config else ["--model_name", "look_up"]
    with serving(*source, *named, "--max_queue_size", 2) as server:
        for value in (0, 1):
            ask(server, "look_up", [value], datatype="INT64")

        answers = ask(server, "look_up", [0, 1, 99, 2, 1, 0], datatype="INT64")

        assert answers == [[10], [20], 500, [30], [20], [10]]
        assert server.metric("npu_serving_retries_total") == 6


def test_a_known_request_follows_a_reload_and_an_unload(repository):
    server, client = repository.server, Client(repository.server, "http")
    assert ask(server, "reloaded", [1] * 6) == ask(server, "reloaded", [1] * 6) == [[2] * 4] * 6

    repository.scale("reloaded", 5, version=10)
    client.load_model("reloaded")
    replies = burst(server, "/v2/models/reloaded/infer", [kserve(1, 1, 1, 1)] * 6)
    assert first_outputs(replies) == [[5] * 4] * 6
    assert {body["model_version"] for _, body in replies} == {"10"}

    client.unload_model("reloaded")
    assert ask(server, "reloaded", [1] * 6) == [404] * 6


def test_a_model_that_stops_batching_runs_known_requests_apart(repository):
    server, client = repository.server, Client(repository.server, "http")
    ask(server, "unbatched", range(6))
    config = '{"max_batch_size": 1, "backend": "onnxruntime"}'

    client.load_model("unbatched", config=config)

    assert ask(server, "unbatched", range(6)) == [[2 * value] * 4 for value in range(6)]
    assert client.batches("unbatched")[1] == 6


def test_paddles_clients_get_their_own_answers_over_json_and_brpc(affine_server):
    rows = onnx_models.rows(70)
    before = affine_server.metric("pd_query_request_success_total") or 0

    for _ in range(3):
        replies = burst(affine_server, INFERENCE, [{"tensor": [floats(*r.tolist())]} for r in rows])
        assert np.array_equal([from_json(body)["negated"][0] for _, body in replies], -rows)
        with connected(affine_server) as connection:
            frames = [brpc_frame(encoded(floats(*row)), at) for at, row in enumerate(rows)]
            connection.sendall(b"".join(frames))
            for meta, message in brpc_replies(connection, len(rows)):
                answer = first_floats(Response.FromString(message))
                assert answer == list(2 * rows[meta.correlation_id])

    assert affine_server.metric("pd_query_request_success_total") == before + 6 * len(rows)


def test_the_queues_bound_holds_for_known_requests(tmp_path):
    flags = ["--max_queue_size", 4, "--batch_infer_size", 2]
    with serving("--model", onnx_models.slow_by_row(tmp_path), *flags) as server:
        for _ in range(3):
            burst(server, "/v2/models/slow/infer", [kserve(1)])

        answers = first_outputs(burst(server, "/v2/models/slow/infer", map(kserve, range(10))))

    assert answers == [[value] for value in range(6)] + [503] * 4


def test_paddles_known_requests_follow_the_model_that_takes_them(tmp_path):
    repository = Repository(tmp_path)
    repository.scale("first", 2)
    repository.scale("second", 3)
    with repository.serving("--model-control-mode=explicit", "--load-model=first") as server:
        client = Client(server, "http")

        def answers():
            replies = burst(server, INFERENCE, [{"tensor": [floats(1, 1, 1, 1)]}] * 6)
            return {from_json(body)["y"][0, 0] if code == 200 else code for code, body in replies}

        assert answers() == answers() == {2}
        client.load_model("second")
        assert answers() == {400}
        client.unload_model("first")
        assert answers() == answers() == {3}
