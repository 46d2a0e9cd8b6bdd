"""The bounds on what a request describes, at their defaults, on every protocol."""

import gzip
import json
import re
from pathlib import Path

import pytest

from npu_serving.protocols.kserve.messages import SERVICE, message
from npu_serving.protocols.pipeline import messages as pipeline
from tests.support.pipelines import ask, running_script, write_script
from tests.support.server import INFERENCE, RefusedError
from tests.support.triton import Repository, x_to_y
from tests.support.wire import TRANSPORTS, encoded, floats, over_grpc, over_http

TENSORS = "past the limit of 1024 (--max_tensors)"
ELEMENTS = "past the limit of 2147483648 (--max_tensor_elements)"
NESTING = "past the limit of 64 (--max_nesting)"
LISTED = "past the limit of 8388608 (--max_listed_values)"
TOO_LARGE = {"brpc": 1003, "http": 413, "grpc": 8}
INFER, GENERATE = "/v2/models/double/infer", "/v2/models/double/generate"
PREDICTION = "/test/prediction"
GOOD = floats(1, 2, 3, 4)
X = {"name": "x", "datatype": "FP32", "shape": [1, 4]}
WIDEST = 2**31 - 1


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("bounds"))
    repository.scale("double", config=x_to_y())
    with repository.serving() as server:
        yield server
        assert server.predict({"x": [[1.0, 2, 3, 4]]})["y"].tolist() == [[2, 4, 6, 8]]
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def pipeline_server(tmp_path_factory):
    script = """
    from npu_serving.pipeline import parse_array

    class Sum(Op):
        def preprocess(self, inputs, data_id, log_id):
            [feed] = inputs.values()
            return {"sum": str(parse_array(feed["x"]).sum())}, True, None, ""

    serve(Sum("sum", [read]))
    """
    with running_script(write_script(tmp_path_factory.mktemp("bounds"), script)) as server:
        yield server
        assert ask(server, {"x": [1, 2]}) == {"sum": "3"}


def refusal(server, path, body, headers=None):
    body = body if isinstance(body, bytes) else json.dumps(body)
    status, reply = server.request("POST", path, body, headers)
    assert status == 413, reply
    return reply.decode()


def peak_memory(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10


@pytest.mark.parametrize("transport", [*TRANSPORTS, "json"])
@pytest.mark.parametrize(
    ("tensors", "fetch", "limit"),
    [
        ([GOOD] * 1025, [], TENSORS),
        ([GOOD], ["y"] * 1025, TENSORS),
        ([{**GOOD, "shape": [WIDEST, WIDEST]}], [], ELEMENTS),
        ([{**GOOD, "shape": [0, WIDEST, WIDEST]}], [], ELEMENTS),
        ([{**GOOD, "shape": [-1, WIDEST, WIDEST]}], [], ELEMENTS),
    ],
    ids=range(5),
)
def test_paddles_service_names_the_limit(server, transport, tensors, fetch, limit):
    if transport == "json":
        assert limit in refusal(server, INFERENCE, {"tensor": tensors, "fetch_var_names": fetch})
        return
    with pytest.raises(RefusedError, match=re.escape(limit)) as refused:
        TRANSPORTS[transport](server, encoded(*tensors, fetch_var_names=fetch))
    assert refused.value.status == TOO_LARGE[transport]


@pytest.mark.parametrize(
    ("document", "limit"),
    [
        ({"inputs": [X] * 1025}, TENSORS),
        ({"inputs": [X], "outputs": [{"name": "y"}] * 1025}, TENSORS),
        ({"inputs": [{**X, "shape": [2**62]}]}, ELEMENTS),
        ({"inputs": [{**X, "shape": [0, 2**62]}]}, ELEMENTS),
        ({"inputs": [{**X, "shape": [2**31 + 1], "datatype": "BYTES"}]}, ELEMENTS),
    ],
    ids=range(5),
)
def test_kserve_names_the_limit(server, document, limit):
    body = message("ModelInferRequest")(model_name="double", **document).SerializeToString()

    assert limit in refusal(server, INFER, document)
    with pytest.raises(RefusedError, match=f"^8: .*{re.escape(limit)}"):
        over_grpc(server, body, f"/{SERVICE}/ModelInfer")


@pytest.mark.parametrize(
    ("document", "limit"),
    [
        ({"key": ["x"] * 1025, "value": ["1"] * 1025}, TENSORS),
        ({"key": ["x"] * 1000, "value": ["1"] * 1000, "tensors": [{}] * 25}, TENSORS),
        ({"tensors": [{"name": "x", "shape": [0, WIDEST, WIDEST]}]}, ELEMENTS),
    ],
    ids=range(3),
)
def test_a_pipeline_names_the_limit(pipeline_server, document, limit):
    body = pipeline.Request(**document).SerializeToString()

    assert limit in refusal(pipeline_server, PREDICTION, document)
    with pytest.raises(RefusedError, match=f"^8: .*{re.escape(limit)}"):
        over_grpc(pipeline_server, body, pipeline.RPC_PATH)


def test_a_size_past_32_bits_is_blamed_on_the_limit(server, pipeline_server):
    huge = {**GOOD, "shape": [2**62]}

    assert ELEMENTS in refusal(server, INFERENCE, {"tensor": [huge]})
    assert ELEMENTS in refusal(pipeline_server, PREDICTION, {"tensors": [huge]})


@pytest.mark.parametrize(
    "body", [b"[" * 100_000, b'{"a":' * 65 + b"1" + b"}" * 65], ids=["lists", "objects"]
)
def test_deep_json_is_refused_everywhere(server, pipeline_server, body):
    for path in (INFERENCE, INFER, GENERATE):
        assert NESTING in refusal(server, path, body)
    assert NESTING in refusal(pipeline_server, PREDICTION, body)


def test_a_deep_or_endless_text_array_fails_in_its_op(pipeline_server):
    assert NESTING in ask(pipeline_server, {"x": "[" * 100_000})["err_msg"]
    assert LISTED in ask(pipeline_server, {"x": "1 " * 2**21})["err_msg"]


def test_a_request_at_each_limit_is_served(server):
    nested = json.loads("[" * 63 + "]" * 63)
    document = {"tensor": [GOOD], "fetch_var_names": ["y"] * 1024, "a": nested, "b": "[" * 99}

    assert server.post_json(document)[0] == 200


@pytest.mark.parametrize(
    ("path", "start", "item", "kind", "limit"),
    [
        (INFERENCE, b'{"tensor":[', b"[],", "json", LISTED),
        (INFER, b'{"inputs":[', b"0,", "json", LISTED),
        (INFERENCE, b"", b"\x0a\x00", "proto", TENSORS),
        (INFERENCE, b"\x0a\x85\x80\x80\x0a\x0a\x80\x80\x80\x0a", b"\x01", "proto", LISTED),
    ],
    ids=["empty lists", "zeros", "empty tensors", "varints"],
)
def test_a_small_body_cannot_become_many_objects(server, path, start, item, kind, limit):
    body = gzip.compress(start + item * ((20 << 20) // len(item)), 1)
    headers = {"Content-Encoding": "gzip", "Content-Type": f"application/{kind}"}
    before = peak_memory(server)

    assert limit in refusal(server, path, body, headers)
    assert peak_memory(server) - before < 100 << 20


def test_strings_sent_as_bytes_count_as_listed(server):
    data = bytes(4 * (2**21 + 1))
    text = {**X, "datatype": "BYTES", "shape": [2**21 + 1]}
    header = json.dumps({"inputs": [{**text, "parameters": {"binary_data_size": len(data)}}]})
    headers = {"Inference-Header-Content-Length": len(header)}

    assert LISTED in refusal(server, INFER, header.encode() + data, headers)


def test_packed_floats_are_raw_bytes_and_not_a_list(server):
    count = 2**23 + 4
    tensor = b"\x12\x90\x80\x80\x10" + bytes(4 * count)
    body = b"\x0a\x95\x80\x80\x10" + tensor

    with pytest.raises(RefusedError, match=r"^400: .*batch-size must be <= 8"):
        over_http(server, body)
