"""Serves one model's `/infer`, with the fast path for requests that repeat."""

from dataclasses import dataclass
from functools import partial

from npu_serving.core.tensors import Tensors
from npu_serving.fast_path.response_template import Encode
from npu_serving.fast_path.templates_by_route import FastPath
from npu_serving.models.served_model import ServedModel
from npu_serving.protocols.kserve import http_codec
from npu_serving.protocols.kserve.control_plane import ControlPlane
from npu_serving.protocols.kserve.fast_path_codec import KServeCodec, may_repeat
from npu_serving.protocols.kserve.http_inference import JSON_LENGTH, Infer, send_reply
from npu_serving.protocols.kserve.inference import InferRequest
from npu_serving.transport.http_call import HttpCall

_MOST_JSON_LENGTHS = 16


class InferRoute:
    def __init__(self, plane: ControlPlane, name: str, version: str) -> None:
        self._where = (plane, name, version)
        self._fast_path: dict[bytes | None, FastPath] = {}
        """By the header that says where the JSON ends, on which a body's meaning depends."""

    def __call__(self, call: HttpCall) -> None:
        fast_path = self._fast_path.get(call.head.headers.get(JSON_LENGTH))
        if not (fast_path and fast_path.take(call)):
            self._take_usual_path(call)

    def _take_usual_path(self, call: HttpCall) -> None:
        Infer(call, self._learn).start(*self._where)

    def _learn(self, body: bytes | memoryview, length: bytes | None, ask: InferRequest) -> None:
        if length not in self._fast_path:
            if len(self._fast_path) == _MOST_JSON_LENGTHS:
                del self._fast_path[next(iter(self._fast_path))]
            self._fast_path[length] = FastPath(self._where[0].admission)
        if self._fast_path[length].should_learn(body) and may_repeat(ask):
            codec = _HttpCodec(*self._where, self._take_usual_path, ask, length)
            self._fast_path[length].learn(bytes(body), ask.inputs, codec)


@dataclass
class _HttpCodec(KServeCodec):
    length: bytes | None

    def decode(self, body: bytes) -> Tensors:
        contract = self.find_model().contract
        return http_codec.decode(body, self.length, contract, self.plane.regions).inputs

    def encoder(self, model: ServedModel, seconds: float) -> Encode:
        return partial(http_codec.encode, model, self.ask)

    send = staticmethod(send_reply)
