"""TLS and mutual TLS, on the one port, for every protocol."""

import http.client
import json
import re
import socket
import ssl
from contextlib import closing, contextmanager

import grpc
import numpy as np
import pytest
import tritonclient.grpc

from npu_serving.client import Client, HttpClient, to_arrays
from npu_serving.core.errors import ServingError
from tests.support import onnx_models
from tests.support.certificates import Authority
from tests.support.server import RefusedError, failed_start, serving
from tests.support.wire import TRANSPORTS, encoded, floats


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"))


@contextmanager
def secure(*flags):
    with serving(*flags, wait=False) as server:
        server.wait_for(lambda: re.search(r"INFO ready$", server.log, re.MULTILINE))
        yield server
    assert "Traceback" not in server.log


@pytest.fixture(scope="module", params=["1", "2"], ids=["alone", "with front ends"])
def server(request, authority, tmp_path_factory):
    certificate, key = authority.issue(f"server{request.param}")
    model = onnx_models.doubling(tmp_path_factory.mktemp("model"))
    flags = ["--tls_cert", certificate, "--tls_key", key, "--tls_client_ca", authority.file]
    flags += ["--workers", request.param, "--metrics-port", "0"]
    with secure("--model", model, *flags) as server:
        server.name = f"server{request.param}"
        yield server


def context(authority, *identity):
    made = ssl.create_default_context(cafile=authority.file)
    if identity:
        made.load_cert_chain(*identity)
    return made


def get(port, path, tls=None):
    kind, more = (http.client.HTTPSConnection, {"context": tls}) if tls else (None, {})
    with closing((kind or http.client.HTTPConnection)("127.0.0.1", port, **more)) as line:
        line.request("GET", path)
        reply = line.getresponse()
        return reply.status, reply.read()


@pytest.mark.parametrize("transport", ["brpc", "http", "grpc"])
def test_small_and_large_tensors_cross_each_transport(server, authority, transport):
    client = Client() if transport == "brpc" else HttpClient()
    client.set_tls(authority.file, *authority.issue("client"))
    client.connect(f"https://127.0.0.1:{server.port}")
    if transport == "grpc":
        client.set_use_grpc_client(True)

    for width in (4, 1_500_000, 4):
        rows = onnx_models.rows(1, width)
        reply = client.predict({"x": rows}, batch=True)
        [answer, *_] = (reply if transport == "brpc" else to_arrays(reply)).values()
        np.testing.assert_array_equal(answer, rows * 2)


def test_tritons_grpc_client_connects(server, authority):
    certificate, key = authority.issue("client")
    files = {"root_certificates": authority.file, "private_key": key}
    address = f"127.0.0.1:{server.port}"
    with tritonclient.grpc.InferenceServerClient(
        address, ssl=True, certificate_chain=certificate, **files
    ) as client:
        assert client.is_server_ready()


def test_a_client_that_offers_both_http_versions_gets_the_first(server, authority):
    tls = context(authority, *authority.issue("client"))
    tls.set_alpn_protocols(["h2", "http/1.1"])

    with tls.wrap_socket(socket.socket(), server_hostname="127.0.0.1") as line:
        line.connect(("127.0.0.1", server.port))
        assert line.selected_alpn_protocol() == "http/1.1"


def test_no_certificate_or_a_strangers_gets_no_answer(server, authority, tmp_path):
    stranger = Authority(tmp_path, "other").issue("stranger")

    for identity in [(), stranger]:
        with pytest.raises((ssl.SSLError, ConnectionError)):
            get(server.port, "/status", context(authority, *identity))
    server.wait_for(lambda: "TLS failed: peer did not return a certificate" in server.log)
    server.wait_for(lambda: "TLS failed: unable to get local issuer" in server.log)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_client_without_tls_is_told_so_in_its_own_protocol(server, transport):
    with pytest.raises(RefusedError, match="this port takes only TLS"):
        TRANSPORTS[transport](server, encoded(floats(1, 2, 3, 4)))
    assert get(server.port, "/v2/health/live")[0] == 401


def test_the_metrics_port_answers_probes_without_tls_and_nothing_else(server):
    port = int(re.search(r"metrics are also on \S+:(\d+)", server.log)[1])

    assert json.loads(get(port, "/v2/health/ready")[1]) == {"ready": True}
    assert (get(port, "/metrics")[0], get(port, "/status")[0]) == (200, 404)


def test_a_renewed_certificate_is_taken_up_with_no_restart(server, authority):
    tls = context(authority, *authority.issue("client"))

    def shown():
        with tls.wrap_socket(socket.socket(), server_hostname="127.0.0.1") as line:
            line.connect(("127.0.0.1", server.port))
            return line.getpeercert(binary_form=True)

    renewed = ssl.PEM_cert_to_DER_cert(authority.issue(server.name)[0].read_text())

    server.wait_for(lambda: shown() == renewed)


def test_our_client_checks_the_servers_certificate(server):
    client = Client()
    client.set_max_retries(0)
    client.connect(f"https://127.0.0.1:{server.port}")

    with pytest.raises(ServingError, match="certificate verify failed"):
        client.predict({"x": onnx_models.rows(1)}, batch=True)


def test_tritons_flags_secure_the_grpc_port_alone(affine_model, authority):
    certificate, key = authority.issue("triton")
    flags = ["--grpc-use-ssl=1", "--grpc-server-cert", certificate, "--grpc-server-key", key]

    with secure("--model", affine_model, "--grpc-port=0", *flags) as server:
        port = re.search(r"listening on \S+:(\d+), with TLS", server.log)[1]
        trust = grpc.ssl_channel_credentials(authority.file.read_bytes())
        with grpc.secure_channel(f"127.0.0.1:{port}", trust) as channel:
            assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"
        assert server.is_ready()


def test_unusable_files_stop_the_start_with_the_cause(affine_model, authority):
    (certificate, _), (locked, locked_key) = authority.issue("one"), authority.issue("two", b"word")

    def complaint(*flags):
        return failed_start("--model", affine_model, *flags)

    assert "the key is another's" in complaint(
        "--tls_cert", certificate, "--tls_key", authority.issue("three")[1]
    )
    assert "has a passphrase" in complaint("--tls_cert", locked, "--tls_key", locked_key)
    assert "need --tls_cert" in complaint("--tls_client_ca", authority.file)
