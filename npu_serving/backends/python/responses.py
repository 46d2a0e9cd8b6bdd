"""Defines `InferenceResponse`, and the sender for a stream of responses."""

import _thread
import json
import threading
from collections.abc import Iterable
from typing import Any

from npu_serving.backends.python import arguments
from npu_serving.backends.python.errors import (
    TritonError,
    TritonModelException,
    for_model,
    for_server,
)
from npu_serving.backends.python.messages import pack_error, unpack_error
from npu_serving.backends.python.server_proxy import SERVER
from npu_serving.backends.python.tensors import Tensor, as_tensors, checked_tensors, packed_tensors
from npu_serving.core.errors import Cause, ServingError

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
_BYTES_AHEAD = 1 << 20
"""How much a sender sends before it asks the server for room again."""


class InferenceResponse:
    def __init__(
        self, output_tensors: Iterable[Tensor] = (), error: Any = None, parameters: Any = None
    ) -> None:
        self._tensors = checked_tensors("output_tensors", output_tensors)
        self._error = None if error is None else arguments.instance("error", error, TritonError)
        self._parameters = checked_parameters(parameters)
        self._is_received = False

    def output_tensors(self) -> list[Tensor]:
        return self._tensors[:]

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return (compact_json if self._is_received else json.dumps)(self._parameters)


def compact_json(parameters: dict[str, Any]) -> str:
    """As Triton writes the parameters that a model receives."""
    return json.dumps(parameters, separators=(",", ":"), ensure_ascii=False)


def checked_parameters(parameters: Any) -> dict[str, Any]:
    if parameters is None:
        return {}
    if not isinstance(parameters, dict):
        raise TritonModelException(f"parameters must be a dict, not {type(parameters).__name__}")
    for name, value in parameters.items():
        is_number = isinstance(value, int) and -(2**63) <= value < 2**63
        if not (isinstance(name, str) and (is_number or isinstance(value, str))):
            raise TritonModelException(
                f"parameter {name!r} needs a str as its name, and a bool, a 64-bit int or a str "
                "as its value"
            )
    # This drops the model's own subclasses, and what UTF-8 cannot hold.
    plain: dict[str, Any] = json.loads(arguments.text("parameters", compact_json(parameters)))
    return plain


def pack_response(response: InferenceResponse) -> object:
    if response._error is not None:
        return for_server(response._error)
    outputs: dict[str, Tensor] = {}
    for each in response._tensors:
        outputs.setdefault(each._name, each)  # Of two with one name, the first counts.
    # Outputs that are too large must never reach the server's process.
    if (size := size_of(outputs.values())) > SERVER.most_bytes:
        limit = f"past the limit of {SERVER.most_bytes} (--max_body_size)"
        return pack_error(Cause.TOO_LARGE, f"the outputs take {size} bytes, {limit}")
    return packed_tensors(outputs.values()), response._parameters


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum(map(_size_of, tensors))


def _size_of(tensor: Tensor) -> int:
    if (data := tensor._data).dtype.hasobject:
        return int(SERVER.string_bytes * data.size + sum(map(len, data.flat)))
    return int(data.nbytes)


def unpack_response(packed: Any) -> InferenceResponse:
    """None is a final flag that came alone."""
    response = InferenceResponse()
    response._is_received = True
    if isinstance(error := unpack_error(packed), ServingError):
        response._error = for_model(error)
    elif packed:
        response._tensors, response._parameters = as_tensors(packed[0]), packed[1]
    return response


class InferenceResponseSender:
    _counting = threading.Lock()

    def __init__(self, key: int, is_decoupled: bool) -> None:
        self._key, self._is_decoupled = key, is_decoupled
        self._has_responded = self._is_closed = False
        self._room, self._sent_bytes = 1, 0

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if response is not None:
            arguments.instance("response", response, InferenceResponse)
        if (flags := arguments.integer("flags", flags, 0, 2**32)) > 1:
            raise TritonModelException("Unable to send response. Unsupported flag provided.")
        if response is None and not flags:
            raise TritonModelException("send needs a response, or the final flag")
        self._count(response is not None, is_final=bool(flags))
        packed = None if response is None else pack_response(response)
        if response is not None and self._is_decoupled:
            self._wait_for_room(size_of(response._tensors))
        SERVER.send("reply", self._key, packed, bool(flags) or not self._is_decoupled)

    def is_cancelled(self) -> bool:
        return bool(SERVER.ask("is_cancelled", self._key))

    def _wait_for_room(self, size: int) -> None:
        """The server answers once the next step, or the client, can take more responses."""
        if self._room < 1 or self._sent_bytes > min(_BYTES_AHEAD, SERVER.most_bytes // 4):
            room = SERVER.ask("room", self._key)
            self._room, self._sent_bytes = room if isinstance(room, int) else 1, 0
        self._room -= 1
        self._sent_bytes += size

    def _count(self, has_response: bool, is_final: bool) -> None:
        """Raises unless this may follow what was sent before."""
        with self._counting:
            if not self._is_decoupled and has_response == self._has_responded:
                fault = "more than one response" if has_response else "the final flag first"
                raise TritonModelException(
                    f"Unable to send response. Non-decoupled model cannot send {fault}."
                )
            if self._is_closed:
                raise TritonModelException(
                    "Unable to send response. Response sender has been closed."
                )
            self._has_responded, self._is_closed = True, is_final

    def __del__(self) -> None:
        if not self._is_closed:
            message = "the model dropped the request without sending its final response"
            reply = ("reply", self._key, pack_error(Cause.INTERNAL, message), True)
            # This thread may be in the middle of sending something else.
            _thread.start_new_thread(SERVER.send, reply)
