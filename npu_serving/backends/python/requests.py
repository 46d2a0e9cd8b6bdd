"""Defines `InferenceRequest`, which `execute` gets, and which a model makes to call another."""

import asyncio
import json
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from npu_serving.backends.python.errors import TritonModelException, as_text
from npu_serving.backends.python.responses import (
    InferenceResponse,
    InferenceResponseSender,
    ResponseIterator,
    as_response,
    plain_parameters,
)
from npu_serving.backends.python.server_proxy import SERVER
from npu_serving.backends.python.tensors import Tensor, as_arrays, as_tensors
from npu_serving.core.request import RequestOptions
from npu_serving.core.tensors import Tensors

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2


class InferenceTrace:
    """Requests are not traced, but models pass this from one request to the next."""

    def get_context(self) -> None:
        return None


class InferenceRequest:
    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: object = None,
        trace: object = None,
        parameters: Any = None,
    ) -> None:
        self._inputs = list(inputs)
        self._model = (as_text(model_name), str(model_version) if int(model_version) >= 0 else "")
        is_named = isinstance(correlation_id, str | bytes)
        self._options = RequestOptions(
            as_text(request_id),
            tuple(map(as_text, requested_output_names)),
            timeout=int(timeout) / 1e6,
            sequence=as_text(correlation_id) if is_named else int(correlation_id),
            parameters=plain_parameters(parameters),
        )
        self.set_flags(flags)

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return self._options.id

    def correlation_id(self) -> int | str:
        return self._options.sequence

    def flags(self) -> int:
        return self._options.starts + 2 * self._options.ends

    def set_flags(self, flags: int) -> None:
        self._options = replace(self._options, starts=bool(flags & 1), ends=bool(flags & 2))

    def timeout(self) -> int:
        return round(self._options.timeout * 1e6)

    def parameters(self) -> str:
        return json.dumps(self._options.parameters, separators=(",", ":"), ensure_ascii=False)

    def requested_output_names(self) -> set[str]:
        return set(self._options.outputs)

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        call = (*self._model, as_arrays(self._inputs), self._options, bool(decoupled))
        number, answers = SERVER.ask_for_many("infer", *call)
        return ResponseIterator(number, answers) if decoupled else as_response(answers.get()[0])

    def async_exec(self, decoupled: bool = False) -> "asyncio.Future[Any]":
        return asyncio.get_running_loop().run_in_executor(None, partial(self.exec, decoupled))


class IncomingRequest(InferenceRequest):
    def __init__(
        self,
        key: int,
        inputs: Tensors,
        options: RequestOptions,
        outputs: list[str],
        is_decoupled: bool,
    ) -> None:
        self._key, self._inputs, self._options = key, as_tensors(inputs), options
        self._all_outputs = outputs
        self._sender = InferenceResponseSender(key, True) if is_decoupled else None

    def requested_output_names(self) -> set[str]:
        return set(self._options.outputs or self._all_outputs)

    def get_response_sender(self) -> InferenceResponseSender:
        if self._sender is None:
            self._sender = InferenceResponseSender(self._key, False)
        return self._sender

    def is_cancelled(self) -> bool:
        return bool(SERVER.ask("is_cancelled", self._key))

    def set_release_flags(self, flags: int) -> None:
        if flags != TRITONSERVER_REQUEST_RELEASE_ALL:
            raise TritonModelException(
                "a request cannot be rescheduled: there are no iterative sequences"
            )


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return next((each for each in inference_request.inputs() if each.name() == name), None)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((each for each in inference_response.output_tensors() if each.name() == name), None)
