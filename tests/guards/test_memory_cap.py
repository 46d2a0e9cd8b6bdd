"""The default limits, in a server that may have only 1 GB."""

import gzip
import json
import re
import resource
import socket
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.guards.test_limits import MIB, SMALL, grpc_opening, grpc_refusal, half_sent, head
from tests.support import onnx_models
from tests.support.server import INFERENCE, RefusedError, serving
from tests.support.wire import TRANSPORTS, brpc_replies, connected, first_floats, over_grpc

pytestmark = pytest.mark.slow

CAP = 10**9
KSERVE = "/v2/models/doubling/infer"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A normal client calls on every transport throughout, and must never fail."""
    model, is_over = onnx_models.doubling(tmp_path_factory.mktemp("cap")), threading.Event()

    def call_on():
        while not is_over.wait(0.01):
            for send in TRANSPORTS.values():
                assert first_floats(send(server, SMALL)) == [2, 4, 6, 8]
            server.rounds += 1

    with serving("--model", model, prefix=["prlimit", f"--data={CAP}"]) as server:
        server.rounds = 0
        with ThreadPoolExecutor(1) as pool:
            server.normal_client = pool.submit(call_on)
            try:
                yield server
            finally:
                is_over.set()
        server.normal_client.result()
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        assert int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10 < CAP * 0.6
    assert "Traceback" not in server.log
    assert "out of memory" not in server.log


@pytest.fixture(autouse=True)
def normal_client_goes_on(server):
    yield
    see_it_served(server)


def see_it_served(server):
    before = server.rounds
    server.wait_for(lambda: server.rounds > before + 1 or server.normal_client.done())
    assert not server.normal_client.done(), server.normal_client.exception()


def bomb(size):
    packer = zlib.compressobj(9, wbits=31)
    opening = packer.compress(bytes(MIB)) + packer.flush(zlib.Z_FULL_FLUSH)
    piece = packer.compress(bytes(MIB)) + packer.flush(zlib.Z_FULL_FLUSH)
    return opening + piece * (size // MIB)


def test_a_gzip_bomb_of_4_gb_is_refused(server):
    limit = r"past the limit of 67108864 bytes \(--max_inflated_size\)"

    with pytest.raises(RefusedError, match=limit):
        TRANSPORTS["http"](server, bomb(4 << 30), {"Content-Encoding": "gzip"})
    with pytest.raises(RefusedError, match=limit):
        TRANSPORTS["brpc"](server, bomb(4 << 30), compress_type=2)
    with pytest.raises(RefusedError, match=limit):
        over_grpc(server, bytes(100 * MIB), compression=2)


def test_a_frame_that_claims_4_gb_is_refused(server):
    size = 2**32 - 1
    with connected(server) as brpc, connected(server) as http, connected(server) as grpc:
        brpc.sendall(struct.pack("!4sII", b"PRPC", size, 0))
        http.sendall(head(size))
        peer, opening = grpc_opening(size, 0)
        grpc.sendall(opening)
        texts = [brpc_replies(brpc, 1)[0][0].response.error_text, http.recv(1000).decode()]
        texts.append(grpc_refusal(peer, grpc))

    assert all(f"{size} bytes is past the limit of 536870912 (--max_body" in t for t in texts)


@pytest.mark.parametrize("path", [INFERENCE, KSERVE, "/v1/completions"])
def test_json_nested_100_000_deep_is_refused(server, path):
    status, reply = server.request("POST", path, b'{"inputs":' + b"[" * 10**5 + b"]" * 10**5 + b"}")

    assert (status, b"(--max_nesting)" in reply) == (413, True)


def test_json_that_would_swell_once_read_is_refused(server):
    body = gzip.compress(b'{"inputs":[' + b"[]," * (20 * MIB) + b"[]]}", 1)

    status, reply = server.request("POST", KSERVE, body, {"Content-Encoding": "gzip"})

    assert (status, b"(--max_listed_values)" in reply) == (413, True)


def test_a_shape_of_2_to_the_62_is_refused(server):
    kserve = {"name": "x", "datatype": "FP32", "shape": [2**31, 2**31], "data": [1]}
    paddle = {"name": "x", "elem_type": 1, "shape": [2**30, 2**30, 4], "float_data": [1]}

    for path, document in [(KSERVE, {"inputs": [kserve]}), (INFERENCE, {"tensor": [paddle]})]:
        status, reply = server.request("POST", path, json.dumps(document))
        assert (status, b"(--max_tensor_elements)" in reply) == (413, True)


def test_2000_stalled_connections_that_claim_200_gb_are_outlasted(server):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < 4096:
        pytest.skip(f"`ulimit -Hn` is only {most}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    openings = [b"", b"PO", b"GET / HTTP/1.1\r\nX: ", head(200 * MIB) + bytes(100)]
    openings += [head(10 * MIB), struct.pack("!4sII", b"PRPC", 200 * MIB, 0)]
    openings += [grpc_opening(200 * MIB, 100)[1], grpc_opening(200 * MIB, 20_000)[1]]

    with ExitStack() as stack:
        for index in range(2000):
            stack.enter_context(connected(server)).sendall(openings[index % len(openings)])
        see_it_served(server)

        assert server.predict({"x": onnx_models.rows(1, 500_000)})


def test_uploads_that_stall_with_2_gb_sent_are_refused_or_dropped(server):
    with ExitStack() as stack:
        for transport in [*TRANSPORTS, "chunks"] * 10:
            line = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            with suppress(ConnectionError):
                half_sent(line, transport, 51 * MIB, 50 * MIB)
        see_it_served(server)

    assert "limit of 250000000 (--max_queued_bytes)" in server.log
