"""What ensembles give, and how their streams wait for slow steps and clients."""

import http.client
import json
from contextlib import closing
from functools import partial

import grpc
import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc.service_pb2 import ModelInferRequest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub
from tritonclient.utils import InferenceServerException

from npu_serving.core.errors import ServingError
from npu_serving.formats.triton.schema import new_config
from npu_serving.models.contract import Contract
from tests.support.server import wait_until
from tests.support.triton import (
    Client,
    Repository,
    arrays_of,
    ensemble,
    refused,
    streaming,
    tensor,
    x_to_y,
)

ENDS = x_to_y("INT32", [-1], rows=0)
DECOUPLED = "model_transaction_policy { decoupled: true }"
Z = tensor("output", "z", "INT32", [-1])
# It sends 0, 1, 2... up to `x`. A file tells how many it has sent, and another that it has ended.
COUNT = """
    def execute(self, requests):
        for request in requests:
            sender, told = request.get_response_sender(), json.loads(request.parameters())
            for number in range(get(request)[0]):
                if "tally" in told and sender.is_cancelled():
                    break
                sender.send(reply(y=np.full(told.get("width", 1), number, np.int32)))
                if "tally" in told:
                    with open(told["tally"], "a") as file:
                        file.write(".")
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
# It gives `y` and never `z`. It may wait for a gate, call `count`, or name a sequence.
STEP = """
    def execute(self, requests):
        [request] = requests
        x, told = get(request), json.loads(request.parameters())
        while "gate" in told and not os.path.exists(told["gate"]):
            time.sleep(0.005)
        if told.get("calls_back"):
            one = [pb.Tensor("x", np.int32([1]))]
            call = pb.InferenceRequest(model_name="count", inputs=one, requested_output_names=["y"])
            assert not any(each.has_error() for each in call.exec(decoupled=True))
        if told.get("renames"):
            y = pb.Tensor("y", np.int32([request.correlation_id(), request.flags()]))
            return [pb.InferenceResponse([y], parameters={"sequence_id": 9, "sequence_end": True})]
        return [reply(y=x)]
"""
# It reads a stream of `count`, after the gate has opened. It may read only the first response.
READER = """
    def execute(self, requests):
        [request] = requests
        told = json.loads(request.parameters())
        call = pb.InferenceRequest("", 0, request.inputs(), ["y"], "count", parameters=told)
        streams = [call.exec(decoupled=True) for _ in range(told.get("streams", 1))]
        while "gate" in told and not os.path.exists(told["gate"]):
            time.sleep(0.005)
        read = [next(streams[0])] if "drops" in told else [r for s in streams for r in s]
        return [reply(y=[t.as_numpy()[0] for r in read for t in r.output_tensors()])]
"""


def chain(*names, limit=0):
    ends = ["x", *(f"t{n}" for n in range(len(names) - 1)), "y"]
    steps = [(name, {"x": ends[n]}, {"y": ends[n + 1]}) for n, name in enumerate(names)]
    limited = f"ensemble_scheduling {{ max_inflight_requests: {limit}"
    return ENDS + ensemble(*steps).replace("ensemble_scheduling {", limited)


def add_models(models):
    models.python("count", COUNT, ENDS + DECOUPLED)
    labelled = ENDS.replace('name: "y"', 'name: "y" label_filename: "names"')
    (models.python("step", STEP, labelled + Z).parents[1] / "names").write_text("cat\ndog\n")
    models.python("reader", READER, ENDS)
    models.add("plain", chain("step"))
    models.add("nested", chain("plain", "plain"))
    models.add("stream", chain("count", "step"))
    models.add("limited", chain("count", "step", limit=2))
    models.add("limited_plain", chain("step", limit=2))
    models.add("only_count", chain("count"))
    models.add("outer", chain("only_count", "plain"))
    models.add("twice", chain("count", "count"))
    first = ("step", {"x": "x"}, {"y": "y", "z": "t"})
    models.add("needs_z", ENDS + Z + ensemble(first, ("step", {"x": "t"}, {"y": "z"})))
    models.add("gives_z", ENDS + Z + ensemble(("step", {"x": "x"}, {"y": "y", "z": "z"})))
    return models


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its queues are shorter than the number of replies that a stream has under way."""
    models = add_models(Repository(tmp_path_factory.mktemp("ensembles")))
    with models.serving("--max_queue_size=8") as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def with_front_ends(tmp_path_factory):
    models = add_models(Repository(tmp_path_factory.mktemp("front_ends")))
    with models.serving("--workers=2", "--request_timeout=2") as server:
        yield server


@pytest.fixture
def told(tmp_path):
    """The parameters that hold `step` at a gate, and have `count` keep a tally."""
    (tmp_path / "tally").touch()
    yield {"gate": str(tmp_path / "gate"), "tally": str(tmp_path / "tally")}
    (tmp_path / "gate").touch()


def x(*values):
    return {"x": np.int32(values)}


def request_of(model, value):
    request = ModelInferRequest(model_name=model)
    request.inputs.add(name="x", datatype="INT32", shape=[1]).contents.int_contents.append(value)
    return request


def numbers(receive, count):
    replies = [receive() for _ in range(count)]
    assert [error for _, error in replies if error] == []
    return [arrays_of(result)["y"][0] for result, _ in replies]


def settled_tally(server, path):
    """How many replies `count` has sent, once that stays the same over many other calls."""
    sizes = []

    def has_settled():
        sizes.append(server.is_ready() and path.stat().st_size)
        return sizes[-1] and sizes[-15:] == sizes[-1:] * 15

    wait_until(has_settled)
    return sizes[-1]


def queued(server):
    return server.metric("nv_inference_pending_request_count", model="step")


def is_idle(server):
    names = ("nv_inference_pending_request_count", "npu_serving_requests_in_flight")
    return not any(map(server.metric, names))


@pytest.mark.parametrize("model", ["plain", "nested"])
def test_an_output_has_the_labels_of_the_member_that_gives_it(client, model):
    asked = [client.library.InferRequestedOutput("y", class_count=1)]

    result = client.infer(model, client.inputs(x(1, 2)), outputs=asked)

    assert result.as_numpy("y").tolist() == [b"2:1:dog"]


def test_a_step_that_lacks_a_required_tensor_fails_the_request(client):
    with refused(400, "missing required input(s) ['x']"):
        client.run("needs_z", x(1))


def test_an_output_that_no_step_gave_is_left_out(client):
    assert list(client.run("gives_z", x(1))) == ["y"]
    assert client.run("gives_z", x(1), outputs=["z"]) == {}


def test_a_steps_response_can_put_later_steps_in_another_sequence(client):
    options = {"sequence_id": 5, "sequence_start": True, "parameters": {"renames": True}}

    assert client.run("plain", x(0), **options)["y"].tolist() == [5, 1]
    assert client.run("nested", x(0), **options)["y"].tolist() == [9, 2]


def test_the_largest_sequence_id_comes_back_unchanged(server):
    request = request_of("plain", 1)
    request.parameters["sequence_id"].uint64_param = 2**64 - 1

    with grpc.insecure_channel(f"127.0.0.1:{server.port}") as link:
        reply = GRPCInferenceServiceStub(link).ModelInfer(request)

    assert reply.parameters["sequence_id"].uint64_param == 2**64 - 1


@pytest.mark.parametrize(("model", "ahead"), [("stream", 32), ("outer", 32), ("limited", 2)])
def test_a_slow_step_holds_the_sender_and_loses_nothing(server, told, tmp_path, model, ahead):
    with streaming(server) as (send, receive):
        send(model, x(200), parameters=told)
        wait_until(lambda: (tmp_path / "tally").stat().st_size >= ahead)

        assert settled_tally(server, tmp_path / "tally") == ahead
        (tmp_path / "gate").touch()
        assert numbers(receive, 200) == list(range(200))


def test_max_inflight_requests_is_shared_by_all_callers(server, told, tmp_path):
    with streaming(server) as (send, receive):
        for number in range(6):
            send("limited_plain", x(number), parameters=told)
        in_flight = "npu_serving_requests_in_flight"
        wait_until(lambda: server.metric(in_flight, model="limited_plain") == 6)

        # One runs, one is in the member's queue, and four wait in the ensemble.
        assert queued(server) == 1
        (tmp_path / "gate").touch()
        assert numbers(receive, 6) == list(range(6))


@pytest.mark.parametrize("model", ["stream", "limited"])
def test_a_caller_that_leaves_frees_the_sender_and_the_queues(server, told, tmp_path, model):
    with streaming(server) as (send, _):
        send(model, x(10**9), parameters=told)
        wait_until(lambda: (tmp_path / "tally").stat().st_size >= 2)

    with streaming(server) as (send, receive):
        send("count", x(1))
        assert numbers(receive, 1) == [0]
    wait_until(lambda: not queued(server))
    (tmp_path / "gate").touch()
    wait_until(lambda: is_idle(server))


def test_new_streams_are_refused_while_a_step_has_too_many_replies(server, told, tmp_path):
    with streaming(server) as (send, receive):
        for streams in range(1, 9):
            send("stream", x(32), parameters=told)
            wait_until(lambda n=streams: queued(server) == 32 * n - 1)
        send("stream", x(1))

        assert "Exceeds maximum queue size" in receive()[1].message()
        (tmp_path / "gate").touch()
        assert numbers(receive, 256) == list(range(32)) * 8


def test_a_model_whose_replies_come_back_to_it_does_not_deadlock(server):
    with streaming(server) as (send, receive):
        send("twice", x(40))
        assert numbers(receive, 780) == [n for end in range(40) for n in range(end)]
        send("stream", x(40), parameters={"calls_back": True})
        assert numbers(receive, 40) == list(range(40))


@pytest.mark.slow
def test_a_stream_may_outlast_the_request_timeout(with_front_ends, told, tmp_path):
    client = Client(with_front_ends, "http")
    with streaming(with_front_ends) as (send, receive):
        send("stream", x(50), parameters=told)
        wait_until(lambda: (tmp_path / "tally").stat().st_size >= 32)
        with pytest.raises(InferenceServerException, match="deadline passed"):
            client.run("step", x(1))

        assert client.is_model_ready("count")
        (tmp_path / "gate").touch()
        assert numbers(receive, 50) == list(range(50))


def events_of(server, model, count, parameters):
    """The first number of each event. Nothing is read until it is asked for."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as link:
        body = json.dumps({"x": count, "parameters": parameters})
        link.request("POST", f"/v2/models/{model}/generate_stream", body)
        for line in link.getresponse():
            if line.strip():
                yield json.loads(line.removeprefix(b"data: "))["y"][0]


def messages_of(server, model, count, parameters):
    """The same over gRPC. The stock client would read on in a thread."""
    request = request_of(model, count)
    request.parameters["width"].int64_param = parameters["width"]
    request.parameters["tally"].string_param = parameters["tally"]
    with grpc.insecure_channel(f"127.0.0.1:{server.port}", [("grpc.http2.bdp_probe", 0)]) as link:
        for reply in GRPCInferenceServiceStub(link).ModelStreamInfer(iter([request]), timeout=60):
            yield np.frombuffer(reply.infer_response.raw_output_contents[0], np.int32)[0]


@pytest.mark.parametrize("replies_of", [events_of, messages_of])
@pytest.mark.parametrize(("which", "model"), [("server", "stream"), ("with_front_ends", "count")])
def test_a_slow_client_holds_the_sender_and_loses_nothing(
    request, tmp_path, replies_of, which, model
):
    server, tally = request.getfixturevalue(which), tmp_path / "tally"
    tally.touch()
    replies = replies_of(server, model, 400, {"width": 1 << 15, "tally": str(tally)})

    assert next(replies) == 0
    assert settled_tally(server, tally) < 400
    assert list(replies) == list(range(1, 400))


@pytest.mark.parametrize("replies_of", [events_of, messages_of])
@pytest.mark.parametrize(("which", "model"), [("server", "outer"), ("with_front_ends", "count")])
def test_a_client_that_stops_reading_stalls_no_other_and_loses_nothing(
    request, tmp_path, replies_of, which, model
):
    server, tally = request.getfixturevalue(which), tmp_path / "tally"
    tally.touch()
    replies = replies_of(server, model, 200, {"width": 1 << 15, "tally": str(tally)})
    assert next(replies) == 0

    with streaming(server) as (send, receive):
        send("count", x(2))
        assert numbers(receive, 2) == [0, 1]
    assert list(replies) == list(range(1, 200))


def test_a_model_that_reads_a_stream_slowly_holds_its_sender(server, told, tmp_path):
    with streaming(server) as (send, receive):
        send("reader", x(200), parameters=told | {"width": 1 << 15})
        wait_until(lambda: (tmp_path / "tally").stat().st_size >= 60)

        assert settled_tally(server, tmp_path / "tally") < 200
        (tmp_path / "gate").touch()
        assert arrays_of(receive()[0])["y"].tolist() == list(range(200))


def test_a_stream_that_a_model_does_not_read_holds_nothing_for_ever(server):
    client, wide = Client(server, "grpc"), {"width": 1 << 15}
    successes = partial(client.count, "count", "success")
    wait_until(lambda: is_idle(server))
    before = successes()

    both = client.run("reader", x(200), parameters=wide | {"streams": 2})
    assert both["y"].tolist() == list(range(200)) * 2
    assert client.run("reader", x(200), parameters=wide | {"drops": True})["y"].tolist() == [0]
    wait_until(lambda: successes() == before + 3)


def test_an_outputs_reshape_needs_only_the_right_number_of_values():
    text = tensor("output", "y", dims=[2, 2], more="reshape { shape: [4] }")
    contract = Contract(text_format.Parse(text, new_config()), True, ())

    assert contract.for_caller({"y": np.zeros((4, 1))}, ())["y"].shape == (2, 2)
    with pytest.raises(ServingError, match="reshape does not fit"):
        contract.for_caller({"y": np.zeros((4, 4))}, ())
