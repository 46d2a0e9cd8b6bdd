"""Protobuf bytes to and from tensors. Floats never become Python lists."""

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from npu_serving.core.bounds import check_tensor_count
from npu_serving.core.errors import invalid, quoted
from npu_serving.core.protobuf_census import read_message
from npu_serving.core.tensors import Array
from npu_serving.protocols.paddle.envelope import Envelope, Reply, SentTensor
from npu_serving.protocols.paddle.messages import (
    EXACT,
    FIELD_DTYPES,
    FIXED_WIDTH_FIELDS,
    PACKED,
    RAW_FIELD,
)

_Request = PACKED["Request"]
_Response = PACKED["Response"]


def decode_request(body: bytes) -> Envelope:
    try:
        message = read_message(_Request, body)
        sent, fetch = message.tensor, message.fetch_var_names
        check_tensor_count(len(sent))
        check_tensor_count(len(fetch), "outputs")
        tensors = [read_tensor(tensor) for tensor in sent]
        if any(tensor.values is None for tensor in tensors):
            # A proto2 client sends floats one by one. Writing them out again packs them.
            repacked = EXACT["Request"].FromString(body).SerializeToString()
            tensors = [read_tensor(tensor) for tensor in _Request.FromString(repacked).tensor]
    except DecodeError:
        raise invalid(
            f"expected a protobuf Request, but these {len(body)} bytes are cut off or damaged"
        ) from None
    return Envelope(tensors, tuple(fetch), message.profile_server, message.log_id)


def read_tensor(tensor: Any) -> SentTensor:
    """From a Tensor of the PACKED messages."""
    sent = SentTensor("", "", 0, (), [], None)
    for descriptor, value in tensor.ListFields():
        field = descriptor.name
        if field == "shape":
            sent.shape = tuple(value[:])
        elif field == "elem_type":
            sent.type_number = value
        elif field == "name":
            sent.name = value
        elif field == "alias_name":
            sent.alias = value
        elif field == "lod":
            sent.lod = value[:]
        elif sent.values is None:
            sent.values = _values(field, value)
        else:
            label = quoted(tensor.alias_name or tensor.name)
            raise invalid(f"tensor {label}: expected values in one field, but {field} has more")
    return sent


def _values(field: str, value: Any) -> Array | bytes:
    if field == RAW_FIELD:
        return bytes(value)
    dtype = FIELD_DTYPES[field]
    if field not in FIXED_WIDTH_FIELDS:
        return np.array(value[:], dtype)
    data = b"".join(value[:])
    if len(data) % dtype.itemsize:
        raise DecodeError
    return np.frombuffer(data, dtype)


def write_values(tensor: Any, field: str, values: Array) -> None:
    """Into a Tensor of the PACKED messages."""
    tensor.shape.extend(values.shape)
    if field == RAW_FIELD:
        tensor.tensor_content = values.tobytes()
    elif field not in FIXED_WIDTH_FIELDS:
        getattr(tensor, field).extend(values.ravel().tolist())
    elif values.size:
        getattr(tensor, field).append(values.tobytes())


def encode_reply(reply: Reply) -> bytes:
    response = _Response(profile_time=reply.profile_time, log_id=reply.log_id)
    tensors = response.outputs.add(engine_name=reply.engine_name).tensor
    for fetch, values, offsets in reply.outputs:
        spec = fetch.spec
        tensor = tensors.add(
            name=spec.name, alias_name=spec.public_name, elem_type=fetch.type_number
        )
        write_values(tensor, fetch.field, values)
        if offsets is not None:
            tensor.lod.extend(offsets.tolist())
    return bytes(response.SerializeToString())
