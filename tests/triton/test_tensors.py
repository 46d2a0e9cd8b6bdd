"""What a config does to tensors on their way to a graph and back, and to steps of an ensemble."""

import json
import time

import numpy as np
import onnx
import pytest

from tests.support import paddle_models
from tests.support.server import RefusedError, serving, wait_until
from tests.support.triton import (
    GATED,
    Client,
    Repository,
    arrays_of,
    ensemble,
    refused,
    row,
    streaming,
    tensor,
    x_to_y,
)

PAIRS = "dynamic_batching { preferred_batch_size: [2] max_queue_delay_microseconds: 600000000 }"
DECOUPLED = "model_transaction_policy { decoupled: true }"
REPEAT = """
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for times in (1, 2, 3):
                sender.send(reply(y=get(request) * times))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def add_ragged(models):
    """Each length-ragged `x` comes back doubled, beside the running count of elements."""
    config = (
        "max_batch_size: 4\n"
        + tensor("input", "x", dims=[-1], more="allow_ragged_batch: true")
        + tensor("output", "y", dims=[-1])
        + tensor("output", "end", "INT32", [1], "reshape { shape: [] }")
        + 'batch_input { kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ends" '
        + 'data_type: TYPE_INT32 source_input: "x" }'
        + 'batch_output { target_name: "y" source_input: "x" }'
    )
    graph = (
        "(float[T] x, int32[N] ends) => (float[T] y, int32[N] end) { y = Add(x, x) end = "
        "Identity(ends) }"
    )
    models.onnx("ragged", graph, config + PAIRS)


def add_stateful(models):
    graph = (
        "(float[N, 4] x, float[N, 4] sum) => (float[N, 4] y, float[N, 4] next) { y = Add(x, sum) "
        "next = Identity(y) }"
    )
    state = (
        'state { input_name: "sum" output_name: "next" data_type: TYPE_FP32 dims: 4 '
        'initial_state { name: "first" data_type: TYPE_FP32 dims: 4 %s } }'
    )
    batching = "sequence_batching { max_sequence_idle_microseconds: 600000000 %s %s }"
    models.onnx("direct", graph, x_to_y() + batching % ("direct {}", state % "zero_data: true"))
    oldest = batching % ("oldest { max_candidate_sequences: 16 }", state % 'data_file: "thousands"')
    file = models.onnx("oldest", graph, x_to_y() + oldest)
    (file.parents[1] / "initial_state").mkdir()
    (file.parents[1] / "initial_state" / "thousands").write_bytes(row(1000).tobytes())


def add_ensembles(models):
    two = x_to_y(rows=4) + tensor("output", "z")
    models.python("left", GATED, x_to_y())
    models.python("right", GATED, x_to_y())
    models.add(
        "fan", two + ensemble(("left", {"x": "x"}, {"y": "y"}), ("right", {"x": "x"}, {"y": "z"}))
    )
    backwards = ensemble(("double", {"x": "t"}, {"y": "y"}), ("double", {"x": "x"}, {"y": "t"}))
    models.add("four_times", x_to_y(rows=4) + backwards)
    models.add(
        "nested",
        x_to_y(rows=4)
        + ensemble(("four_times", {"x": "x"}, {"y": "t"}), ("four_times", {"x": "t"}, {"y": "y"})),
    )
    models.python("forgets_z", GATED, two)
    steps = ensemble(
        ("forgets_z", {"x": "x"}, {"y": "t", "z": "z"}),
        ("tolerant", {"x": "t", "z": "z"}, {"y": "y"}),
    )
    models.python("tolerant", GATED, x_to_y() + tensor("input", "z", more="optional: true"))
    models.add("gaps", two + steps)
    models.python("repeat", REPEAT, x_to_y() + DECOUPLED)
    steps = [("double", "x", "a"), ("repeat", "a", "b"), ("double", "b", "y")]
    models.add(
        "streamed", x_to_y(rows=4) + ensemble(*[(m, {"x": i}, {"y": o}) for m, i, o in steps])
    )
    models.add(
        "summed",
        x_to_y(rows=4)
        + ensemble(("double", {"x": "x"}, {"y": "t"}), ("direct", {"x": "t"}, {"y": "y"})),
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = Repository(tmp_path_factory.mktemp("tensors"))
    models.scale("double")
    square = tensor("input", "x", dims=[2, 2], more="reshape { shape: [4] }")
    models.scale(
        "reshaped",
        config="max_batch_size: 2\n"
        + square
        + square.replace("input", "output").replace('"x"', '"y"'),
    )
    models.onnx("scalars", "(float[N] x) => (float[N] y) { y = Neg(x) }")
    models.scale("unbatched", config=x_to_y(dims=[-1, 4], rows=0))
    offered = x_to_y() + tensor("input", "k", dims=[1], more="optional: true")
    file = models.onnx(
        "optional", "(float[N, 4] x, float[1, 1] k) => (float[N, 4] y) { y = Mul(x, k) }", offered
    )
    model = onnx.load(file)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((1, 1), 5, "f"), "k"))
    onnx.save(model, file)
    labelled = (
        "max_batch_size: 2\n"
        + tensor("input", "x")
        + tensor("output", "y", more='label_filename: "labels.txt"')
    )
    labels = models.scale("labelled", config=labelled).parents[1] / "labels.txt"
    labels.write_bytes("\ufeffcat\r\n狗\r\nhen\r\n".encode())
    lookup = (
        "(int64[N, 1] x) => (float[N, 1] y) <float[2] table = {10, 20}> { y = Gather(table, x) }"
    )
    models.onnx("lookup", lookup, "max_batch_size: 4 " + PAIRS)
    # Inside a loop, only a run shows that the rows are boxes.
    boxes = """(float[N, 4] x) => (int64[M, 2] y) <int64 once = {1}, int64[1, 2] none = {0, 0}> {
        y = Loop(once, "", none) <body = step (int64 n, bool go, int64[A, 2] old) =>
            (bool more, int64[B, 2] new) {
                more = Identity(go)  found = NonZero(x)  new = Transpose(found) }> }"""
    models.onnx("boxes", boxes, "max_batch_size: 4 " + PAIRS)
    models.onnx("bare_boxes", boxes)
    models.copy("sequences", paddle_models.lod_model())
    models.copy("price", paddle_models.linear_model())
    add_ragged(models)
    add_stateful(models)
    add_ensembles(models)
    with models.serving() as server:
        yield server
    assert "Traceback" not in server.log


def test_reshape_hides_the_models_shape_from_its_callers(client):
    x = np.arange(8, dtype=np.float32).reshape(2, 2, 2)

    assert np.array_equal(client.run("reshaped", {"x": x})["y"], 2 * x)


def test_a_graph_with_only_a_batch_axis_is_completed_with_a_reshape(client):
    assert client.run("scalars", {"x": row(1, 1, 3)})["y"].tolist() == [[-1]] * 3


def test_with_no_batching_any_first_axis_is_taken_even_none(client):
    for rows in (0, 1, 100):
        assert np.array_equal(
            client.run("unbatched", {"x": row(1, rows=rows)})["y"], row(2, rows=rows)
        )


def test_an_optional_input_may_be_left_out(client):
    assert client.run("optional", {"x": row(1)})["y"][0, 0] == 5
    assert client.run("optional", {"x": row(1), "k": row(7, 1)})["y"][0, 0] == 7


def test_classes_carry_their_labels(client):
    inputs = client.inputs({"x": np.array([[1, 3, 2, 0], [0, 0, 0, 1.65]], np.float32)})

    result = client.infer(
        "labelled", inputs, outputs=[client.library.InferRequestedOutput("y", class_count=2)]
    )

    texts = [[text.decode() for text in each] for each in result.as_numpy("y")]
    assert texts == [["6.000000:1:狗", "4.000000:2:hen"], ["3.300000:3", "0.000000:0:cat"]]


def test_ragged_inputs_are_joined_flat_and_scattered_back(client):
    short, long = client.run_together("ragged", [{"x": row(1, 3)}, {"x": row(2, 5)}])

    assert (short["y"].tolist(), long["y"].tolist()) == ([[2] * 3], [[4] * 5])
    assert (short["end"].item(), long["end"].item()) in [(3, 8), (8, 5)]


def test_a_bad_request_in_a_batch_fails_alone(client, gate):
    good, bad = (
        gate.pool.submit(client.run, "lookup", {"x": row(n, 1, dtype=np.int64)}) for n in (1, 9)
    )

    assert good.result()["y"].item() == 20
    with refused(500, "failed in ONNX Runtime"):
        bad.result()


def test_outputs_whose_rows_are_not_the_batchs_go_to_their_own_callers(client):
    few, many = client.run_together("boxes", [{"x": np.eye(1, 4, dtype="f")}, {"x": row(1)}])

    assert (len(few["y"]), len(many["y"])) == (1, 4)
    assert "dynamic_batching" not in client.config("bare_boxes")


@pytest.mark.parametrize(
    ("model", "first", "scale"), [("direct", 0, 1), ("oldest", 1000, 1), ("summed", 0, 2)]
)
def test_implicit_state_follows_each_sequence(client, gate, model, first, scale):
    def sums(sequence):
        flags = [{"sequence_start": n == 0, "sequence_end": n == 4} for n in range(5)]
        replies = [
            client.run(model, {"x": row(sequence)}, sequence_id=sequence, **each) for each in flags
        ]
        assert all(list(reply) == ["y"] for reply in replies)
        return [reply["y"][0, 0] for reply in replies]

    for sequence, got in enumerate(gate.pool.map(sums, range(1, 13)), start=1):
        assert got == [first + scale * sequence * n for n in range(1, 6)]


def test_an_ensembles_branches_run_at_the_same_time(client, gate):
    sent = gate.send(client, "fan", "both")
    wait_until(lambda: "both" in gate.entered)
    for name in ("left", "right"):
        gate.send(client, name, f"behind_{name}")
        client.wait_for_queue(name, 1)
    gate.open()

    assert list(sent.result()) == ["y", "z"]


def test_a_branch_that_is_not_asked_for_does_not_run(client):
    before = client.executions("left")

    assert list(client.run("fan", {"x": row(1)}, outputs=["z"])) == ["z"]
    assert client.executions("left") == before


def test_ensembles_nest_and_list_their_steps_in_any_order(client):
    assert np.array_equal(client.run("nested", {"x": row(1, rows=3)})["y"], row(16, rows=3))


def test_what_follows_a_decoupled_step_runs_for_each_reply(server):
    with streaming(server) as (send, receive):
        send("streamed", {"x": row(1)}, enable_empty_final_response=True)
        replies = [arrays_of(receive()[0]) for _ in range(4)]

    assert [each["y"][0, 0] for each in replies[:3]] == [4, 8, 12]
    assert replies[3] == {}


def test_paddles_offsets_travel_as_tensors_of_their_own(client):
    words = {
        "words": np.array([[1], [2], [3]], np.float32),
        "words.lod": np.array([0, 1, 3], np.int32),
    }

    reply = client.run("sequences", words)

    assert (reply["sums"].tolist(), reply["doubled.lod"].tolist()) == ([[1], [5]], [0, 1, 3])
    with refused(400, "expected lod offsets that rise"):
        client.run("sequences", {**words, "words.lod": np.array([0, 9], np.int32)})


def test_a_paddle_request_finds_its_model_by_its_tensors(server):
    x = np.ones((9, 13), np.float32)
    words = {"words": np.ones((3, 1), np.float32), "words.lod": [0, 1, 3]}

    np.testing.assert_allclose(
        server.predict({"x": x}, ["price"])["price"], paddle_models.linear_answer(x), rtol=1e-5
    )
    assert server.predict(words, ["doubled"])["doubled.lod"].tolist() == [0, 1, 3]
    with pytest.raises(RefusedError, match=r"all take .*--default_model"):
        server.predict({"x": row(1)}, ["y"])


def test_a_paddle_request_can_name_its_model_in_the_path(server):
    body = {"tensor": [{"alias_name": "x", "elem_type": 1, "shape": [1, 4], "float_data": [1] * 4}]}

    _, reply = server.post_json(body, "/v2/models/nested/GeneralModelService/inference")

    assert reply["outputs"][0]["tensor"][0]["float_data"] == [16] * 4


def test_the_default_model_answers_where_several_could(repository):
    repository.scale("a", 2)
    repository.scale("b", 3)

    with repository.serving("--default_model", "b") as server:
        assert server.predict({"x": row(1)})["y"][0, 0] == 3


def test_a_model_given_by_its_flag_answers_kserve_too(transport):
    x = np.ones((100, 13), np.float32)
    with serving("--model", paddle_models.linear_model(), "--model_name", "uci") as server:
        client = Client(server, transport)
        metadata = client.document("get_model_metadata", "uci")

        assert [each["name"] for each in metadata["outputs"]] == ["price"]
        np.testing.assert_allclose(
            client.run("uci", {"x": x})["price"], paddle_models.linear_answer(x), rtol=1e-5
        )
        assert client.batches("uci") == {100: 1}
        assert abs(int(client.stats("uci")["last_inference"]) / 1e3 - time.time()) < 60
        assert json.loads(server.request("GET", "/v2/models/uci/ready")[1]) == {
            "name": "uci",
            "ready": True,
        }


def test_an_ensemble_goes_on_without_an_output_that_a_step_left_out(client):
    assert list(client.run("gaps", {"x": row(1)})) == ["y"]


def test_a_streams_replies_keep_their_order_across_models_and_errors(server, gate):
    client = Client(server, "grpc")
    before = client.count("double", "success")
    with streaming(server) as (send, receive):
        send("left", {"x": row(1)}, **gate.options("slow"))
        send("absent", {"x": row(1)})
        send("double", {"x": row(1)}, request_id="fast")
        wait_until(lambda: client.count("double", "success") > before)
        gate.open()

        replies = [receive()[0] for _ in range(3)]
    assert [each and each.get_response().id for each in replies] == ["slow", None, "fast"]
