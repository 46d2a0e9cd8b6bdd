"""What a client can observe of Triton, through the real `tritonclient` over both transports."""

import time
import uuid
from contextlib import closing

import numpy as np
import pytest
from tritonclient.grpc import service_pb2
from tritonclient.utils import shared_memory

from tests.support.server import wait_until
from tests.support.triton import (
    GATED,
    TRANSPORTS,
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

LONG = "max_queue_delay_microseconds: 600000000"
RUNNING_SUM = """
    def initialize(self, arguments):
        self.sums = {}

    def execute(self, requests):
        for slot, request in enumerate(requests):
            if get(request, "READY").item():
                before = 0 if get(request, "START").item() else self.sums[slot]
                self.sums[slot] = before + get(request)
        return [reply(y=self.sums.get(slot, get(r))) for slot, r in enumerate(requests)]
"""
COUNT_UP = """
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for number in range(get(request).item()):
                sender.send(reply(y=np.array([number], np.int32)))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def sequences(idle):
    signals = "".join(
        f'control_input {{ name: "{kind}" control {{ kind: CONTROL_SEQUENCE_{kind} '
        "int32_false_true: [0, 1] } } "
        for kind in ("START", "READY")
    )
    return (
        x_to_y(rows=2) + f"sequence_batching {{ max_sequence_idle_microseconds: {idle} {signals} }}"
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = Repository(tmp_path_factory.mktemp("conformance"))
    models.scale("wide", config=x_to_y(dims=[16]), width=16)
    for version, factor in (("1", 1), ("2", 2), ("03", 3)):
        models.scale("versioned", factor, version=version)
    models.scale("double")
    models.scale("triple", 3)
    models.scale("cached", config=x_to_y() + "response_cache { enable: true }")
    steps = ensemble(("double", {"x": "x"}, {"y": "half"}), ("triple", {"x": "half"}, {"y": "y"}))
    models.add("both", x_to_y(rows=4) + steps)
    for name in TRANSPORTS:
        preferring = "dynamic_batching { preferred_batch_size: [4] %s }"
        models.scale(f"four_{name}", config=x_to_y() + preferring % LONG)
    models.scale("lone", config=x_to_y() + preferring % "max_queue_delay_microseconds: 300000")
    pair = "dynamic_batching { preferred_batch_size: [2] max_queue_delay_microseconds: %d }"
    models.python("even", GATED, x_to_y(dims=[-1]) + pair % 200_000)
    ragged = x_to_y(dims=[-1], more="allow_ragged_batch: true")
    models.python("ragged", GATED, ragged + pair % 600_000_000)
    models.python("plain", GATED, x_to_y())
    two = "instance_group { count: 2 kind: KIND_CPU }"
    models.python(
        "two", GATED, x_to_y(rows=1) + two + "dynamic_batching { preserve_ordering: true }"
    )
    levels = "dynamic_batching { priority_levels: 2 default_priority_level: 2 }"
    script = GATED.replace("y=get(request)", "y=np.array([[time.monotonic()]])")
    models.python("ranked", script, x_to_y(rows=1) + levels)
    policy = "dynamic_batching { default_queue_policy { %s } }"
    models.python("short", GATED, x_to_y(rows=1) + policy % "max_queue_size: 2")
    hasty = "default_timeout_microseconds: 600000000 allow_timeout_override: true"
    models.python("hasty", GATED, x_to_y(rows=1) + policy % hasty)
    models.python("sums", RUNNING_SUM, sequences(idle=600_000_000))
    models.python("forgetful", RUNNING_SUM, sequences(idle=100_000))
    models.python("text", GATED, x_to_y("STRING", [-1], rows=0))
    scores = tensor("input", "x", "INT32") + tensor("output", "y", "INT32")
    models.onnx("scores", "(int32[4] x) => (int32[4] y) { y = Identity(x) }", scores)
    decoupled = "model_transaction_policy { decoupled: true }"
    models.python("count_up", COUNT_UP, x_to_y("INT32", [1], rows=0) + decoupled)
    with models.serving("--cache-config=local,size=1048576", "--allow-client-shm=true") as server:
        yield server
    assert "Traceback" not in server.log


def test_max_batch_size_adds_a_batch_axis_and_bounds_it(client):
    [described] = client.document("get_model_metadata", "wide")["inputs"]

    assert list(map(int, described["shape"])) == [-1, 16]
    assert np.array_equal(client.run("wide", {"x": row(1, 16, 8)})["y"], row(2, 16, 8))
    with refused(400, "batch-size must be <= 8"):
        client.run("wide", {"x": row(1, 16, 9)})
    with refused(400, "unexpected shape for input 'x'", "Expected [-1,16], got [16]"):
        client.run("wide", {"x": row(1, 16)[0]})


def test_only_the_latest_well_named_version_is_served(client):
    assert client.document("get_model_metadata", "versioned")["versions"] == ["2"]
    assert np.array_equal(client.run("versioned", {"x": row(1)})["y"], row(2))
    with refused(404, "Request for unknown model"):
        client.run("versioned", {"x": row(1)}, model_version="1")


def test_a_bare_onnx_file_gets_batches_of_four(client):
    config = client.config("double")

    assert config["max_batch_size"] == 4
    assert config["dynamic_batching"]["preferred_batch_size"] == [4]
    assert (config["backend"], config["platform"]) == ("onnxruntime", "onnxruntime_onnx")
    assert config["input"][0]["data_type"] == "TYPE_FP32"


def test_two_instances_run_two_requests_at_once_and_no_more(client, gate):
    sent = [gate.send(client, "two", f"r{number}") for number in range(4)]

    client.wait_for_queue("two", 2)
    wait_until(lambda: len(gate.entered) == 2)
    gate.open()

    assert all(np.array_equal(each.result()["y"], row(1)) for each in sent)


def test_the_default_scheduler_runs_each_request_alone(client, gate):
    before = client.executions("plain")
    sent = [gate.hold(client, "plain"), *(gate.send(client, "plain", f"r{n}") for n in range(5))]
    client.wait_for_queue("plain", 5)
    gate.open()

    assert all(each.result() for each in sent)
    assert client.executions("plain") - before == 6


def test_a_preferred_size_leaves_at_once_as_one_batch(client, transport):
    replies = client.run_together(f"four_{transport}", [{"x": row(n)} for n in range(4)])

    assert [each["y"][0, 0] for each in replies] == [0, 2, 4, 6]
    assert client.batches(f"four_{transport}") == {4: 1}


def test_a_lone_request_waits_out_the_delay(client):
    started = time.monotonic()
    client.run("lone", {"x": row(1)})

    assert time.monotonic() - started >= 0.3


@pytest.mark.parametrize(("model", "executions"), [("even", 2), ("ragged", 1)])
def test_different_lengths_share_a_batch_only_if_ragged(client, model, executions):
    before = client.executions(model)

    replies = client.run_together(model, [{"x": row(3, 3)}, {"x": row(5, 5)}])

    assert [each["y"].tolist() for each in replies] == [[[3] * 3], [[5] * 5]]
    assert client.executions(model) - before == executions


def test_a_higher_priority_overtakes_a_lower(client, gate):
    gate.hold(client, "ranked")
    low = gate.send(client, "ranked", "low", priority=2)
    client.wait_for_queue("ranked", 1)
    high = gate.send(client, "ranked", "high", priority=1)
    client.wait_for_queue("ranked", 2)
    gate.open()

    assert high.result()["y"].item() < low.result()["y"].item()


def test_a_full_queue_refuses_at_once(client, gate):
    sent = [
        gate.hold(client, "short"),
        gate.send(client, "short", "a"),
        gate.send(client, "short", "b"),
    ]
    client.wait_for_queue("short", 2)

    with refused(503, "Exceeds maximum queue size"):
        client.run("short", {"x": row(1)})
    gate.open()
    assert all(each.result() for each in sent)


def test_a_waiter_that_times_out_is_refused_and_never_runs(client, gate):
    held = gate.hold(client, "hasty")

    with refused(503, "Request timeout expired"):
        gate.send(client, "hasty", "late", timeout=50_000).result()
    gate.open()
    held.result()
    client.run("hasty", {"x": row(1)})
    assert gate.entered == {"holder"}


def test_preserved_order_holds_a_fast_reply_behind_a_slow_one_on_a_stream(server, gate):
    client = Client(server, "grpc")
    before = client.executions("two")
    with streaming(server) as (send, receive):
        send("two", {"x": row(1)}, **gate.options("slow"))
        send("two", {"x": row(2)}, request_id="fast")
        wait_until(lambda: client.executions("two") == before + 1)
        gate.open()

        assert [receive()[0].get_response().id for _ in range(2)] == ["slow", "fast"]


def test_preserved_order_holds_across_connections(client, gate):
    before, answered = client.executions("two"), client.count("two", "success")
    slow = gate.hold(client, "two")
    fast = gate.pool.submit(client.run, "two", {"x": row(2)})
    wait_until(lambda: client.executions("two") == before + 1)

    assert client.count("two", "success") == answered
    gate.open()
    assert (slow.result()["y"][0, 0], fast.result()["y"][0, 0]) == (1, 2)


def step(client, model, sequence, value, start=False, end=False):
    flags = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
    return client.run(model, {"x": row(value)}, **flags)["y"][0, 0]


def test_interleaved_sequences_keep_their_own_sums(client):
    assert step(client, "sums", 7, 1, start=True) == 1
    assert step(client, "sums", "seven", 100, start=True) == 100
    assert step(client, "sums", 7, 2) == 3
    assert step(client, "sums", "seven", 200) == 300
    assert step(client, "sums", 7, 3, end=True) == 6
    assert step(client, "sums", "seven", 300, end=True) == 600


def test_a_sequence_needs_an_id_a_start_and_one_row(client):
    with refused(400, "must specify a non-zero or non-empty correlation ID"):
        client.run("sums", {"x": row(1)})
    with refused(400, "must specify the START flag on the first request of the sequence"):
        step(client, "sums", 8, 1)
    with refused(400, "must specify batch-size 1"):
        client.run("sums", {"x": row(1, rows=2)}, sequence_id=8, sequence_start=True)


def test_a_sequence_that_idles_too_long_is_forgotten(client):
    step(client, "forgetful", 9, 1, start=True)
    time.sleep(0.15)

    with refused(400, "START flag"):
        step(client, "forgetful", 9, 1)


def test_one_sequence_more_than_there_are_slots_waits_for_an_end(client, gate):
    step(client, "sums", 1, 1, start=True)
    step(client, "sums", 2, 2, start=True)
    third = gate.pool.submit(step, client, "sums", 3, 30, start=True, end=True)
    client.wait_for_queue("sums", 1)

    assert step(client, "sums", 2, 2) == 4
    assert not third.done()
    assert step(client, "sums", 1, 1, end=True) == 2
    assert third.result() == 30
    assert step(client, "sums", 2, 2, end=True) == 6


def test_an_ensemble_equals_its_members_called_by_hand(client):
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    by_hand = client.run("triple", {"x": client.run("double", {"x": x})["y"]})["y"]
    before = [client.count(name, "success") for name in ("double", "triple", "both")]

    assert np.array_equal(client.run("both", {"x": x})["y"], by_hand)
    assert [client.count(name, "success") - 1 for name in ("double", "triple", "both")] == before


def test_a_warm_up_that_raises_leaves_the_model_unavailable(repository, transport):
    sample = (
        'model_warmup { name: "w" batch_size: 1 inputs { key: "x" value { data_type: TYPE_FP32 '
        "dims: 4 zero_data: true } } }"
    )
    repository.python(
        "cold", "def execute(self, rs): raise ValueError('frozen')", x_to_y() + sample
    )

    with repository.serving("--exit-on-error=false", "--strict-readiness=false") as server:
        client = Client(server, transport)
        [listed] = client.index()
        assert listed["state"] == "UNAVAILABLE"
        assert "the warm-up 'w' failed: ValueError: frozen" in listed["reason"]
        assert not client.is_model_ready("cold")
        assert not server.descendants


def test_a_repeated_request_is_answered_from_the_cache(client, transport):
    x = {"x": row(TRANSPORTS.index(transport))}
    first = client.run("cached", x)
    executions, hits = client.executions("cached"), client.count("cached", "cache_hit")

    assert np.array_equal(client.run("cached", x)["y"], first["y"])
    assert (client.executions("cached"), client.count("cached", "cache_hit")) == (
        executions,
        hits + 1,
    )


def test_without_explicit_control_a_load_is_refused(client):
    for call in (client.load_model, client.unload_model):
        with refused(503, "explicit model load / unload is not allowed"):
            call("double")


def test_every_encoding_gives_the_same_answer(server):
    x = np.random.default_rng(0).normal(size=(3, 16)).astype(np.float32)
    http, grpc = Client(server, "http"), Client(server, "grpc")
    as_json = [http.library.InferRequestedOutput("y", binary_data=False)]
    results = [
        http.infer("wide", http.inputs({"x": x}, binary_data=False), outputs=as_json),
        http.infer("wide", http.inputs({"x": x})),
        grpc.infer("wide", grpc.inputs({"x": x})),
    ]
    for name in ("gzip", "deflate"):
        both_ways = {"request_compression_algorithm": name, "response_compression_algorithm": name}
        results.append(http.infer("wide", http.inputs({"x": x}), **both_ways))
        results.append(grpc.infer("wide", grpc.inputs({"x": x}), compression_algorithm=name))
    typed = service_pb2.ModelInferRequest(model_name="wide")
    typed.inputs.add(name="x", datatype="FP32", shape=x.shape).contents.fp32_contents.extend(x.flat)
    with closing(grpc.connect()) as connected:
        results.append(grpc.library.InferResult(connected._client_stub.ModelInfer(typed)))

    for result in results:
        assert np.array_equal(result.as_numpy("y"), 2 * x)


def test_empty_and_nul_bearing_bytes_survive(client):
    texts = [b"", b"a\0b", b"ends\0\0", b"\xff\xfe", "汉字".encode()]

    assert client.run("text", {"x": np.array(texts, object)})["y"].tolist() == texts


def test_classification_gives_the_highest_values_with_their_indexes(client):
    inputs = client.inputs({"x": np.array([1, 5, 10, 4], np.int32)})
    asked = [client.library.InferRequestedOutput("y", class_count=2)]

    assert client.infer("scores", inputs, outputs=asked).as_numpy("y").tolist() == [b"10:2", b"5:1"]


@pytest.fixture
def region(client):
    name = f"region_{uuid.uuid4().hex}"
    handle = shared_memory.create_shared_memory_region(name, f"/{name}", 32)
    client.register_system_shared_memory(name, f"/{name}", 32)
    yield name, handle
    client.unregister_system_shared_memory()
    shared_memory.destroy_shared_memory_region(handle)


def through_memory(client, name, output_size):
    sent = client.library.InferInput("x", [1, 4], "FP32")
    sent.set_shared_memory(name, 16)
    asked = client.library.InferRequestedOutput("y")
    asked.set_shared_memory(name, output_size, offset=16)
    client.infer("double", [sent], outputs=[asked])


def test_an_output_appears_in_shared_memory(client, region):
    name, handle = region
    shared_memory.set_shared_memory_region(handle, [row(21)])

    through_memory(client, name, 16)

    assert (
        shared_memory.get_contents_as_numpy(handle, np.float32, [8]).tolist() == [21] * 4 + [42] * 4
    )
    assert name in str(client.get_system_shared_memory_status())


def test_a_shared_range_that_does_not_fit_is_refused(client, region):
    name, _ = region

    with refused(400, "Invalid offset + byte size"):
        through_memory(client, name, 17)
    with refused(400, "should be at least 16 bytes"):
        through_memory(client, name, 15)
    with refused(404, "Unable to find"):
        through_memory(client, "another", 16)
    with refused(400, "already in manager"):
        client.register_system_shared_memory(name, f"/{name}", 32)
    with refused(400, "has 32 bytes"):
        client.register_system_shared_memory("longer", f"/{name}", 33)


def test_a_decoupled_model_streams_its_replies_and_then_a_final_flag(server):
    with streaming(server) as (send, receive):
        send("count_up", {"x": np.array([3], np.int32)}, enable_empty_final_response=True)
        results = [receive()[0] for _ in range(4)]

    finals = [each.get_response().parameters["triton_final_response"] for each in results]
    assert [{k: v.tolist() for k, v in arrays_of(each).items()} for each in results] == [
        {"y": [0]}, {"y": [1]}, {"y": [2]}, {}
    ]  # fmt: skip
    assert [each.bool_param for each in finals] == [False, False, False, True]


def test_a_decoupled_model_refuses_a_plain_call(client):
    with refused(501, "decoupled"):
        client.run("count_up", {"x": np.array([3], np.int32)})


def test_at_sigterm_an_accepted_request_completes_and_readiness_fails(repository, transport, gate):
    repository.python("plain", GATED, x_to_y())
    with repository.serving() as server:
        client = Client(server, transport)
        held = gate.hold(client, "plain")

        server.process.terminate()
        wait_until(lambda: not client.is_server_ready())
        with refused(503, "shutting down"):
            client.run("plain", {"x": row(1)})
        gate.open()

        assert np.array_equal(held.result()["y"], row(1))
        assert server.process.wait(60) == 0
