"""Simulates clients that disconnect at the worst moment."""

import socket
import struct
from contextlib import contextmanager, suppress

import grpc

from tests.soak import payloads
from tests.soak.connections import KSERVE, PATIENCE_SECONDS, brpc_bytes, connect, http_bytes
from tests.soak.models import MODELS, USUAL
from tests.soak.request_types import Prompt, TensorRequest
from tests.support.wire import grpc_channel

_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"


@contextmanager
def _leaving(server, random):
    """A connection that ends with a reset as often as with a close."""
    with connect(server) as connection:
        if random.random() < 0.5:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        yield connection


def _some_requests(random):
    requests = [TensorRequest(random.choice(USUAL), random) for _ in range(3)]
    if random.random() < 0.5:
        return b"".join(map(brpc_bytes, requests))
    return b"".join(http_bytes(payloads.KserveBinary, each) for each in requests)


def mid_request(server, random):
    whole = _HTTP2_PREFACE if random.random() < 0.2 else _some_requests(random)
    with _leaving(server, random) as connection:
        connection.sendall(whole[: random.integers(len(whole))])


def before_the_reply(server, random):
    with _leaving(server, random) as connection:
        connection.sendall(_some_requests(random))


def mid_reply(server, random):
    """The reply is a megabyte, so most of it has not been read."""
    with _leaving(server, random) as connection:
        request = TensorRequest(MODELS["wide"], random, rows=4)
        connection.sendall(http_bytes(payloads.KserveBinary, request))
        assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"


def mid_generation(server, random):
    prompt = Prompt(random)
    prompt.count, prompt.is_streamed = 40, True
    with _leaving(server, random) as connection:
        connection.sendall(http_bytes(payloads.OpenAi, prompt))
        connection.recv(1)


def mid_stream(server, random):
    bodies = [payloads.KserveProto.body(TensorRequest(model, random)) for model in USUAL]
    with grpc_channel(server) as channel:
        method = channel.stream_stream(f"{KSERVE}/ModelStreamInfer")
        call = method(iter(bodies), timeout=PATIENCE_SECONDS)
        next(call)
        call.cancel()


def at_a_deadline(server, random):
    body = payloads.KserveProto.body(TensorRequest(random.choice(USUAL), random))
    with grpc_channel(server) as channel, suppress(grpc.RpcError):
        channel.unary_unary(f"{KSERVE}/ModelInfer")(body, timeout=random.uniform(0.001, 0.01))


def after_noise(server, random):
    start = [b"", b"PRPC", b"POST ", _HTTP2_PREFACE][random.integers(4)]
    with _leaving(server, random) as connection:
        connection.sendall(start + random.bytes(200))


DISCONNECTS = {
    each.__name__.replace("_", " "): each
    for each in (
        mid_request,
        before_the_reply,
        mid_reply,
        mid_generation,
        mid_stream,
        at_a_deadline,
        after_noise,
    )
}
