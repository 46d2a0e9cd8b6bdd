"""Serves `ModelInfer`, with the fast path for requests that repeat."""

from functools import partial
from typing import Any

from npu_serving.core.pieces import Bytes
from npu_serving.core.tensors import Tensors
from npu_serving.fast_path.response_template import Encode
from npu_serving.fast_path.templates_by_route import FastPath
from npu_serving.models.served_model import ServedModel
from npu_serving.protocols.kserve import grpc_codec
from npu_serving.protocols.kserve.control_plane import ControlPlane
from npu_serving.protocols.kserve.fast_path_codec import KServeCodec, may_repeat
from npu_serving.protocols.kserve.grpc_inference import Unary, receive
from npu_serving.protocols.kserve.inference import InferRequest
from npu_serving.protocols.kserve.messages import parse
from npu_serving.transport.connection import RpcCall


class ModelInferRoute:
    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._fast_path = FastPath(plane.admission)

    def __call__(self, call: RpcCall) -> None:
        if not self._fast_path.take(call):
            self._take_usual_path(call)

    def _take_usual_path(self, call: RpcCall) -> None:
        body, call.body = call.body, b""
        receive(call, body, partial(self._start, call, body))

    def _start(self, call: RpcCall, body: Bytes, request: Any, is_slow: bool) -> None:
        where = (self._plane, request.model_name, request.model_version)
        is_due = self._fast_path.should_learn(body)
        learn = partial(self._learn, where, bytes(body)) if is_due else None
        Unary(call, request, is_slow, learn).start(*where)

    def _learn(self, where: tuple[ControlPlane, str, str], body: bytes, ask: InferRequest) -> None:
        if may_repeat(ask):
            self._fast_path.learn(body, ask.inputs, _GrpcCodec(*where, self._take_usual_path, ask))


class _GrpcCodec(KServeCodec):
    def decode(self, body: bytes) -> Tensors:
        return grpc_codec.decode(parse("ModelInferRequest", body), self.plane.regions).inputs

    def encoder(self, model: ServedModel, seconds: float) -> Encode:
        return lambda outputs: (grpc_codec.encoded(model, self.ask, outputs), None)

    def send(self, call: RpcCall, body: bytes, json_length: int | None) -> None:
        call.reply(body)
