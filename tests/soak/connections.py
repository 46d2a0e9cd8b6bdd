"""Connects over each protocol. `ask` sends all its requests, and then yields their replies."""

import gzip
import http.client
import json
import queue
import socket
import threading
from contextlib import suppress

import grpc
from tritonclient.grpc.service_pb2 import ModelInferResponse, ModelStreamInferResponse

from npu_serving.protocols.pipeline.messages import RPC_PATH
from tests.soak.payloads import KserveProto, PaddleProto, PipelineProto
from tests.soak.request_types import Prompt, Refusal
from tests.support.wire import GRPC_PATH, brpc_frame, brpc_replies, grpc_channel

PATIENCE_SECONDS = 90
"""Past the server's own --request_timeout, so that silence for this long is a hang."""
KSERVE = "/inference.GRPCInferenceService"
_BRPC_GZIP = 2
_BROKEN = ("Socket closed", "Connection reset", "RST_STREAM", "failed to connect", "GOAWAY")


def connect(server):
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def http_bytes(codec, request, compressed=False):
    path, headers, body = codec.encode(request)
    body = body if isinstance(request, Prompt) else request.as_sent(body)
    if compressed:
        body = gzip.compress(body, 1)
        headers = {**headers, "Content-Encoding": "gzip", "Accept-Encoding": "gzip"}
    fields = {"Host": "127.0.0.1", "Content-Length": len(body), **headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + body


def brpc_bytes(request, compressed=False):
    body = _paddle_body(request)
    if compressed:
        return brpc_frame(gzip.compress(body, 1), request.serial, compress_type=_BRPC_GZIP)
    return brpc_frame(body, request.serial)


def _paddle_body(request):
    return request.as_sent(PaddleProto.encode(request)[2])


class _SharedReader:
    """`http.client` would close the file after each reply, and lose those behind it."""

    def __init__(self, connection):
        self.file = connection.makefile("rb")

    def makefile(self, mode):
        return self

    def close(self):
        pass

    def flush(self):
        pass

    def __getattr__(self, name):
        return getattr(self.file, name)


class Http:
    def __init__(self, codec, server):
        self._codec, self._socket = codec, connect(server)
        self._reader = _SharedReader(self._socket)

    def ask(self, requests, compressed):
        self._socket.sendall(b"".join(http_bytes(self._codec, q, compressed) for q in requests))
        for _ in requests:
            response = http.client.HTTPResponse(self._reader)
            response.begin()
            body = response.read()
            if response.headers["Content-Encoding"] == "gzip":
                body = gzip.decompress(body)
            if response.status == 200:
                yield self._codec.answer(response.headers, body)
            else:
                refusal = json.loads(body)
                yield Refusal(response.status, refusal.get("error") or refusal["message"])

    def close(self):
        self._reader.file.close()
        self._socket.close()


class Brpc:
    def __init__(self, server):
        self._socket = connect(server)

    def ask(self, requests, compressed):
        self._socket.sendall(b"".join(brpc_bytes(each, compressed) for each in requests))
        replies = {r[0].correlation_id: r for r in brpc_replies(self._socket, len(requests))}
        for meta, body in (replies[each.serial] for each in requests):
            code, text = meta.response.error_code, meta.response.error_text
            yield Refusal(code, text) if code else PaddleProto.answer({}, body)

    def close(self):
        self._socket.close()


class _Grpc:
    def __init__(self, server):
        self._channel = grpc_channel(server)

    def ask(self, requests, compressed):
        method = self._channel.unary_unary(self.path)
        how = {"compression": grpc.Compression.Gzip if compressed else None}
        for call in [method.future(self.body(each), **how) for each in requests]:
            try:
                yield self.answer(call.result(PATIENCE_SECONDS))
            except grpc.RpcError as error:
                # grpcio gives a broken connection a status too, but one that it made up.
                if any(sign in error.details() for sign in _BROKEN):
                    raise
                yield Refusal(error.code().name, error.details())

    def close(self):
        self._channel.close()


class PaddleGrpc(_Grpc):
    path = GRPC_PATH
    body = staticmethod(_paddle_body)

    def answer(self, body):
        return PaddleProto.answer({}, body)


class KserveGrpc(_Grpc):
    path = f"{KSERVE}/ModelInfer"

    def body(self, request):
        return request.as_sent(KserveProto.body(request))

    def answer(self, body):
        return KserveProto.answer(ModelInferResponse.FromString(body))


class PipelineGrpc(_Grpc):
    path = RPC_PATH
    answer = staticmethod(PipelineProto.answer)

    def body(self, request):
        return request.as_sent(PipelineProto.body(request))


class KserveStream:
    def __init__(self, server):
        self._channel = grpc_channel(server)
        self._requests, self._replies = queue.SimpleQueue(), queue.SimpleQueue()
        method = self._channel.stream_stream(f"{KSERVE}/ModelStreamInfer")
        call = method(iter(self._requests.get, None))
        threading.Thread(target=self._listen, args=[call], daemon=True).start()

    def _listen(self, call):
        with suppress(grpc.RpcError):
            for body in call:
                self._replies.put(body)
        self._replies.put(None)

    def ask(self, requests, compressed):
        for each in requests:
            self._requests.put(KserveProto.body(each))
        for _ in requests:
            if (body := self._replies.get(timeout=PATIENCE_SECONDS)) is None:
                raise ConnectionError("the stream ended")
            reply = ModelStreamInferResponse.FromString(body)
            error = reply.error_message
            yield Refusal("a reply", error) if error else KserveProto.answer(reply.infer_response)

    def close(self):
        self._requests.put(None)
        self._channel.close()
