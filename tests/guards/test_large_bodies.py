"""A large request or reply costs the server about its own size, and holds up nobody."""

import base64
import gzip
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http

from npu_serving.core.long_protobuf import delimited
from npu_serving.protocols.kserve.messages import SERVICE, message
from npu_serving.protocols.pipeline import messages as pipeline
from tests.support.onnx_models import doubling
from tests.support.pipelines import running_script, write_script
from tests.support.server import INFERENCE, RefusedError, serving
from tests.support.triton import Repository, tensor
from tests.support.wire import (
    TRANSPORTS,
    Request,
    connected,
    encoded,
    grpc_channel,
    over_grpc,
    read_to_end,
)

MIB = 1 << 20
STRUCTURE = "past the limit of 33554432 (--max_structure_size)"
PICTURES = np.random.default_rng(0).standard_normal((2, 3, 150, 150)).astype(np.float32)
COUNTER = """
def initialize(self, arguments):
    self.count = 0

def execute(self, requests):
    self.count += 1
    return [reply(y=np.float32([self.count]))]
"""


def add_counter(repository):
    repository.python(
        "counter", COUNTER, tensor("input", "z", dims=[-1]) + tensor("output", "y", dims=[1])
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("large"))
    repository.onnx("same", "(float[A, B, C, D] x) => (float[A, B, C, D] y) { y = Identity(x) }")
    repository.onnx("sum", "(float[N] row) => (float[1] y) { y = ReduceSum(row) }")
    repository.onnx("ids", "(int64[N] ids) => (int64[N] y) { y = Identity(ids) }")
    repository.onnx("texts", "(string[N] texts) => (string[N] y) { y = Identity(texts) }")
    repository.onnx("fill", "(float[1] v, int64[1] n) => (float[N] y) { y = Expand(v, n) }")
    add_counter(repository)
    with repository.serving("--backend-config", "onnxruntime,default-max-batch-size=0") as server:
        yield server
    assert "Traceback" not in server.log


def memory(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) << 10


@contextmanager
def costing_at_most(server, size):
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # Forgets the peak.
    before = memory(server, "VmRSS")
    yield
    assert memory(server, "VmHWM") - before < size


def listed(item, count):
    return b"[%b]" % b",".join([item] * count)


def kserve(name, datatype, shape, data):
    labels = json.dumps({"name": name, "datatype": datatype, "shape": shape}).encode()
    return b'{"inputs":[%b,"data":%b}]}' % (labels[:-1], data)


def infer(server, model, body, headers=None):
    status, reply = server.request("POST", f"/v2/models/{model}/infer", body, headers)
    return json.loads(reply)["outputs"][0]["data"] if status == 200 else (status, reply.decode())


def filling(count, value=0.12345678):
    v = {"name": "v", "datatype": "FP32", "shape": [1], "data": [value]}
    return json.dumps({"inputs": [v, {**v, "name": "n", "datatype": "INT64", "data": [count]}]})


@pytest.mark.parametrize("data", [PICTURES, PICTURES.ravel()], ids=["nested", "flat"])
def test_pictures_as_json_keep_their_values(server, data):
    body = kserve("x", "FP32", PICTURES.shape, json.dumps(data.tolist()).encode())

    assert np.array_equal(np.float32(infer(server, "same", body)), PICTURES.ravel())


def test_paddles_json_keeps_its_values(server):
    assert np.array_equal(server.predict({"x": PICTURES})["y"], PICTURES)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_paddles_protobuf_keeps_its_values(server, transport):
    ids, row = list(range(-9, 10**5)), np.arange(1 << 20, dtype=np.float32).reshape(4, 4, 4, -1) + 1
    tagged = np.rec.fromarrays([np.full(row.size, 0x15, "u1"), row.ravel()]).tobytes()
    labels = Request().tensor.add(name="x", elem_type=1, shape=row.shape).SerializeToString()
    texts = [b"a"] * 20_000 + [b"b" * 5 * MIB]

    def answer(body):
        return TRANSPORTS[transport](server, body).outputs[0].tensor[0]

    assert answer(encoded({"name": "ids", "int64_data": ids})).int64_data == ids
    assert answer(encoded({"name": "texts", "elem_type": 20, "data": texts})).data == texts
    floats = answer(b"".join(delimited(1, [labels, tagged]))).float_data
    assert np.array_equal(floats[::999], row.ravel()[::999])


@pytest.mark.parametrize("kit", [tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_tritons_clients_get_their_values(server, kit, compression):
    prefixes = ["request_", "response_"] if kit is tritonclient.http else [""]
    how = {f"{prefix}compression_algorithm": compression for prefix in prefixes}
    texts = np.array([b"a", "😀é".encode() * MIB, *[b""] * 20_000], object)
    cases = [("texts", "texts", "BYTES", texts), ("same", "x", "FP32", PICTURES.repeat(9, 0))]

    with kit.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        for model, name, datatype, values in cases:
            sent = kit.InferInput(name, list(values.shape), datatype).set_data_from_numpy(values)
            assert np.array_equal(client.infer(model, [sent], **how).as_numpy("y"), values)


def test_json_numbers_cost_their_text_and_their_array(server):
    count = 4_000_000
    body = kserve("row", "FP32", [count], listed(b"1.0", count))

    with costing_at_most(server, 3 * len(body) + 16 * MIB):
        assert infer(server, "sum", body) == [count]


@pytest.mark.slow
def test_the_audit_takes_no_memory_for_each_row(tmp_path):
    count = 2_000_000
    body = kserve("x", "FP32", [count, 1], listed(b"1", count))

    with serving("--model", doubling(tmp_path)) as server, costing_at_most(server, 80 * MIB):
        assert infer(server, "doubling", body) == [2] * count


def test_a_json_reply_costs_its_text_and_its_array(server):
    count = 2_000_000

    with costing_at_most(server, 2 * count * len("1234,NaN,") + 16 * MIB):
        status, reply = server.request("POST", "/v2/models/fill/infer", filling(count, np.nan))
    assert (status, reply.count(b"NaN")) == (200, count)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v2/models/sum/infer", lambda: b'{"a":%b}' % listed(b"0.1", 2 * MIB)),
        ("/v2/models/sum/generate", lambda: b'{"a":%b}' % listed(b"{}", MIB)),
        ("/v2/models/texts/infer", lambda: kserve("texts", "BYTES", [MIB], listed(b'"a"', MIB))),
        ("/v1/embeddings", lambda: '{"a":"😀%s"}'.encode() % (b"a" * 9 * MIB)),
        ("/v1/completions", lambda: b'{"prompt":%b}' % listed(b"999", 2 * MIB)),
        (INFERENCE, lambda: b'{"tensor":[{"lod":%b}]}' % listed(b"999", 2 * MIB)),
    ],
    ids=["numbers", "objects", "strings", "wide text", "tokens", "lod"],
)
def test_json_that_would_swell_is_refused_unread(server, path, body):
    with costing_at_most(server, len(body := body()) + 16 * MIB):
        status, reply = server.request("POST", path, body)
    assert (status, STRUCTURE in reply.decode()) == (413, True)


@pytest.mark.parametrize(
    "fields", [{"id": "a" * 9 * MIB}, {"inputs": [{"shape": [999] * MIB}]}], ids=["id", "shape"]
)
def test_protobuf_that_would_swell_is_refused_unread(server, fields):
    body = message("ModelInferRequest")(model_name="sum", **fields).SerializeToString()

    with pytest.raises(RefusedError, match=re.escape(STRUCTURE)):
        over_grpc(server, body, f"/{SERVICE}/ModelInfer")


def test_memory_is_given_back_after_a_refusal(server):
    before = memory(server, "VmRSS")

    assert infer(server, "sum", b'{"inputs":[{"name":%b}]}' % listed(b"0.1", 10**6))[0] == 400
    assert infer(server, "sum", b" " * 60 * MIB)[0] == 400
    server.wait_for(lambda: memory(server, "VmRSS") < before + 20 * MIB)


def test_other_clients_are_answered_while_a_body_is_decoded(server):
    count = 4_000_000
    body = gzip.compress(kserve("row", "FP32", [count], listed(b"NaN", count)), 1)
    head = b"POST /v2/models/sum/infer HTTP/1.0\r\nContent-Encoding: gzip\r\nContent-Length: %d"
    small, answers = kserve("row", "FP32", [1], b"[2]"), []

    with connected(server) as line, ThreadPoolExecutor(1) as pool:
        line.sendall(head % len(body) + b"\r\n\r\n" + body)
        reply = pool.submit(read_to_end, line)
        while len(answers) < 10:
            answers.append(infer(server, "sum", small))
        assert (answers, reply.done()) == ([[2]] * 10, False)
        assert b"[NaN]" in reply.result()


def test_a_small_request_does_not_overtake_a_large_one_on_its_connection(server):
    check_order_of_pipelined_requests(server)


def test_a_small_request_does_not_overtake_a_large_one_through_a_front_end(tmp_path):
    repository = Repository(tmp_path)
    add_counter(repository)
    with repository.serving("--workers", 2) as server:
        check_order_of_pipelined_requests(server)


def check_order_of_pipelined_requests(server):
    def post(count):
        body = gzip.compress(kserve("z", "FP32", [count], listed(b"0", count)))
        head = b"POST /v2/models/counter/infer HTTP/1.1\r\nContent-Encoding: gzip\r\n"
        closing = b"Connection: close\r\n" * (count == 2)
        return b"%b%bContent-Length: %d\r\n\r\n%b" % (head, closing, len(body), body)

    with connected(server) as line:
        line.sendall(b"".join(map(post, [10**5, 1, 10**5, 2])))
        counts = list(map(int, re.findall(rb'"data":\[(\d+)', read_to_end(line))))
    assert counts == list(range(counts[0], counts[0] + 4))


@pytest.mark.parametrize("compression", [0, 2], ids=["plain", "gzip"])
def test_a_small_message_does_not_overtake_a_large_one_on_its_stream(server, compression):
    requests = [
        message("ModelInferRequest")(
            model_name="counter",
            inputs=[{"name": "z", "datatype": "FP32", "shape": [count]}],
            raw_input_contents=[bytes(4 * count)],
        ).SerializeToString()
        for count in [2 * MIB, 1, 2 * MIB, 1]
    ]

    with grpc_channel(server) as channel:
        call = channel.stream_stream(f"/{SERVICE}/ModelStreamInfer")
        replies = map(
            message("ModelStreamInferResponse").FromString,
            call(iter(requests), compression=compression),
        )
        raws = b"".join(each.infer_response.raw_output_contents[0] for each in replies)
    assert np.diff(np.frombuffer(raws, np.float32)).tolist() == [1, 1, 1]


def test_a_pipeline_gets_and_gives_long_values(tmp_path):
    script = """
    class Echo(Op):
        def preprocess(self, inputs, data_id, log_id):
            [feed] = inputs.values()
            return {"text": feed["text"], "sum": str(feed["x"].sum())}, True, None, ""

    serve(Echo("echo", [read]))
    """
    text, ids = '😀"' + "a" * 20 * MIB, list(range(50_000))
    tensor = {"name": "x", "shape": [len(ids)], "int64_data": ids}
    document = {"key": ["text"], "value": [text], "tensors": [tensor]}

    with running_script(write_script(tmp_path, script)) as server:
        status, reply = server.post_json(document, "/test/prediction")
        assert (status, reply["value"]) == (200, [text, str(sum(ids))])
        with grpc_channel(server) as channel:
            body = pipeline.Request(**document).SerializeToString()
            reply = pipeline.Response.FromString(channel.unary_unary(pipeline.RPC_PATH)(body))
        assert reply.value == [text, str(sum(ids))]


def test_a_pipeline_takes_long_base64_that_is_wrapped_in_lines(tmp_path):
    script = """
    class Measures(Op):
        def preprocess(self, inputs, data_id, log_id):
            [feed] = inputs.values()
            return {"sum": str(int(feed["x"].sum()))}, True, None, ""

    serve(Measures("measures", [read]))
    """
    np.save(saved := io.BytesIO(), np.ones(MIB, np.float32))
    blob = base64.encodebytes(saved.getvalue()).decode()
    document = {"tensors": [{"name": "x", "elem_type": 13, "byte_data": blob}]}

    with running_script(write_script(tmp_path, script)) as server:
        assert server.post_json(document, "/test/prediction")[1]["value"] == [str(MIB)]
