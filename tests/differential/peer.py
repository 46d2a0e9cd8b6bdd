"""Calls one of the two servers through the stock `tritonclient`, and records what it answers."""

from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.triton import HTTP_STATUS_OF

UNARY = ("http", "json", "grpc")
"""The transports of one request and one response. "http" sends tensors as binary."""
_SECONDS = 60


@dataclass(frozen=True)
class Tensor:
    """Equal only to a tensor with the same type, shape and bits."""

    datatype: str
    shape: tuple[int, ...]
    bits: Any = field(repr=False)
    values: Any = field(compare=False)


@dataclass(frozen=True)
class Answer:
    """One response. The wording of an error is not compared."""

    status: str = "OK"
    """Else HTTP's number, gRPC's name, or "ERROR" on a stream, which has no statuses."""
    outputs: dict[str, Tensor] = field(default_factory=dict)
    value: Any = None
    """For an inference, its model, version, id and parameters."""
    message: str = field(default="", compare=False)

    @property
    def is_ok(self):
        return self.status == "OK"

    def failed_with(self, status):
        """`status` is HTTP's. It stands for its gRPC twin too, and for any error on a stream."""
        return self.status in (str(status), "ERROR") or HTTP_STATUS_OF.get(self.status) == status


class Peer:
    """One server, with its own copy of the repository at `root`. One thread may use it."""

    def __init__(self, server, grpc_port, root):
        self.server, self.root = server, root
        self._http = tritonclient.http.InferenceServerClient(
            f"127.0.0.1:{server.port}", network_timeout=_SECONDS
        )
        self._grpc = tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{grpc_port}")

    def close(self):
        with closing(self._http):
            self._grpc.close()

    def call(self, transport, method, *arguments, **options):
        """Any method of the client. What it returns is the answer's `value`."""
        client = self._grpc if transport == "grpc" else self._http
        try:
            return Answer(value=getattr(client, method)(*arguments, **options))
        except InferenceServerException as error:
            return _refusal(error)

    def send(self, request, headers=()):
        """A `ModelInferRequest` as it is, even one that the client would not build."""
        try:
            reply = self._grpc._client_stub.ModelInfer(request, _SECONDS, tuple(headers))
        except grpc.RpcError as error:
            return Answer(error.code().name, message=error.details())
        return _answer_of(tritonclient.grpc.InferResult(reply))

    def infer(self, transport, model, inputs, outputs=(), **options):
        """`inputs` has arrays by name, or pairs of a datatype and an array, as BF16 needs.

        `outputs` has names, or maps each to a number of classes.
        """
        if transport == "grpc":
            options["client_timeout"] = _SECONDS
        tensors = _tensors(transport, inputs, outputs)
        answer = self.call(transport, "infer", model, **tensors, **options)
        return _answer_of(answer.value) if answer.is_ok else answer

    def stream(self, model, inputs, outputs=(), **options):
        """Every response to one request, on a gRPC stream of its own."""
        return self.stream_all([dict(model=model, inputs=inputs, outputs=outputs, **options)])

    def stream_all(self, requests, headers=None):
        """Every response to several requests on one stream. Each has the arguments of `stream`."""
        answers = []

        def take(result, error):
            answers.append(_refusal(error) if error else _answer_of(result))

        def send(model, inputs, outputs=(), **options):
            self._grpc.async_stream_infer(model, **_tensors("grpc", inputs, outputs), **options)

        self._grpc.start_stream(take, stream_timeout=_SECONDS, headers=headers)
        try:
            for request in requests:
                send(**request)
        finally:
            self._grpc.stop_stream()  # It waits until the server ends the stream.
        return answers


def _tensors(transport, inputs, outputs):
    library = tritonclient.grpc if transport == "grpc" else tritonclient.http
    how = {"binary_data": False} if transport == "json" else {}
    sent = []
    for name, given in inputs.items():
        kind, array = given if type(given) is tuple else (np_to_triton_dtype(given.dtype), given)
        sent.append(library.InferInput(name, list(array.shape), kind))
        sent[-1].set_data_from_numpy(array, **how)
    classes = outputs if isinstance(outputs, dict) else dict.fromkeys(outputs, 0)
    asked = [library.InferRequestedOutput(n, class_count=k, **how) for n, k in classes.items()]
    return {"inputs": sent, "outputs": asked or None}


def _refusal(error):
    status = (error.status() or "ERROR").removeprefix("StatusCode.")
    return Answer(status, message=error.message())


def _answer_of(result):
    reply = result.get_response()
    if isinstance(reply, dict):
        head = {name: reply.get(name, "") for name in ("model_name", "model_version", "id")}
        head["parameters"] = reply.get("parameters", {})
        listed = [
            (each["name"], each["datatype"], each["shape"]) for each in reply.get("outputs", ())
        ]
    else:
        head = {name: getattr(reply, name) for name in ("model_name", "model_version", "id")}
        head["parameters"] = {
            name: getattr(each, each.WhichOneof("parameter_choice"))
            for name, each in reply.parameters.items()
        }
        listed = [(each.name, each.datatype, each.shape) for each in reply.outputs]
    outputs = {name: _tensor(result, name, kind, tuple(shape)) for name, kind, shape in listed}
    return Answer(outputs=outputs, value=head)


def _tensor(result, name, datatype, shape):
    try:
        values = result.as_numpy(name)
    except ValueError:  # Its data does not fill its shape.
        return Tensor(datatype, shape, None, None)
    bits = values.tolist() if values.dtype == np.object_ else values.tobytes()
    return Tensor(datatype, shape, bits, values.tolist())
