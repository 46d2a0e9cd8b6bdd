import gzip
import json
import re

import pytest

from tests.support.server import INFERENCE, RefusedError
from tests.support.wire import connected, encoded, floats, over_http, read_to_end


def post(value, *headers, version="1.1"):
    body = json.dumps({"tensor": [floats(*[value] * 4)], "fetch_var_names": ["doubled"]})
    lines = [f"POST {INFERENCE} HTTP/{version}", f"Content-Length: {len(body)}", *headers, "", body]
    return "\r\n".join(lines).encode()


def exchange(server, *pieces):
    with connected(server) as connection:
        for piece in pieces:
            connection.sendall(piece)
        return read_to_end(connection).decode()


def test_pipelined_requests_are_answered_in_order(affine_server):
    health = b"GET /v2/health/live HTTP/1.1\r\n\r\n"

    answers = exchange(affine_server, post(1) + health + post(2, "Connection: close"))

    assert re.findall(r'float_data":\[(\d)|(live)', answers) == [("2", ""), ("", "live"), ("4", "")]


def test_a_request_that_comes_a_byte_at_a_time_is_served(affine_server):
    pieces = [bytes([byte]) for byte in post(3, version="1.0")]

    assert "[6.0,6.0,6.0,6.0]" in exchange(affine_server, *pieces)


def test_a_chunked_body_is_served(affine_server):
    body = json.dumps({"tensor": [floats(1, 2, 3, 4)]}).encode()

    assert affine_server.request("POST", INFERENCE, iter([body[:9], body[9:]]))[0] == 200


def test_a_client_that_expects_100_is_told_to_go_on(affine_server):
    head, body = post(1, "Expect: 100-continue", "Connection: close").split(b"\r\n\r\n")

    with connected(affine_server) as connection:
        connection.sendall(head + b"\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 100 ")
        connection.sendall(body)
        assert read_to_end(connection).startswith(b"HTTP/1.1 200 ")


def test_an_offer_to_upgrade_is_declined_and_the_request_served(affine_server):
    offer = post(1, "Connection: Upgrade, close", "Upgrade: h2c")

    assert "[2.0,2.0,2.0,2.0]" in exchange(affine_server, offer)


def test_a_reply_is_compressed_only_if_the_request_was(affine_server):
    body = json.dumps({"tensor": [floats(*[1] * 400, shape=[100, 4])]}).encode()
    accepts = {"Accept-Encoding": "gzip"}

    _, plain = affine_server.request("POST", INFERENCE, body, accepts)
    _, packed = affine_server.request(
        "POST", INFERENCE, gzip.compress(body), {**accepts, "Content-Encoding": "GZIP"}
    )

    assert json.loads(gzip.decompress(packed))["outputs"] == json.loads(plain)["outputs"]


@pytest.mark.parametrize(
    ("body", "status", "complaint"),
    [
        (gzip.compress(bytes(2 << 20)), 413, "--max_inflated_size"),
        (gzip.compress(encoded(floats(1, 2, 3, 4)))[:-9], 400, "cut off"),
        (b"plain text", 400, "does not inflate"),
    ],
    ids=["too large", "cut off", "not gzip"],
)
def test_a_bad_compressed_body_is_refused(affine_server, body, status, complaint):
    with pytest.raises(RefusedError, match=complaint) as refusal:
        over_http(affine_server, body, {"Content-Encoding": "gzip"})

    assert refusal.value.status == status


def test_a_body_past_the_limit_is_refused_before_it_is_sent(affine_server):
    head = f"POST {INFERENCE} HTTP/1.1\r\nContent-Length: {1 << 30}\r\n\r\n".encode()

    assert re.match(r"HTTP/1.1 413 .*--max_body_size", exchange(affine_server, head), re.DOTALL)


def test_endless_headers_are_refused(affine_server):
    answer = exchange(affine_server, b"GET / HTTP/1.1\r\nA: " + b"a" * 100_000)

    assert "past the limit of 65536 (--max_header_size)" in answer


def test_another_protocol_is_told_which_ones_we_speak(affine_server):
    assert "not HTTP, gRPC or brpc" in exchange(affine_server, b"\x16\x03\x01\x02\x00\x01")


def test_a_wrong_path_is_404_and_a_wrong_method_405(affine_server):
    assert affine_server.request("GET", "/nowhere")[0] == 404
    assert affine_server.request("GET", INFERENCE)[0] == 405
    assert affine_server.request("HEAD", "/v2/health/live/?probe=1") == (200, b"")


def test_pipelined_requests_may_be_cut_anywhere(affine_server):
    chunked = b"GET /v2/health/live HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"
    whole = post(1) + b"\r\n" + post(2) + chunked + post(3, "Connection: close")

    for at in range(1, len(whole), 7):
        with connected(affine_server) as connection:
            connection.sendall(whole[:at])
            assert affine_server.is_ready()  # By now the server has read the first piece.
            connection.sendall(whole[at:])
            answers = read_to_end(connection).decode()

        assert re.findall(r'(?<=float_data":\[)\d|live', answers) == ["2", "4", "live", "6"]


def test_large_bodies_follow_one_another_on_a_connection(affine_server):
    def large(value, *headers):
        padding = " " * 700_000
        body = json.dumps({"tensor": [floats(*[value] * 4)], "fetch_var_names": ["doubled"]})
        lines = [f"POST {INFERENCE} HTTP/1.1", f"Content-Length: {len(padding + body)}", *headers]
        return "\r\n".join([*lines, "", padding + body]).encode()

    answers = exchange(affine_server, large(1) + post(2) + large(3) + large(4, "Connection: close"))

    assert re.findall(r'float_data":\[(\d)', answers) == ["2", "4", "6", "8"]


@pytest.mark.parametrize("second", ["Content-Length: 3", "Transfer-Encoding: chunked"])
def test_a_request_with_two_lengths_is_refused(affine_server, second):
    assert exchange(affine_server, post(1, second)).startswith("HTTP/1.1 400 ")
