"""The two ways to infer over gRPC: a call, and a message on a stream."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from npu_serving.core.errors import ServingError
from npu_serving.core.request import Reply
from npu_serving.core.tensors import Tensors
from npu_serving.protocols.kserve import grpc_codec
from npu_serving.protocols.kserve.exchange import Exchange
from npu_serving.protocols.kserve.inference import Ask
from npu_serving.protocols.kserve.messages import message
from npu_serving.scheduling.ordering import Hold, InOrder
from npu_serving.wire.connection import RpcCall
from npu_serving.wire.statuses import TRITON_STATUS_OF

if TYPE_CHECKING:
    from npu_serving.wire.grpc_calls import GrpcStream


class Unary(Exchange):
    __slots__ = ("_call", "_request", "_teach")

    def __init__(
        self, call: RpcCall, request: Any, teach: Callable[[Ask], None] | None = None
    ) -> None:
        self._call, self._request, self._teach = call, request, teach

    @property
    def caller(self) -> RpcCall:
        return self._call

    def read(self) -> Ask:
        request, self._request = self._request, None
        ask = grpc_codec.decode(request, self.plane.regions.as_seen_by(self._call))
        if self._teach:
            self._teach(ask)
        return ask

    def write(self, outputs: Tensors, is_last: bool) -> None:
        self._call.reply(grpc_codec.encoded(self.served, self.ask, outputs))

    def write_error(self, error: ServingError, is_last: bool) -> None:
        self._call.fail(error, TRITON_STATUS_OF)


class Streamed(Unary):
    """Clients pair replies with requests by their order, unless the model is decoupled."""

    takes_many_replies = True

    def __init__(self, stream: "GrpcStream", request: Any, order: InOrder) -> None:
        super().__init__(stream, request)
        self._stream, self._id = stream, request.id
        self._hold: Hold | None = order.take_turn()

    def read(self) -> Ask:
        if self._hold and self.served.contract.is_decoupled:
            hold, self._hold = self._hold, None
            hold(lambda: None, True)
        return super().read()

    def write(self, outputs: Tensors, is_last: bool) -> None:
        reply = None
        is_a_reply = outputs or isinstance(outputs, Reply) or not self.served.contract.is_decoupled
        if is_a_reply or (is_last and self.ask.wants_empty_final):
            reply = message("ModelStreamInferResponse")()
            grpc_codec.encode(reply.infer_response, self.served, self.ask, outputs)
        self._in_turn(reply, is_last)

    def write_error(self, error: ServingError, is_last: bool) -> None:
        """The stream stays open, unless its client asked for errors as statuses."""
        if self._stream.headers.get(b"triton_grpc_error") == b"true":
            self._in_turn(error, is_last)
        else:
            reply = message("ModelStreamInferResponse")(error_message=error.message)
            reply.infer_response.id = self._id
            self._in_turn(reply, is_last)

    def _in_turn(self, reply: Any, is_last: bool) -> None:
        if self._hold:
            self._hold(partial(self._send_on_stream, reply, is_last), is_last)
        else:
            self._send_on_stream(reply, is_last)

    def _send_on_stream(self, reply: Any, is_last: bool) -> None:
        if isinstance(reply, ServingError):
            self._stream.fail(reply, TRITON_STATUS_OF)
        elif reply is not None:
            reply.infer_response.parameters["triton_final_response"].bool_param = is_last
            self._stream.send(reply.SerializeToString())
        if is_last:
            self._stream.answered()
