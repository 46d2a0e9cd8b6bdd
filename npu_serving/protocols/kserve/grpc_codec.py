"""Reads and writes the protobuf messages of an inference call."""

import math
from typing import Any

import numpy as np

from npu_serving.core.bounds import check_tensor_count
from npu_serving.core.datatypes import from_raw, name_of, raw_view, text_array
from npu_serving.core.errors import invalid, quoted
from npu_serving.core.long_protobuf import delimited
from npu_serving.core.pieces import LONG_RAW_BYTES, as_bytes, joined, within_reply_size
from npu_serving.core.tensors import Array, Shape, Tensors
from npu_serving.models.served_model import ServedModel
from npu_serving.protocols.kserve.inference import (
    InferRequest,
    add_input,
    checked_tensor,
    make_infer_request,
    wanted_output,
)
from npu_serving.protocols.kserve.messages import message, values_of
from npu_serving.protocols.kserve.shared_memory import Regions

FINAL = "triton_final_response"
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


def decode(request: Any, regions: Regions) -> InferRequest:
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
    infer_request = make_infer_request(inputs, request.id, values_of(request.parameters), wanted)
    infer_request.is_binary = True
    return infer_request


def _from_contents(tensor: Any, dtype: np.dtype[Any], shape: Shape) -> Array:
    field, count = _CONTENTS_OF.get(tensor.datatype), math.prod(shape)
    values = getattr(tensor.contents, field) if field else []
    if len(values) != count:
        raise invalid(
            f"input byte size mismatch for input {quoted(tensor.name)}: shape {list(shape)} takes "
            f"{count} values in {field or 'raw_input_contents'}, but got {len(values)}"
        )
    if dtype.kind == "O":
        return text_array(list(map(as_bytes, values)), shape)
    if type(values) is not np.ndarray and dtype.kind == "f":
        return np.fromiter(values, dtype, count).reshape(shape)  # A list takes eight times more.
    if type(values) is not np.ndarray:
        values = np.array(values[:], np.uint64 if dtype.kind == "u" else np.int64)
    if dtype.kind in "iu" and count:
        limits = np.iinfo(dtype)
        if values.min() < limits.min or values.max() > limits.max:
            raise invalid(
                f"input {quoted(tensor.name)} has values that {tensor.datatype} cannot hold"
            )
    return np.asarray(values, dtype).reshape(shape)


def has_texts(request: Any) -> bool:
    return any(tensor.datatype == "BYTES" for tensor in request.inputs)


def encoded(
    served: ServedModel, infer_request: InferRequest, outputs: Tensors, is_final: bool | None = None
) -> bytes:
    """Every output has an entry in `raw_output_contents`, since clients go by position.

    With `is_final`, it is a message of a stream.
    """
    whole = message("ModelInferResponse" if is_final is None else "ModelStreamInferResponse")()
    response = whole if is_final is None else whole.infer_response
    response.model_name, response.model_version = served.name, served.version
    response.id = infer_request.options.id
    raws, size = [], 0
    for wanted, values, parameters in infer_request.give(served, outputs):
        tensor = response.outputs.add(
            name=wanted.name, datatype=name_of(values.dtype), shape=values.shape
        )
        raws.append(raw := b"" if parameters else raw_view(values))
        size += len(raw)
        if parameters:
            set_parameters(tensor, parameters)
    if own := getattr(outputs, "parameters", None):
        set_parameters(response, own)
    if is_final is not None:
        response.parameters[FINAL].bool_param = is_final
    if size < LONG_RAW_BYTES:
        response.raw_output_contents.extend(raws)
        return bytes(whole.SerializeToString())
    parts = [response.SerializeToString(), *(p for raw in raws for p in delimited(6, [raw]))]
    return joined(within_reply_size(parts if is_final is None else delimited(2, parts)))


def set_parameters(owner: Any, parameters: dict[str, Any]) -> None:
    for name, value in parameters.items():
        is_unsigned = type(value) is int and value >= 1 << 63  # As a sequence's id may be.
        field = "uint64_param" if is_unsigned else _PARAMETER_FIELDS[type(value)]
        setattr(owner.parameters[name], field, value)
