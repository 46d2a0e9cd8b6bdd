"""Reads and writes the bodies of `/generate`: flat JSON objects, keyed by tensor names."""

from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from npu_serving.core.bounds import check_elements
from npu_serving.core.errors import invalid
from npu_serving.core.json_text import LISTS, read_json_object
from npu_serving.core.json_writing import dumps
from npu_serving.core.pieces import Bytes
from npu_serving.core.spec import TensorSpec
from npu_serving.core.tensors import OPEN, Array, Tensors
from npu_serving.models.served_model import ServedModel
from npu_serving.protocols.kserve.http_codec import head_of
from npu_serving.protocols.kserve.inference import (
    SCHEDULING,
    InferRequest,
    make_infer_request,
    scalar,
)
from npu_serving.protocols.kserve.json_tensors import from_json, member, to_json


def decode(body: Bytes, served: ServedModel, streams: bool) -> InferRequest:
    contract = served.contract
    numbers = {(name,) for name, spec in contract.inputs.items() if not spec.dtype.hasobject}
    document = read_json_object(
        body, (set() if served.kind.generates_text else numbers).__contains__
    )
    request_id = member(document, "id", str) if "id" not in contract.inputs else ""
    nested, given = member(document, "parameters", dict), dict[str, Any]()
    for name, value in document.items():  # Of two values for a name, the later one counts.
        given.update(nested if name == "parameters" else {name: value})
    if served.kind.generates_text:
        # A request's parameters cannot hold a list, such as `stop`, but this input can.
        given = {"stream": streams, **_object(given.pop("sampling_parameters", {})), **given}
        if given["stream"] is True and not streams:
            raise invalid("/generate gives one reply; to stream, call /generate_stream")
        own = {
            name: given.pop(name) for name in list(given) if name not in (*contract.inputs, "id")
        }
        given["sampling_parameters"] = own
    inputs = {
        name: _tensor(spec, given.pop(name))
        for name, spec in contract.inputs.items()
        if name in given
    }
    # Triton reserves no name here, so the model gets even those that our scheduler reads.
    parameters = {name: scalar(name, value) for name, value in given.items() if name != "id"}
    scheduling = {n: v for n, v in parameters.items() if type(v) in SCHEDULING.get(n, ())}
    infer_request = make_infer_request(inputs, request_id, scheduling, ())
    infer_request.options = replace(infer_request.options, parameters=parameters)
    return infer_request


def _object(value: Any) -> dict[str, Any]:
    return read_json_object(value.encode() if type(value) is str else dumps(value))


def _tensor(spec: TensorSpec, value: Any) -> Array:
    """The last open axis, which may be the batch, takes the values that the fixed ones leave."""
    data = value if type(value) in LISTS else [value]
    if spec.dtype.hasobject:
        data = [orjson.dumps(each).decode() if type(each) is dict else each for each in data]
    declared = list(spec.shape or ())
    shape = [abs(size) for size in declared]
    if open_axes := [at for at, size in enumerate(declared) if size == OPEN]:
        shape[open_axes[-1]] = len(data) // int(np.prod(shape)) or int(bool(data))
    check_elements(spec.name, shape)
    return from_json(spec.name, spec.dtype, tuple(shape), data)


def encode(served: ServedModel, infer_request: InferRequest, outputs: Tensors) -> bytes:
    document = head_of(served, infer_request) | getattr(outputs, "parameters", {})
    for name, values in outputs.items():
        listed = to_json(name, values)
        if values.size == 1:
            listed = listed[0] if type(listed) is list else orjson.Fragment(dumps(listed)[1:-1])
        document[name] = listed
    return dumps(document)
