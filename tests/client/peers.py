"""Servers that are not ours, on loopback: each answers as its test tells it to."""

import gzip
import socket
import socketserver
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import grpc

from npu_serving.protocols.paddle.messages import EXACT
from npu_serving.transport.brpc_frames import RpcMeta

SERVICE = "baidu.paddle_serving.predictor.general_model.GeneralModelService"


def response(price=1.5, engines=("GeneralInferOp_0",), **fields):
    tensor = {"alias_name": "price", "elem_type": 1, "shape": [1, 1], "float_data": [price]}
    outputs = [{"engine_name": name, "tensor": [tensor]} for name in engines]
    return EXACT["Response"](outputs=outputs, **fields).SerializeToString()


@contextmanager
def listening(handler, tls=None):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def brpc_peer(answer):
    """`answer(meta, message)` gives a message, or (code, text). Gzips, as the stock server does."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while header := self.rfile.read(12):
                _, size, meta_size = struct.unpack("!4sII", header)
                asked = RpcMeta.FromString(self.rfile.read(meta_size))
                given = answer(asked, self.rfile.read(size - meta_size))
                meta, body = RpcMeta(correlation_id=asked.correlation_id), b""
                if isinstance(given, bytes):
                    meta.compress_type, meta.response.error_code, body = 2, 0, gzip.compress(given)
                else:
                    meta.response.error_code, meta.response.error_text = given
                head = meta.SerializeToString()
                sizes = struct.pack("!II", len(head) + len(body), len(head))
                self.wfile.write(b"PRPC" + sizes + head + body)

    return listening(Handler)


def http_peer(answer, tls=None):
    """`answer(request, body)` gives (status, headers, body)."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            asked = self.rfile.read(int(self.headers["content-length"]))
            status, headers, body = answer(self, asked)
            self.send_response_only(status)
            for header in {**headers, "Content-Length": len(body)}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    return listening(Handler, tls)


@contextmanager
def grpc_peer(answer, port=0, credentials=None):
    """grpcio's own server. `answer(message, context)` gives a message."""
    method = {"inference": grpc.unary_unary_rpc_method_handler(answer)}
    handlers = [grpc.method_handlers_generic_handler(SERVICE, method)]
    server = grpc.server(
        ThreadPoolExecutor(2), handlers, options=[("grpc.max_receive_message_length", -1)]
    )
    address = f"127.0.0.1:{port}"
    port = (
        server.add_secure_port(address, credentials)
        if credentials
        else server.add_insecure_port(address)
    )
    server.start()
    try:
        yield port
    finally:
        server.stop(0.05).wait()


@contextmanager
def held_port(*, listens):
    """A socket of our own that refuses connections, or takes them and never answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listens:
            held.listen()
        yield held
