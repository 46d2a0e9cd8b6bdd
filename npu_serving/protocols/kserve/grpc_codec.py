"""An inference call's protobuf messages."""

import math
from typing import Any

import numpy as np

from npu_serving.catalog.served import Served
from npu_serving.core.bounds import check_tensor_count
from npu_serving.core.datatypes import from_raw, name_of, text_array, to_raw
from npu_serving.core.errors import invalid, quoted
from npu_serving.core.tensors import Array, Shape, Tensors
from npu_serving.protocols.kserve.inference import (
    Ask,
    add_input,
    checked_tensor,
    make_ask,
    wanted_output,
)
from npu_serving.protocols.kserve.messages import message, values_of
from npu_serving.protocols.kserve.shared_memory import Regions

_CONTENTS_OF = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_PARAMETER_FIELDS = {
    bool: "bool_param",
    int: "int64_param",
    float: "double_param",
    str: "string_param",
}


def decode(request: Any, regions: Regions) -> Ask:
    sent, asked = request.inputs, request.outputs
    check_tensor_count(len(sent))
    check_tensor_count(len(asked), "outputs")
    inputs: dict[str, Array] = {}
    raws, has_raw = iter(request.raw_input_contents), bool(request.raw_input_contents)
    for tensor in sent:
        name = tensor.name
        dtype, shape = checked_tensor(name, tensor.datatype, tensor.shape[:])
        if span := tensor.parameters and regions.span(name, values_of(tensor.parameters)):
            values = regions.read(name, span, dtype, shape)
        elif not has_raw:
            values = _from_contents(tensor, dtype, shape)
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise invalid(
                "contents field must not be specified when using raw_input_contents for "
                f"{quoted(name)} for model {quoted(request.model_name)}"
            )
        elif (raw := next(raws, None)) is None:
            raise invalid(f"raw_input_contents has no entry left for input {quoted(name)}")
        else:
            values = from_raw(name, dtype, shape, raw)
        add_input(inputs, name, values)
    if next(raws, None) is not None:
        raise invalid("raw_input_contents has more entries than there are inputs for them")
    wanted = [wanted_output(each.name, values_of(each.parameters), True, regions) for each in asked]
    return make_ask(inputs, request.id, values_of(request.parameters), wanted)


def _from_contents(tensor: Any, dtype: np.dtype[Any], shape: Shape) -> Array:
    field, count = _CONTENTS_OF.get(tensor.datatype), math.prod(shape)
    values = getattr(tensor.contents, field) if field else []
    if len(values) != count:
        raise invalid(
            f"input byte size mismatch for input {quoted(tensor.name)}: shape {list(shape)} takes "
            f"{count} values in {field or 'raw_input_contents'}, but got {len(values)}"
        )
    if dtype.kind == "f":  # Not through a list, which would take eight times the bytes.
        return np.fromiter(values, dtype, count).reshape(shape)
    values = values[:]
    if dtype.kind == "O":
        return text_array(values, shape)
    if dtype.kind in "iu" and values:
        limits = np.iinfo(dtype)
        if min(values) < limits.min or max(values) > limits.max:
            raise invalid(
                f"input {quoted(tensor.name)} has values that {tensor.datatype} cannot hold"
            )
    return np.array(values, dtype).reshape(shape)


def encode(response: Any, served: Served, ask: Ask, outputs: Tensors) -> None:
    """Every output has an entry in `raw_output_contents`, since clients go by position."""
    response.model_name, response.model_version = served.name, served.version
    response.id = ask.terms.id
    for wanted, values, parameters in ask.give(served, outputs):
        tensor = response.outputs.add(
            name=wanted.name, datatype=name_of(values.dtype), shape=values.shape
        )
        response.raw_output_contents.append(b"" if parameters else to_raw(values))
        if parameters:
            set_parameters(tensor, parameters)
    if own := getattr(outputs, "parameters", None):
        set_parameters(response, own)


def encoded(served: Served, ask: Ask, outputs: Tensors) -> bytes:
    encode(response := message("ModelInferResponse")(), served, ask, outputs)
    return bytes(response.SerializeToString())


def set_parameters(owner: Any, parameters: dict[str, Any]) -> None:
    for name, value in parameters.items():
        setattr(owner.parameters[name], _PARAMETER_FIELDS[type(value)], value)
