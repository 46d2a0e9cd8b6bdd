"""Defines `InferenceRequest`, which `execute` gets, and which a model makes to call another."""

import asyncio
import json
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from npu_serving.backends.python import arguments
from npu_serving.backends.python.errors import TritonModelException
from npu_serving.backends.python.messages import Options
from npu_serving.backends.python.response_iterator import IncomingStream, ResponseIterator
from npu_serving.backends.python.responses import (
    InferenceResponse,
    InferenceResponseSender,
    checked_parameters,
    compact_json,
    unpack_response,
)
from npu_serving.backends.python.server_proxy import SERVER, running_future
from npu_serving.backends.python.services import PreferredMemory
from npu_serving.backends.python.tensors import Tensor, as_tensors, checked_tensors, packed_tensors

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2


class InferenceTrace:
    """Stands for a request's span. A call that is given it joins the request's trace."""

    _context = ""

    def get_context(self) -> str | None:
        """The W3C headers of the span, as a JSON object. None if the request is not traced."""
        return self._context or None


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
        if preferred_memory is not None:
            arguments.instance("preferred_memory", preferred_memory, PreferredMemory)
        if trace is not None:
            arguments.instance("trace", trace, InferenceTrace)
        self._inputs = checked_tensors("inputs", inputs)
        version = arguments.integer("model_version", model_version, -(2**63), 2**63)
        self._model = (
            arguments.text("model_name", model_name),
            "" if version == -1 else str(version),
        )
        self._options = Options(
            arguments.text("request_id", request_id),
            _checked_outputs(requested_output_names),
            arguments.integer("timeout", timeout, 0, 2**64),
            _checked_sequence(correlation_id),
            arguments.integer("flags", flags, 0, 2**32),
            checked_parameters(parameters),
            trace._context if isinstance(trace, InferenceTrace) else "",
        )

    def inputs(self) -> list[Tensor]:
        return self._inputs[:]

    def request_id(self) -> str:
        return self._options.id

    def correlation_id(self) -> int | str:
        return self._options.sequence

    def flags(self) -> int:
        return self._options.flags

    def set_flags(self, flags: int) -> None:
        self._options = self._options._replace(flags=arguments.integer("flags", flags, 0, 2**32))

    def timeout(self) -> int:
        return self._options.timeout

    def parameters(self) -> str:
        return json.dumps(self._options.parameters)

    def requested_output_names(self) -> set[str]:
        return set(self._options.outputs)

    def trace(self) -> InferenceTrace:
        trace = InferenceTrace()
        trace._context = self._options.trace
        return trace

    def get_response_sender(self) -> InferenceResponseSender:
        raise TritonModelException("only a request that execute was given has a response sender")

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        return self._call(decoupled).result()

    def async_exec(self, decoupled: bool = False) -> "asyncio.Future[Any]":
        """No thread waits for the call, so any number of them overlap."""
        loop = asyncio.get_running_loop()
        return asyncio.wrap_future(self._call(decoupled), loop=loop)

    def _call(self, decoupled: object) -> Future[InferenceResponse | ResponseIterator]:
        """As in Triton, a stream's iterator comes with its first response."""
        streams, result = arguments.flag("decoupled", decoupled), running_future()
        call = (*self._model, packed_tensors(self._inputs), tuple(self._options), streams)
        if streams:
            IncomingStream(call, result)
        else:
            SERVER.ask_for_many(
                lambda packed, _: result.set_result(unpack_response(packed)), "infer", *call
            )
        return result


def _checked_outputs(given: object) -> tuple[str, ...]:
    listed = arguments.listed("requested_output_names", given)
    if not all(names := [arguments.text("a requested output's name", each) for each in listed]):
        raise TritonModelException("a requested output's name should not be empty")
    return tuple(dict.fromkeys(names))


def _checked_sequence(given: object) -> int | str:
    if isinstance(given, str):
        return arguments.text("correlation_id", given)
    if given is not None and not isinstance(given, int):
        raise TritonModelException("Correlation ID must be integer or string")
    return arguments.integer("correlation_id", given, 0, 2**64)


class IncomingRequest(InferenceRequest):
    def __init__(
        self,
        key: int,
        inputs: list[Any],
        options: tuple[Any, ...],
        model: tuple[str, str],
        outputs: list[str],
        is_decoupled: bool,
    ) -> None:
        self._key, self._inputs, self._options = key, as_tensors(inputs), Options(*options)
        self._model, self._all_outputs = model, outputs
        self._sender = InferenceResponseSender(key, is_decoupled)

    def parameters(self) -> str:
        return compact_json(self._options.parameters)

    def requested_output_names(self) -> set[str]:
        return set(self._options.outputs or self._all_outputs)

    def get_response_sender(self) -> InferenceResponseSender:
        return self._sender

    def is_cancelled(self) -> bool:
        return self._sender.is_cancelled()

    def set_release_flags(self, flags: int) -> None:
        if arguments.integer("flags", flags, 0, 2**32) == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE:
            raise TritonModelException(
                "a request cannot be rescheduled: there are no iterative sequences"
            )


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return next((each for each in inference_request.inputs() if each.name() == name), None)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((each for each in inference_response.output_tensors() if each.name() == name), None)
