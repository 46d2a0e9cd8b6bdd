"""Requests built by hand and sent over each transport, for what no real client would send."""

import json
import socket
from contextlib import contextmanager

import grpc

from npu_serving.protocols.paddle.messages import EXACT, PACKAGE, SERVICE
from npu_serving.transport.brpc_frames import FrameReader, RpcMeta, frame
from npu_serving.transport.limits import TransportLimits
from tests.support.server import INFERENCE, RefusedError

Request, Response = EXACT["Request"], EXACT["Response"]
GRPC_PATH = f"/{PACKAGE}.{SERVICE}/inference"


@contextmanager
def connected(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        yield connection


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def brpc_frame(body, correlation_id=1, method="inference", **meta):
    request = {"service_name": f"{PACKAGE}.{SERVICE}", "method_name": method}
    return frame(RpcMeta(request=request, correlation_id=correlation_id, **meta), body)


def brpc_replies(connection, count):
    reader, replies = FrameReader(TransportLimits()), []
    while len(replies) < count:
        data = connection.recv(1 << 20)
        assert data, "the server hung up"
        replies += reader.feed(data)
    return replies


def over_brpc(server, body, **meta):
    with connected(server) as connection:
        connection.sendall(brpc_frame(body, **meta))
        [(meta, message)] = brpc_replies(connection, 1)
    if meta.response.error_code:
        raise RefusedError(meta.response.error_code, meta.response.error_text)
    return Response.FromString(message)


def over_http(server, body, headers=None):
    headers = {"Content-Type": "application/proto", **(headers or {})}
    status, reply = server.request("POST", INFERENCE, body, headers)
    if status != 200:
        raise RefusedError(status, json.loads(reply)["error"])
    return Response.FromString(reply)


def grpc_channel(server):
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    return grpc.insecure_channel(f"127.0.0.1:{server.port}", options)


def over_grpc(server, body, path=GRPC_PATH, **options):
    with grpc_channel(server) as channel:
        try:
            return Response.FromString(channel.unary_unary(path)(body, **options))
        except grpc.RpcError as error:
            raise RefusedError(error.code().value[0], error.details()) from None


TRANSPORTS = {"brpc": over_brpc, "http": over_http, "grpc": over_grpc}


def floats(*values, name="x", shape=None, **fields):
    """A tensor's fields; one row, unless `shape` says otherwise."""
    shape = [1, len(values)] if shape is None else shape
    return {"name": name, "elem_type": 1, "shape": shape, "float_data": list(values), **fields}


def encoded(*tensors, **fields):
    return Request(tensor=tensors, **fields).SerializeToString()


def first_floats(response):
    return list(response.outputs[0].tensor[0].float_data)
