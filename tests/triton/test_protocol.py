"""KServe v2 beyond what `tritonclient` shows: raw requests, bad ones, metrics and settings."""

import gzip
import json
import re
import socket
import struct
import subprocess
import sys
from contextlib import closing

import grpc
import numpy as np
import psutil
import pytest
from tritonclient.grpc import service_pb2
from tritonclient.utils import triton_to_np_dtype

from npu_serving.protocols.kserve.inference import classify
from tests.support.namespace import Namespace
from tests.support.server import SERVE, running, serving
from tests.support.triton import GATED, Client, Repository, refused, row, streaming, tensor, x_to_y

TYPES = [
    *("BOOL", "FP16", "FP32", "FP64", "BF16"),
    *(f"{sign}INT{bits}" for sign in ("U", "") for bits in (8, 16, 32, 64)),
]
SPELL = """
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for letter in get(request).item().decode():
                error = pb.InferenceResponse(error=pb.TritonError("no digits"))
                sender.send(error if letter.isdigit() else reply(y=[letter.encode()]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
X = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}
BARE = {key: value for key, value in X.items() if key != "data"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = Repository(tmp_path_factory.mktemp("protocol"))
    models.scale("double", config=x_to_y() + 'metric_tags { key: "team" value: "a\\"b" }')
    models.scale("counted")
    models.scale("large", config=x_to_y(dims=[-1, 4], rows=0))
    models.scale("名 字")
    ends = "".join(
        tensor("input", kind, kind, [-1], "optional: true")
        + tensor("output", f"{kind}_out", kind, [-1])
        for kind in TYPES
    )
    echo = (
        "def execute(self, rs):\n    return [reply(**{t.name() + '_out': t.as_numpy() for t in "
        "r.inputs()}) for r in rs]"
    )
    models.python("types", echo, ends)
    models.python("text", GATED, x_to_y("STRING", [1], rows=0))
    models.python(
        "spell",
        SPELL,
        x_to_y("STRING", [1], rows=0) + "model_transaction_policy { decoupled: true }",
    )
    latencies = (
        "--metrics-config=summary_latencies=true",
        "--metrics-config=histogram_latencies=true",
    )
    with models.serving("--id", "ours", *latencies) as server:
        yield server
    assert "Traceback" not in server.log


def infer(server, model="double", **document):
    return server.post_json(document, f"/v2/models/{model}/infer")


def binary(server, document, data, model="double"):
    header = json.dumps(document).encode() if document else b""
    headers = {"Inference-Header-Content-Length": str(len(header))}
    return server.request("POST", f"/v2/models/{model}/infer", header + data, headers)


def test_the_server_describes_itself(client):
    metadata = client.document("get_server_metadata")

    assert metadata["name"] == "ours"
    assert {"classification", "binary_tensor_data", "statistics"} <= set(metadata["extensions"])
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("名 字") and not client.is_model_ready("double", "2")


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_comes_back_as_it_went(client, kind):
    dtype = np.dtype(triton_to_np_dtype(kind))
    ends = [np.iinfo(dtype).min, np.iinfo(dtype).max] if dtype.kind in "iu" else [0, 1.5]
    values = np.array(ends, dtype)

    got = client.run("types", {kind: values})[f"{kind}_out"]
    _, reply = infer(
        client.server,
        "types",
        inputs=[{"name": kind, "datatype": kind, "shape": [2], "data": values.tolist()}],
    )

    assert (got.dtype, got.tolist()) == (dtype, values.tolist())
    assert reply["outputs"][0]["data"] == values.tolist()


def test_json_may_nest_and_hold_nan_and_the_id_comes_back(server):
    status, reply = infer(
        server, id="mine", inputs=[{**X, "data": [[1, float("nan"), float("-inf"), 4]]}]
    )

    assert (status, reply["id"], reply["model_name"], reply["model_version"]) == (
        200,
        "mine",
        "double",
        "1",
    )
    np.testing.assert_array_equal(reply["outputs"][0]["data"], [2, np.nan, -np.inf, 8])


def test_a_body_may_be_one_raw_tensor(server):
    status, body = binary(server, None, row(3).tobytes())

    assert (status, body[-16:]) == (200, row(6).tobytes())


def test_a_reply_is_compressed_as_the_client_prefers(server):
    _, body = server.request(
        "POST",
        "/v2/models/double/infer",
        json.dumps({"inputs": [X]}),
        {"Accept-Encoding": "deflate;q=0.5, gzip"},
    )

    assert json.loads(gzip.decompress(body))["outputs"][0]["data"] == [2, 4, 6, 8]


def test_a_tensor_of_twelve_mebibytes_is_served(client):
    x = np.random.default_rng(0).random((3 << 18, 4), np.float32)

    assert np.array_equal(client.run("large", {"x": x})["y"], 2 * x)


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ({}, '"inputs" list'),
        ({"inputs": []}, "missing required input(s) ['x']"),
        ({"inputs": [5]}, "expected a JSON object"),
        ({"inputs": [X, X]}, "already exists"),
        ({"inputs": [{**X, "name": "z"}]}, "unexpected inference input 'z'"),
        (
            {"inputs": [{**X, "datatype": "INT32"}]},
            "data-type is 'INT32', but model 'double' expects 'FP32'",
        ),
        ({"inputs": [{**X, "datatype": "FLOAT"}]}, "is not a datatype"),
        ({"inputs": [{**X, "shape": [-1, 4]}]}, "none negative"),
        ({"inputs": [{**X, "shape": [1.0, 4]}]}, "whole numbers"),
        ({"inputs": [{**X, "shape": [1] * 1000}]}, "up to 16"),
        ({"inputs": [{**X, "shape": [2**29, 4]}]}, "but 'data' has 4"),
        ({"inputs": [{**X, "shape": [0, 4], "data": []}]}, "at least 1"),
        ({"inputs": [{**X, "data": ["1", 2, 3, 4]}]}, "expected FP32 values"),
        ({"inputs": [{**X, "data": [[1, 2], 3, 4, None]}]}, "expected FP32 values"),
        ({"inputs": [BARE]}, "needs its values"),
        ({"inputs": [X], "outputs": [{"name": "z"}]}, "unexpected inference output 'z'"),
        ({"inputs": [X], "parameters": {"priority": -1}}, "'priority' is a whole number"),
        ({"inputs": [X], "parameters": {"mine": {}}}, "a bool, a number or a string"),
        ({"inputs": [X], "id": 5}, "'id'"),
        ({"inputs": [X], "parameters": {"triton_mine": 1}}, "are reserved"),
        ({"inputs": [X], "parameters": {"sequence_id": "s" * 129}}, "longer than 128"),
        ({"inputs": [{**X, "datatype": "BOOL", "data": [0, 1, 2, 1]}]}, "expected BOOL values"),
    ],
)
def test_a_bad_request_gets_400_with_the_cause(server, document, words):
    status, reply = infer(server, **document)

    assert status == 400
    assert words in reply["error"]


@pytest.mark.parametrize(
    ("model", "changes", "claimed", "data"),
    [
        ("double", {}, 15, bytes(15)),
        ("double", {}, 16, bytes(15)),
        ("double", {}, 16, bytes(17)),
        ("double", {"shape": [2**29, 4]}, 2**33, bytes(16)),
        ("text", {"datatype": "BYTES", "shape": [1]}, 5, struct.pack("<I", 2**32 - 1) + b"a"),
        ("text", {"datatype": "BYTES", "shape": [2**31]}, 4, bytes(4)),
    ],
)
def test_a_byte_count_that_does_not_match_gets_400_and_no_memory(
    server, model, changes, claimed, data
):
    before = psutil.Process(server.process.pid).memory_info().vms
    sent = {**BARE, **changes, "parameters": {"binary_data_size": claimed}}

    status, body = binary(server, {"inputs": [sent]}, data, model)

    assert status == 400
    assert re.search(b"byte size mismatch|additional input data", body)
    assert psutil.Process(server.process.pid).memory_info().vms - before < 100 << 20


@pytest.mark.parametrize(
    ("shape", "raw"),
    [([1, 4], [bytes(15)]), ([2**29, 4], [bytes(16)]), ([1, 4], [bytes(16)] * 2), ([1, 4], [])],
)
def test_bad_sizes_over_grpc_are_invalid_arguments(server, shape, raw):
    request = service_pb2.ModelInferRequest(model_name="double", raw_input_contents=raw)
    request.inputs.add(name="x", datatype="FP32", shape=shape)

    with (
        closing(Client(server, "grpc").connect()) as client,
        pytest.raises(grpc.RpcError) as caught,
    ):
        client._client_stub.ModelInfer(request)

    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_an_unknown_path_is_404_and_a_wrong_method_405(server):
    assert server.request("GET", "/v2/models/double/nothing")[0] == 404
    assert server.request("GET", "/v2/models/double/infer")[0] == 405
    assert server.request("GET", "/v2/models/double/versions/one")[0] == 400


def test_shared_memory_is_off_unless_allowed(client):
    with refused(400, "--allow-client-shm"):
        client.register_system_shared_memory("r", "/r", 8)


def test_a_stream_outlives_an_error_and_takes_more_than_a_queue_holds(server):
    with streaming(server) as (send, receive):
        send("absent", {"x": row(1)})
        assert "Request for unknown model" in receive()[1].message()
        for number in range(1500):
            send("double", {"x": row(number)})

        assert {receive()[0].as_numpy("y")[0, 0] for _ in range(1500)} == set(range(0, 3000, 2))


def test_a_stream_ends_with_a_status_if_its_client_asks(server):
    with streaming(server, headers={"triton_grpc_error": "true"}) as (send, receive):
        send("absent", {"x": row(1)})

        assert receive()[1].status() == "StatusCode.NOT_FOUND"


def test_an_output_that_is_named_comes_once_and_as_json(server):
    mixed, binary_for_all = {**X, "data": [1, [2, [3]], 4]}, {"binary_data_output": True}

    _, reply = infer(server, inputs=[mixed], outputs=[{"name": "y"}] * 2, parameters=binary_for_all)

    assert [each["data"] for each in reply["outputs"]] == [[2, 4, 6, 8]]


def test_an_empty_output_has_its_rows_and_no_classes():
    assert classify("y", np.zeros((2, 0), "f"), 3, None, has_rows=True).shape == (2, 0)


def test_generate_fills_the_batch_axis_if_no_other_is_open(server):
    _, reply = server.post_json({"x": [1] * 8, "priority": "high"}, "/v2/models/double/generate")

    assert reply["y"] == [2] * 8


def test_generate_takes_and_gives_flat_objects(server):
    _, reply = server.post_json(
        {"x": "hi", "id": "7", "parameters": {"n": 1}}, "/v2/models/text/generate"
    )

    assert reply == {"id": "7", "model_name": "text", "model_version": "1", "y": "hi"}
    assert server.post_json({"x": [1, 2, 3, 4]}, "/v2/models/double/generate")[1]["y"] == [
        2,
        4,
        6,
        8,
    ]
    assert server.post_json({"x": "a"}, "/v2/models/spell/generate")[1]["y"] == "a"
    assert server.post_json({"x": "ab"}, "/v2/models/spell/generate")[0] == 400
    assert server.post_json({"x": ""}, "/v2/models/spell/generate")[0] == 400


def test_generate_stream_sends_an_event_for_each_reply_and_for_a_late_error(server):
    status, body = server.request(
        "POST", "/v2/models/spell/generate_stream", json.dumps({"x": "a汉1"})
    )

    events = [json.loads(each.removeprefix("data: ")) for each in body.decode().split("\n\n")[:-1]]
    assert status == 200
    assert [each.get("y") or each["error"] for each in events] == ["a", "汉", "no digits"]


def test_metrics_have_tritons_names_and_labels(server):
    infer(server, "counted", inputs=[{**X, "shape": [2, 4], "data": [0] * 8}])
    infer(server, "counted", inputs=[])

    text = server.request("GET", "/metrics")[1].decode()

    for line in [
        'nv_inference_request_success{model="counted",version="1"} 1',
        'nv_inference_request_failure{model="counted",reason="OTHER",version="1"} 1',
        'nv_inference_count{model="counted",version="1"} 2',
        'nv_inference_exec_count{model="counted",version="1"} 1',
        'nv_inference_pending_request_count{_team="a\\"b",model="double",version="1"} 0',
        'nv_inference_queue_summary_us_count{model="counted",version="1"} 1',
        "# TYPE nv_inference_compute_infer_duration_us counter",
        "# TYPE nv_inference_first_response_histogram_ms histogram",
    ]:
        assert f"\n{line}\n" in text
    assert (
        0 < server.metric("nv_cpu_memory_used_bytes") < server.metric("nv_cpu_memory_total_bytes")
    )


def test_log_settings_can_be_read_and_changed(repository, transport):
    say = (
        "def execute(self, rs):\n    pb.Logger.log_verbose('whisper')\n    return "
        "[reply(y=get(r)) for r in rs]"
    )
    repository.python("m", say, x_to_y())
    with repository.serving() as server:
        client = Client(server, transport)
        client.run("m", {"x": row(1)})
        assert "whisper" not in server.log

        client.update_log_settings({"log_verbose_level": 1})
        client.run("m", {"x": row(1)})
        assert "whisper" in server.log
        assert "log_verbose_level" in str(client.get_log_settings())
        with refused(400, "log file location"):
            client.update_log_settings({"log_file": "/tmp/elsewhere"})


FROM_ANOTHER_ADDRESS = """
import sys, numpy as np, tritonclient.grpc, tritonclient.http
for library, port in ((tritonclient.http, 8000), (tritonclient.grpc, 8001)):
    client = library.InferenceServerClient(f"{sys.argv[1]}:{port}")
    assert client.is_server_live()
    for change in (
        lambda: client.load_model("m"),
        lambda: client.unload_model("m"),
        lambda: client.update_log_settings({"log_info": True}),
        lambda: client.unregister_system_shared_memory(),
    ):
        try:
            change()
            print("done")
        except Exception as error:
            print(error.status())
"""


def test_a_repository_opens_tritons_ports_and_takes_changes_from_loopback_only(
    repository, tmp_path
):
    repository.scale("m")
    command = [*SERVE, f"--model-repository={repository.root}", "--model-control-mode=explicit"]
    with Namespace() as inside:
        inside.run("ip", "address", "add", "192.0.2.1/32", "dev", "lo")
        inside.start(command, [8000, 8001, 8002], cwd=tmp_path)

        local, other = (
            inside.run(sys.executable, "-c", FROM_ANOTHER_ADDRESS, at, env={"no_proxy": "*"})
            for at in ("127.0.0.1", "192.0.2.1")
        )

        assert inside._open_ports() == {8000, 8001, 8002}
        assert local.split() == ["done"] * 8
        assert other.split() == ["403"] * 4 + ["StatusCode.PERMISSION_DENIED"] * 4


def listening_ports(server):
    return [
        each.laddr.port
        for each in psutil.Process(server.process.pid).net_connections()
        if each.status == "LISTEN"
    ]


def test_port_alone_opens_one_port(server):
    assert listening_ports(server) == [server.port]


def test_each_of_tritons_port_flags_opens_its_own(repository):
    repository.scale("m")
    ports = [f"--{kind}-port=0" for kind in ("http", "grpc", "metrics")]
    addresses = ["--http-address=127.0.0.1", "--grpc-address", "127.0.0.1"]

    with running([*SERVE, "--model-repository", repository.root, *ports, *addresses]) as server:
        metrics = int(re.search(r"metrics are also on 127.0.0.1:(\d+)", server.log)[1])
        assert len(listening_ports(server)) == 3
        with socket.create_connection(("127.0.0.1", metrics)) as line:
            line.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            assert b"nv_inference_count" in line.makefile("rb").read()


def test_a_stop_gives_up_on_a_request_after_the_exit_timeout(repository, gate):
    repository.python("m", GATED, x_to_y())
    with repository.serving("--exit-timeout-secs=0") as server:
        held = gate.hold(Client(server, "http"), "m")

        assert server.stop() == 0
        assert held.exception() is not None


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--load-model=m"], 1, "--model-control-mode=explicit"),
        (["--cache-config=redis,host=a"], 1, "local,size=BYTES"),
        (["--model-repository=s3://bucket/models"], 1, "copy it here first"),
        (["--exit-on-error=perhaps"], 2, "one of true, false"),
        (["--grpc-use-ssl=true"], 1, "needs --grpc-server-cert"),
        (["--http-restricted-api=health:a=b"], 2, "Use --api_keys_file"),
        (["--prot", "9292"], 2, "--prot; did you mean '--port'?"),
    ],
)
def test_a_flag_that_cannot_be_honoured_stops_the_start(repository, flags, status, words):
    command = [*SERVE, "--model-repository", repository.root, "--dry-run", *flags]

    done = subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert (done.returncode, words in done.stderr) == (status, True), done.stderr


def test_tritons_flags_with_no_effect_are_named(affine_model):
    with serving("--model", affine_model, "--http-thread-count=4", "--load-model=m") as server:
        assert re.search(r"no effect here: --http_thread_count \(.*--load_model \(", server.log)
