"""One model's `/infer`, with the express lanes of the requests that its clients repeat."""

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
        self._express: dict[bytes | None, FastPath] = {}
        """By the header that says where the JSON ends, on which a body's meaning depends."""

    def __call__(self, call: HttpCall) -> None:
        express = self._express.get(call.head.headers.get(JSON_LENGTH))
        if not (express and express.take(call)):
            self._take_the_long_way(call)

    def _take_the_long_way(self, call: HttpCall) -> None:
        Infer(call, self._teach).start(*self._where)

    def _teach(self, body: bytes | memoryview, length: bytes | None, ask: InferRequest) -> None:
        if length not in self._express:
            if len(self._express) == _MOST_JSON_LENGTHS:
                del self._express[next(iter(self._express))]
            self._express[length] = FastPath(self._where[0].admission)
        if self._express[length].is_due_a_lesson(body) and may_repeat(ask):
            guide = _HttpCodec(*self._where, self._take_the_long_way, ask, length)
            self._express[length].learn(bytes(body), ask.inputs, guide)


@dataclass
class _HttpCodec(KServeCodec):
    length: bytes | None

    def decode(self, body: bytes) -> Tensors:
        contract = self.find_model().contract
        return http_codec.decode(body, self.length, contract, self.plane.regions).inputs

    def encoder(self, model: ServedModel, seconds: float) -> Encode:
        return partial(http_codec.encode, model, self.ask)

    send = staticmethod(send_reply)
