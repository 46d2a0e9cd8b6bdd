"""Converts protobuf bytes to and from tensors. Floats never become Python lists."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from npu_serving.core.bounds import check_tensor_count
from npu_serving.core.datatypes import raw_view, text_array
from npu_serving.core.errors import invalid, quoted
from npu_serving.core.long_protobuf import damaged, delimited, read_long_message
from npu_serving.core.pieces import (
    LONG_BYTES,
    LONG_RAW_BYTES,
    MANY_VALUES,
    Bytes,
    as_bytes,
    joined,
    pieces_of,
    within_reply_size,
)
from npu_serving.core.protobuf_limits import is_heavy
from npu_serving.core.tensors import Array
from npu_serving.protocols.paddle.envelope import Envelope, PaddleReply, SentTensor
from npu_serving.protocols.paddle.messages import (
    EXACT,
    FIELD_DTYPES,
    FIXED_WIDTH_FIELDS,
    PACKED,
    RAW_FIELD,
)

_Request = PACKED["Request"]
_Response = PACKED["Response"]
_Tensor = PACKED["Tensor"]


def is_slow_to_decode(body: Bytes) -> bool:
    return is_heavy(EXACT["Request"], body)


def decode_request(body: Bytes) -> Envelope:
    try:
        is_long = len(body) > LONG_BYTES and is_slow_to_decode(body)
        message = (
            read_long_message(EXACT["Request"], body) if is_long else _Request.FromString(body)
        )
        sent, fetch = message.tensor, message.fetch_var_names
        check_tensor_count(len(sent))
        check_tensor_count(len(fetch), "outputs")
        tensors = [read_tensor(tensor) for tensor in sent]
        if not is_long and any(tensor.values is None for tensor in tensors):
            # A proto2 client sends floats one by one. Writing them out again packs them.
            repacked = EXACT["Request"].FromString(body).SerializeToString()
            tensors = [read_tensor(tensor) for tensor in _Request.FromString(repacked).tensor]
    except DecodeError:
        raise damaged("Request", body) from None
    return Envelope(tensors, tuple(fetch), message.profile_server, message.log_id)


def read_tensor(tensor: Any) -> SentTensor:
    """From a Tensor of the PACKED messages, or from a long one."""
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


def _values(field: str, value: Any) -> Array | Bytes:
    if field == RAW_FIELD:
        return memoryview(value) if type(value) is memoryview else bytes(value)
    dtype = FIELD_DTYPES[field]
    if type(value) is list:
        return text_array(list(map(as_bytes, value)), (len(value),))
    if type(value) is np.ndarray:
        data: Bytes = value.view(np.uint8).data
    elif field not in FIXED_WIDTH_FIELDS:
        return np.array(value[:], dtype)
    else:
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


def encode_reply(reply: PaddleReply) -> bytes:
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


def encode_long_reply(reply: PaddleReply) -> bytes:
    """Messages that follow each other merge, so each part is written alone."""
    parts: list[Bytes] = []
    for fetch, values, offsets in reply.outputs:
        spec, lod = fetch.spec, None if offsets is None else offsets.tolist()
        names = {"name": spec.name, "alias_name": spec.public_name}
        labels = _Tensor(**names, elem_type=fetch.type_number, shape=values.shape, lod=lod)
        parts += delimited(
            1, chain(_long_values(fetch.field, values), [labels.SerializeToString()])
        )
    parts.append(PACKED["ModelOutput"](engine_name=reply.engine_name).SerializeToString())
    rest = _Response(profile_time=reply.profile_time, log_id=reply.log_id).SerializeToString()
    return joined(within_reply_size([*delimited(1, parts), rest]))


def _long_values(field: str, values: Array) -> Iterator[Bytes]:
    number = _Tensor.DESCRIPTOR.fields_by_name[field].number
    if field == RAW_FIELD or field in FIXED_WIDTH_FIELDS:
        yield from delimited(number, [raw_view(values)])
        return
    for piece in pieces_of(values.ravel(), MANY_VALUES):
        if field == "data" and sum(map(len, piece)) > LONG_RAW_BYTES:
            yield from (part for text in piece for part in delimited(number, [text]))
        else:
            yield _Tensor(**{field: piece.tolist()}).SerializeToString()
