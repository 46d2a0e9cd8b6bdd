"""Checks a large protobuf message against the limits before it is parsed.

Two bytes make an empty tensor, for which the parser sets aside over a hundred. So what it would
build is counted first, stepping over raw bytes, strings and packed floats.
"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from npu_serving.core.bounds import OBJECT_BYTES, OBJECT_WEIGHT, BoundsCounter, check_tensor_count
from npu_serving.core.errors import ServingError
from npu_serving.core.pieces import LONG_BYTES, LONG_RAW_BYTES, MANY_VALUES, Bytes, pieces_of

_LONGEST_MATCH = 1024
_VARINT, DELIMITED = 0, 2
_VALUE_OF_WIRE_TYPE = {0: rb"[\x80-\xff]{0,9}[\x00-\x7f]", 1: rb".{8}", 3: b"", 4: b"", 5: rb".{4}"}
_NO_LARGER_ONCE_READ = (
    FieldDescriptor.TYPE_STRING,
    FieldDescriptor.TYPE_BYTES,
    FieldDescriptor.TYPE_FLOAT,
    FieldDescriptor.TYPE_DOUBLE,
)
_CONTINUING = bytes(range(0x80, 0x100))


class ScannedField(NamedTuple):
    """One that is delimited, or a run of numbers that each have the same tag."""

    number: int
    wire_type: int
    value: memoryview
    """What follows the length, or the whole run."""
    run: int = 0


class _Heavy(Exception):
    pass


class _QuickCounter(BoundsCounter):
    def add(self, listed: int, structure: int) -> None:
        super().add(listed, structure)
        if self.listed > MANY_VALUES:
            raise _Heavy


def is_heavy(kind: Any, body: Bytes) -> bool:
    """Whether the library may take more than milliseconds to read it. A picture is not."""
    if not LONG_BYTES < len(body) <= LONG_RAW_BYTES:
        return len(body) > LONG_BYTES
    try:
        weigh(kind.DESCRIPTOR, memoryview(body), _QuickCounter())
    except (_Heavy, DecodeError, ServingError):
        return True
    return False


def weigh(descriptor: Any, data: memoryview, counter: BoundsCounter | None = None) -> int:
    """The weight of the values that the message lists, added to that in `counter`."""
    fields, tensors = _fields_that_list(descriptor), Counter[int]()
    counter = counter or BoundsCounter()
    for (number, wire_type, value, run), _ in fields_in(data):
        counter.add(max(run, OBJECT_WEIGHT), OBJECT_BYTES)
        if wire_type != DELIMITED or not (field := fields.get(number)):
            continue
        if not field.message_type:
            counter.add(varint_count(value), 0)
            continue
        if not field.message_type.GetOptions().map_entry:
            tensors[number] += 1
            check_tensor_count(tensors[number], f"or more {field.name}")
        weigh(field.message_type, value, counter)
    return counter.listed


def fields_in(data: memoryview) -> Iterator[tuple[ScannedField, memoryview]]:
    """Each with all its bytes."""
    at = 0
    while at < len(data):
        tag, start = _varint(data, at)
        if tag & 7 == DELIMITED:
            length, start = _varint(data, start)
            if (end := start + length) > len(data):
                raise DecodeError
            yield ScannedField(tag >> 3, DELIMITED, data[start:end]), data[at:end]
        else:
            count, end = _skip_numbers(data, tag & 7, at, start - at)
            yield ScannedField(tag >> 3, tag & 7, data[at:end], count), data[at:end]
        at = end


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
    step = run.end(2) - at
    if (count := (run.end() - at) // step) == _LONGEST_MATCH:  # NumPy is quicker over a picture.
        most = min((len(data) - at) // step, MANY_VALUES)
        tags = np.frombuffer(data, np.uint8, most * step, at).reshape(most, step)[:, :tag_size]
        count = int(np.argmax((tags != tags[0]).any(axis=1))) or most
    return count, at + count * step


@cache
def _run_of(wire_type: int, tag_size: int) -> re.Pattern[bytes]:
    if (value := _VALUE_OF_WIRE_TYPE.get(wire_type)) is None:
        raise DecodeError
    pattern = rb"(.{%d})(%b)(?:\1%b){0,%d}" % (tag_size, value, value, _LONGEST_MATCH - 1)
    return re.compile(pattern, re.DOTALL)


def varint_count(data: memoryview) -> int:
    pieces = pieces_of(data, LONG_BYTES)
    return sum(len(bytes(piece).translate(None, _CONTINUING)) for piece in pieces)
