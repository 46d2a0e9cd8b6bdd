"""Requests that reach the server in one read, and so in one turn of its loop."""

import http.client
import json

from tests.support.wire import connected


def kserve(*numbers, datatype="FP32"):
    tensor = {"name": "x", "datatype": datatype, "shape": [1, len(numbers)], "data": numbers}
    return {"inputs": [tensor]}


def burst(server, path, documents):
    """(status, parsed body) for each."""
    bodies = [json.dumps(each).encode() for each in documents]
    head = f"POST {path} HTTP/1.1\r\nContent-Length: %d\r\n\r\n".encode()
    with connected(server) as connection, connection.makefile("rb") as stream:
        connection.sendall(b"".join(head % len(body) + body for body in bodies))
        return [_next_reply(stream) for _ in bodies]


def _next_reply(stream):
    status = int(stream.readline().split()[1])
    length = http.client.parse_headers(stream)["Content-Length"]
    return status, json.loads(stream.read(int(length)))


def first_outputs(replies):
    return [body["outputs"][0]["data"] if status == 200 else status for status, body in replies]
