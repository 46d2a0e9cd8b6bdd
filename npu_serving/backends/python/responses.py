"""Defines `InferenceResponse`, and the sender and iterator for a stream of responses."""

import _thread
import json
from collections.abc import Iterable
from queue import SimpleQueue
from typing import Any

from npu_serving.backends.python.errors import TritonModelException, for_model, for_server
from npu_serving.backends.python.server_proxy import SERVER
from npu_serving.backends.python.tensors import Tensor, as_arrays, as_tensors
from npu_serving.core.bounds import check_output_size, size_of_tensors
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import Outcome, Parameters, Reply

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1


class InferenceResponse:
    def __init__(
        self, output_tensors: Iterable[Tensor] = (), error: Any = None, parameters: Any = None
    ) -> None:
        self._tensors = list(output_tensors or ())
        if not all(isinstance(each, Tensor) for each in self._tensors):
            raise TritonModelException("output_tensors must be a list of pb_utils.Tensor")
        self._error = error
        self._parameters = plain_parameters(parameters)

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> Any:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters) if self._parameters else ""


def plain_parameters(parameters: Any) -> Parameters:
    given = json.loads(parameters or "{}") if isinstance(parameters, str) else parameters or {}
    for name, value in given.items():
        if type(name) is not str or type(value) not in (bool, int, float, str):
            raise TritonModelException(f"parameter {name!r} must be a bool, an int or a str")
    return dict(given)


def as_outcome(response: InferenceResponse) -> Outcome:
    if not isinstance(response, InferenceResponse):
        raise TritonModelException(f"expected an InferenceResponse, but got {type(response)}")
    if response.has_error():
        return for_server(response.error())
    outputs = as_arrays(response.output_tensors())
    try:
        check_output_size(size_of_tensors(outputs))
    except ServingError as error:
        return error.with_traceback(None)
    if outputs and not response._parameters:
        return outputs
    reply = Reply(outputs)
    reply.parameters = response._parameters
    return reply


def as_response(outcome: Outcome) -> InferenceResponse:
    if isinstance(outcome, ServingError):
        return InferenceResponse(error=for_model(outcome))
    return InferenceResponse(as_tensors(outcome), None, getattr(outcome, "parameters", None))


class InferenceResponseSender:
    def __init__(self, key: int, is_decoupled: bool) -> None:
        self._key, self._is_decoupled = key, is_decoupled
        self._is_closed = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if self._is_closed:
            raise TritonModelException("Unable to send response. Response sender has been closed.")
        if response is None and not flags:
            raise TritonModelException("send needs a response, or the final flag")
        outcome = {} if response is None else as_outcome(response)
        self._is_closed = bool(flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        SERVER.send("reply", self._key, outcome, self._is_closed or not self._is_decoupled)

    def is_cancelled(self) -> bool:
        return bool(SERVER.ask("is_cancelled", self._key))

    def __del__(self) -> None:
        if not self._is_closed:
            message = "the model dropped the request without sending its final response"
            reply = ("reply", self._key, ServingError(Cause.INTERNAL, message), True)
            # This thread may be in the middle of sending something else.
            _thread.start_new_thread(SERVER.send, reply)


class ResponseIterator:
    """As in Triton, the last response is empty if the model sent its final flag alone."""

    def __init__(self, number: int, answers: SimpleQueue[tuple[Any, bool]]) -> None:
        self._number, self._answers = number, answers
        self._is_over = False

    def __iter__(self) -> "ResponseIterator":
        return self

    def __next__(self) -> InferenceResponse:
        if self._is_over:
            raise StopIteration
        outcome, self._is_over = self._answers.get()
        return as_response(outcome)

    def cancel(self) -> None:
        SERVER.tell("cancel", self._number)
