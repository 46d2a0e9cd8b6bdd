"""Request ids, the lines that requests leave in the log, and the notice given before a stop."""

import http.client
import re
from contextlib import closing

import grpc
import pytest

from npu_serving.transport.access_log import AccessLog
from tests.support.server import INFERENCE, RefusedError, serving
from tests.support.wire import (
    GRPC_PATH,
    TRANSPORTS,
    RpcMeta,
    brpc_replies,
    connected,
    encoded,
    first_floats,
    floats,
    frame,
    grpc_channel,
)
from tests.transport import http2_peer as http2

GOOD, BAD = encoded(floats(1, 2, 3, 4)), encoded(floats(1))


def post(line, body, **headers):
    line.request("POST", INFERENCE, body, {"Content-Type": "application/proto", **headers})
    reply = line.getresponse()
    reply.read()
    return reply


def line_to(server):
    return closing(http.client.HTTPConnection("127.0.0.1", server.port))


def logged(server, request_id):
    return [line for line in server.log.splitlines() if request_id in line]


def test_a_failure_has_an_id_that_finds_its_line_in_the_log(affine_server):
    with line_to(affine_server) as line:
        made_up = post(line, BAD).headers["X-Request-Id"]
    with grpc_channel(affine_server) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(GRPC_PATH)(BAD)

    [entry] = logged(affine_server, made_up)
    assert re.search(rf"a request failed.*127.0.0.1.*POST {INFERENCE}.*400 invalid_input", entry)
    [entry] = logged(affine_server, dict(caught.value.trailing_metadata())["x-request-id"])
    assert re.search(rf"a request failed.*gRPC {GRPC_PATH}", entry)


def test_a_callers_own_id_is_kept_on_every_transport(affine_server):
    with line_to(affine_server) as line:
        assert post(line, GOOD, **{"X-Request-Id": "quiet"}).headers["X-Request-Id"] == "quiet"
        assert "X-Request-Id" not in post(line, GOOD).headers
        post(line, BAD, **{"X-Request-Id": "by-http"})
    with pytest.raises(RefusedError):
        TRANSPORTS["grpc"](affine_server, BAD, metadata=[("x-request-id", "by-grpc")])
    with connected(affine_server) as line:
        line.sendall(frame(RpcMeta(request={"method_name": "no\nsuch", "request_id": b"by-brpc"})))
        brpc_replies(line, 1)

    counts = [len(logged(affine_server, each)) for each in ("by-http", "by-grpc", "by-brpc")]
    assert (counts, logged(affine_server, "quiet")) == ([1, 1, 1], [])
    assert not re.search("^such", affine_server.log, re.MULTILINE)


@pytest.mark.parametrize("given", [b"a\r\nSet-Cookie: b", b"a b", b"\xff", b"a" * 129, b""])
def test_an_id_that_could_break_a_header_or_a_line_is_replaced(given):
    assert re.fullmatch(r"[0-9a-f]{8}-1", AccessLog("failed").request_id(given))


def test_a_flood_of_failures_is_cut_short_in_the_log(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: now)
    access_log, now = AccessLog("failed"), 1

    assert sum(access_log.takes_a_failure() for _ in range(1000)) == 50
    now = 2
    assert access_log.takes_a_failure()
    assert not AccessLog("none").takes_a_failure()


@pytest.mark.parametrize("workers", [1, 2])
def test_during_the_drain_delay_it_is_not_ready_but_serves_and_sends_clients_away(
    affine_model, workers
):
    flags = ["--model", affine_model, "--drain_delay", 300, "--workers", workers]
    with serving(*flags, "--log_requests=all") as server, line_to(server) as line:
        with grpc_channel(server) as channel:
            states = []
            channel.unary_unary(GRPC_PATH)(GOOD)
            channel.subscribe(states.append)
            assert not post(line, GOOD).will_close

            server.process.terminate()

            server.wait_for(lambda: grpc.ChannelConnectivity.IDLE in states)
        assert not server.is_ready()
        server.wait_for(lambda: (reply := post(line, GOOD)).will_close and reply.status == 200)
        for send in TRANSPORTS.values():
            assert first_floats(send(server, GOOD)) == [2, 4, 6, 8]
        assert server.stop() == 0
    assert re.search(r"a request was answered.*brpc .*seconds=\d", server.log)


def test_a_grpc_client_that_comes_during_the_drain_delay_is_sent_away_too(affine_model):
    farewell, heard = http2.frame(http2.GOAWAY, 0, 0, b"\x7f\xff\xff\xff" + bytes(4)), b""
    with serving("--model", affine_model, "--drain_delay", 300) as server:
        server.process.terminate()
        server.wait_for(lambda: "no longer ready" in server.log)
        with connected(server) as line:
            line.sendall(http2.PREFACE + http2.frame(http2.SETTINGS, 0, 0))
            while farewell not in heard:
                data = line.recv(4096)
                assert data, "it hung up with no notice"
                heard += data
