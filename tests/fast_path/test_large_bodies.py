import http.client
import json

import numpy as np
import pytest

from npu_serving.core.errors import ServingError
from npu_serving.protocols.kserve import http_codec
from npu_serving.protocols.kserve.shared_memory import Regions
from tests.support import onnx_models
from tests.support.server import serving
from tests.support.wire import connected


def header(**arrays):
    kinds = {"uint8": "UINT8", "float32": "FP32", "bool": "BOOL"}
    inputs = [
        {"name": name, "datatype": kinds[each.dtype.name], "shape": each.shape}
        | {"parameters": {"binary_data_size": each.nbytes}}
        for name, each in arrays.items()
    ]
    return json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()


def decode(head, binary):
    return http_codec.decode(head + binary, b"%d" % len(head), None, Regions(False, 0)).inputs


def test_a_repeated_header_gives_each_request_its_own_aligned_values():
    for value in range(3):
        arrays = {"a": np.full(3, value, "uint8"), "b": np.full((2, 2), value / 2, "float32")}

        inputs = decode(header(**arrays), b"".join(each.tobytes() for each in arrays.values()))

        np.testing.assert_equal(inputs, arrays)
        assert inputs["b"].flags.aligned


def test_a_repeated_header_spares_no_check():
    numbers, truths = header(a=np.zeros(2, "float32")), header(a=np.zeros(2, "bool"))
    decode(numbers, bytes(8))
    decode(truths, bytes(2))

    for size in (7, 9):
        with pytest.raises(ServingError, match="bytes"):
            decode(numbers, bytes(size))
    assert decode(truths, b"\x00\x07")["a"].tobytes() == b"\x00\x01"


@pytest.mark.parametrize("at_once", [1, 7], ids=["in turn", "pipelined"])
def test_large_and_small_requests_share_a_connection(tmp_path, at_once):
    widths = [200_000, 200_000, 3, 200_000, 17_000, 2_000, 200_000]
    rows = [np.arange(n, n + width, dtype="float32")[None] for n, width in enumerate(widths)]

    def request(x):
        head = header(x=x)
        lines = b"Inference-Header-Content-Length: %d\r\nContent-Length: %d\r\n\r\n"
        sizes = (len(head), len(head) + x.nbytes)
        return b"POST /v2/models/last/infer HTTP/1.1\r\n" + lines % sizes + head + x.tobytes()

    def answer(stream):
        assert b" 200 " in stream.readline()
        body = stream.read(int(http.client.parse_headers(stream)["Content-Length"]))
        return np.frombuffer(body[-4:], "float32")[0]

    graph = "(float[N, W] x) => (float[N, 1] y) { y = ReduceMax<axes = [1]>(x) }"
    with (
        serving("--model", onnx_models.save(tmp_path, "last", graph)) as server,
        connected(server) as connection,
        connection.makefile("rb") as stream,
    ):
        for start in range(0, len(rows), at_once):
            sent = rows[start : start + at_once]
            connection.sendall(b"".join(map(request, sent)))

            assert [answer(stream) for _ in sent] == [x.max() for x in sent]
