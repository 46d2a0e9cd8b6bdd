"""Paddle Serving's C++ server cannot be installed from a package, so these stand in for it:
the stock client's own requests, grpcio's server, and peers that answer as its source does."""

import base64
import gzip
import json
import shutil
import ssl
import subprocess

import grpc
import numpy as np
import pytest

from examples.serving_conf import Variable, write_confs
from npu_serving.client import Cause, Client, HttpClient, ServingError, to_arrays
from npu_serving.protocols.paddle.messages import EXACT
from tests.client.modes import arrays, connected
from tests.client.peers import brpc_peer, grpc_peer, http_peer, response
from tests.support.stock import StockClient

FEED = {"x": [0.0] * 13}
LARGE = {"x": np.zeros(1 << 20, np.float32)}


def peer_for(mode, answer):
    """`answer(message)` gives a message."""
    if mode == "brpc":
        return brpc_peer(lambda _, message: answer(message))
    if mode == "grpc":
        return grpc_peer(lambda message, _: answer(message))
    return http_peer(lambda _, body: (200, {"Content-Type": "application/proto"}, answer(body)))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["brpc", "http_proto", "grpc"])
@pytest.mark.parametrize("batch", [True, False])
def test_our_request_is_the_one_that_the_stock_client_sends(mode, batch, tmp_path):
    feeds = [
        Variable("image_0", "image", "float32", [-1, 2, 3]),
        Variable("words_0", "words", "int64", [-1, 1], lod=True),
        Variable("size_0", "size", "int32", [-1, 2]),
    ]
    write_confs(tmp_path, tmp_path, feeds, [Variable("fc", "price", "float32", [-1, 1])])
    feed = {
        "image": np.arange(6.0).reshape(2, 3),
        "words": np.array([[4], [5], [6]]),
        "words.lod": [0, 1, 3],
        "size": np.array([7, 8], np.int32),
    }
    received = []

    with peer_for(mode, lambda message: received.append(message) or response()) as port:
        with StockClient(mode, port, tmp_path) as stock:
            theirs = stock.predict(feed, ["price"], batch, log_id=9)
        ours = arrays(connected(mode, port, config=tmp_path), feed, ["price"], batch, log_id=9)

    from_stock, from_us = map(EXACT["Request"].FromString, received)
    assert from_us == from_stock
    np.testing.assert_array_equal(ours["price"], theirs["price"], strict=True)


def test_brpc_names_the_stock_service_and_tells_the_deadline():
    metas = []
    with brpc_peer(lambda meta, _: metas.append(meta.request) or response()) as port:
        client = connected("brpc", port)
        client.set_rpc_timeout_ms(60_000)
        client.predict(FEED)

    assert metas[0].service_name.endswith(".general_model.GeneralModelService")
    assert metas[0].method_name == "inference"
    assert 0 < metas[0].timeout_ms <= 60_000


def test_an_ensembles_outputs_come_by_engine_name():
    with brpc_peer(lambda *_: response(engines=["cnn", "bow"])) as port:
        reply = connected("brpc", port).predict(FEED)

    assert {name: outputs["price"].item() for name, outputs in reply.items()} == {
        "cnn": 1.5,
        "bow": 1.5,
    }


def test_json_that_leaves_out_default_and_empty_fields_is_read():
    tensors = [
        {"alias_name": "ids", "int64_data": [3, 4], "shape": [2]},
        {"alias_name": "boxes", "elem_type": 1, "shape": [0, 6]},
    ]

    reply = to_arrays({"outputs": [{"tensor": tensors}]})

    np.testing.assert_array_equal(reply["ids"], np.array([3, 4]), strict=True)
    np.testing.assert_array_equal(reply["boxes"], np.empty((0, 6), np.float32), strict=True)


@pytest.mark.parametrize("mode", ["brpc", "http_proto", "grpc"])
@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (response(err_no=-5000, err_msg="no such op"), "err_no -5000: no such op"),
        (response()[:-3], "not a Paddle Serving response"),
        (response(err_msg="long" * 1000), "reply is past 1000 bytes"),
    ],
    ids=["err_no", "cut off", "too large"],
)
def test_a_bad_reply_is_an_error_and_never_an_empty_result(mode, reply, words):
    with peer_for(mode, lambda _: reply) as port:
        client = connected(mode, port)
        client.set_max_body_size(1000)
        with pytest.raises(ServingError, match=words):
            client.predict(FEED)


@pytest.mark.parametrize(
    ("http", "grpc_status", "brpc", "cause"),
    [
        (400, "INVALID_ARGUMENT", 1003, Cause.INVALID_INPUT),
        (404, "UNIMPLEMENTED", 1001, Cause.NOT_FOUND),
        (503, "RESOURCE_EXHAUSTED", 2004, Cause.OVERLOADED),
        (504, "DEADLINE_EXCEEDED", 1008, Cause.DEADLINE),
        (502, "UNAVAILABLE", 2003, Cause.UNAVAILABLE),
        (500, "UNKNOWN", -5100, Cause.INTERNAL),
    ],
)
def test_each_protocols_status_becomes_a_cause(http, grpc_status, brpc, cause):
    peers = {
        "http_proto": http_peer(lambda *_: (http, {}, b"the reason\n")),
        "grpc": grpc_peer(lambda _, call: call.abort(grpc.StatusCode[grpc_status], "the reason")),
        "brpc": brpc_peer(lambda *_: (brpc, "the reason")),
    }
    for mode, peer in peers.items():
        with peer as port, pytest.raises(ServingError) as raised:
            connected(mode, port).predict(FEED)
        assert (raised.value.cause, raised.value.message) == (cause, "the reason")


def test_http_carries_headers_the_chosen_path_and_gzip():
    seen = {}

    def answer(request, body):
        seen.update(request.headers, path=request.path, body=body)
        return 200, {"Content-Encoding": "gzip"}, gzip.compress(response())

    with http_peer(answer) as port:
        client = HttpClient("127.0.0.1", str(port), "/shop/inference")
        client.add_http_headers({"X-Team": "search"})
        client.set_request_compress(True)
        client.set_response_compress(True)
        assert arrays(client, LARGE)["price"].item() == 1.5

    assert (seen["path"], seen["x-team"]) == ("/shop/inference", "search")
    assert seen["accept-encoding"] == seen["content-encoding"] == "gzip"
    assert len(gzip.decompress(seen["body"])) > LARGE["x"].nbytes > 50 * len(seen["body"])


@pytest.mark.parametrize("compressed", [False, True])
def test_grpcio_gets_large_calls_with_their_metadata_and_deadline(compressed):
    seen = []

    def answer(message, call):
        call.set_compression(grpc.Compression.Gzip)
        seen.append((dict(call.invocation_metadata())["x-team"], call.time_remaining() < 30))
        return response(
            len(EXACT["Request"].FromString(message).tensor[0].float_data), err_msg="a" * 9999
        )

    with grpc_peer(answer) as port:
        client = connected("grpc", port)
        client.add_http_headers({"X-Team": "search"})
        client.set_request_compress(compressed)
        client.set_response_compress(compressed)
        assert [arrays(client, LARGE)["price"].item() for _ in range(3)] == [1 << 20] * 3

    assert seen == [("search", True)] * 3


def test_a_grpcio_server_that_said_goodbye_and_came_back_is_reached_again():
    with grpc_peer(lambda *_: response(1)) as port:
        client = connected("grpc", port)
        client.predict(FEED)
    with grpc_peer(lambda *_: response(2), port):
        assert arrays(client, FEED)["price"].item() == 2


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("making a certificate needs the openssl command")
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "certificate.pem", folder / "key.pem"


@pytest.mark.parametrize("mode", ["http_proto", "grpc"])
def test_https_works_with_a_trusted_certificate_and_with_no_other(mode, certificate, monkeypatch):
    public, key = certificate
    if mode == "grpc":
        credentials = grpc.ssl_server_credentials([(key.read_bytes(), public.read_bytes())])
        peer = grpc_peer(lambda *_: response(err_msg="a" * 99_999), credentials=credentials)
    else:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(public, key)
        peer = http_peer(lambda *_: (200, {}, response(err_msg="a" * 99_999)), tls)

    with peer as port:
        with pytest.raises(ServingError, match="certificate verify failed"):
            connected(mode, port, origin="https://127.0.0.1").predict(FEED)
        monkeypatch.setenv("SSL_CERT_FILE", str(public))
        client = connected(mode, port, origin="https://127.0.0.1")
        assert arrays(client, LARGE)["price"].item() == 1.5


def test_an_encrypted_models_key_is_exchanged_for_its_port(tmp_path):
    (tmp_path / "key").write_bytes(b"\xffsecret")

    def unlock(_, body):
        is_right = base64.b64decode(json.loads(body).get("key", "")) == b"\xffsecret"
        reply = {"endpoint_list": [model_port]} if is_right else {"message": "wrong key"}
        return 200, {}, json.dumps(reply).encode()

    with brpc_peer(lambda *_: response()) as model_port, http_peer(unlock) as port:
        client = Client()
        with pytest.raises(ServingError, match="wrong key"):
            client.connect([f"127.0.0.1:{port}"], encryption=True)
        client.use_key(tmp_path / "key")
        client.connect([f"127.0.0.1:{port}"], encryption=True)

        assert client.predict(FEED)["price"].item() == 1.5
