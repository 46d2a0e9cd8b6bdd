"""Holding a large protobuf message to the bounds while it is still bytes.

Two bytes make an empty tensor, for which the parser sets aside over a hundred. So what it would
build is counted first, stepping over raw bytes, strings and packed floats.
"""

import re
from collections import Counter
from functools import cache
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from npu_serving.core.bounds import OBJECT_WEIGHT, check_listed, check_tensor_count

_HARMLESS_BYTES = 1 << 20
_PIECE = 1 << 20
_VARINT, _DELIMITED = 0, 2
_VALUE_OF_WIRE_TYPE = {0: rb"[\x80-\xff]{0,9}[\x00-\x7f]", 1: rb".{8}", 3: b"", 4: b"", 5: rb".{4}"}
_NO_LARGER_ONCE_READ = (
    FieldDescriptor.TYPE_STRING,
    FieldDescriptor.TYPE_BYTES,
    FieldDescriptor.TYPE_FLOAT,
    FieldDescriptor.TYPE_DOUBLE,
)
_CONTINUING = bytes(range(0x80, 0x100))


def read_message(kind: Any, body: bytes) -> Any:
    """Raises DecodeError, or ServingError for a message past the bounds."""
    if len(body) > _HARMLESS_BYTES:
        weigh(kind.DESCRIPTOR, memoryview(body))
    return kind.FromString(body)


def weigh(descriptor: Any, data: memoryview, weight: int = 0) -> int:
    """`weight`, plus that of the values that the message lists."""
    fields, tensors, at = _fields_that_list(descriptor), Counter[int](), 0
    while at < len(data):
        tag, start = _varint(data, at)
        if tag & 7 != _DELIMITED:
            count, at = _skip_numbers(data, tag & 7, at, start - at)
            check_listed(weight := weight + max(count, OBJECT_WEIGHT))
            continue
        length, start = _varint(data, start)
        if (at := start + length) > len(data):
            raise DecodeError
        field, weight = fields.get(tag >> 3), weight + OBJECT_WEIGHT
        if field and field.message_type:
            if not field.message_type.GetOptions().map_entry:
                tensors[field.number] += 1
                check_tensor_count(tensors[field.number], f"or more {field.name}")
            weight = weigh(field.message_type, data[start:at], weight)
        elif field:
            weight += _varint_count(data[start:at])
        check_listed(weight)
    return weight


@cache
def _fields_that_list(descriptor: Any) -> dict[int, Any]:
    return {
        each.number: each for each in descriptor.fields if each.type not in _NO_LARGER_ONCE_READ
    }


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    if start < len(data) and data[start] < 0x80:
        return data[start], start + 1
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError


def _skip_numbers(data: memoryview, wire_type: int, at: int, tag_size: int) -> tuple[int, int]:
    """(count, end). A proto2 client tags each number, so they are taken many at a time."""
    if not (run := _run_of(wire_type, tag_size).match(data, at)):
        raise DecodeError
    if wire_type == _VARINT:
        return len(run[0].translate(None, _CONTINUING)) // 2, run.end()
    return (run.end() - at) // (run.end(2) - at), run.end()


@cache
def _run_of(wire_type: int, tag_size: int) -> re.Pattern[bytes]:
    if (value := _VALUE_OF_WIRE_TYPE.get(wire_type)) is None:
        raise DecodeError
    return re.compile(rb"(.{%d})(%b)(?:\1%b){0,1023}" % (tag_size, value, value), re.DOTALL)


def _varint_count(data: memoryview) -> int:
    pieces = (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))
    return sum(len(bytes(piece).translate(None, _CONTINUING)) for piece in pieces)
