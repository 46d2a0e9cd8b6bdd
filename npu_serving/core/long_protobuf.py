"""Reads and writes a long protobuf message a piece at a time.

The library copies a whole message in one call, and copies a field again each time that it is read.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from npu_serving.core.bounds import OBJECT_BYTES, BoundsCounter
from npu_serving.core.errors import ServingError, invalid
from npu_serving.core.pieces import LONG_BYTES, MANY_VALUES, Bytes, joined, within_reply_size
from npu_serving.core.protobuf_limits import (
    DELIMITED,
    ScannedField,
    fields_in,
    is_heavy,
    varint_count,
    weigh,
)

_DTYPES: dict[int, np.dtype[Any]] = {
    getattr(FieldDescriptor, f"TYPE_{name.upper()}"): np.dtype(name.replace("float", "float32"))
    for name in ("bool", "int32", "int64", "uint32", "uint64", "float", "double")
}
_GROUP_WIRE_TYPES = (3, 4)
_WIRE_TYPE_OF_FLOAT = {4: 5, 8: 1}
_STRUCTURE = ("shape", "lod")
"""These lists of numbers become Python's own, unlike a tensor's values."""


def read_message(kind: Any, body: Bytes) -> Any:
    """Raises DecodeError, or ServingError for a message past the bounds."""
    if len(body) > LONG_BYTES and is_heavy(kind, body):
        return read_long_message(kind, body)
    return kind.FromString(body)


def damaged(what: str, body: Bytes) -> ServingError:
    """Returns the caller's error for a DecodeError."""
    return invalid(
        f"expected a protobuf {what}, but these {len(body)} bytes are cut off or damaged"
    )


def read_long_message(kind: Any, body: Bytes) -> "LongMessage":
    weigh(kind.DESCRIPTOR, data := memoryview(body), counter := BoundsCounter())
    return LongMessage(kind.DESCRIPTOR, [data], counter)


class LongMessage:
    """Reads like a message. Its lists of numbers are arrays, and long bytes are views."""

    def __init__(
        self, descriptor: Any, parts: Iterable[memoryview], counter: BoundsCounter
    ) -> None:
        """The parts are merged, as protobuf does with a message that comes more than once."""
        self._descriptor, self._counter = descriptor, counter
        self._rest = GetMessageClass(descriptor)()
        found: dict[Any, list[Any]] = defaultdict(list)
        for sent, data in (each for part in parts for each in fields_in(part)):
            if sent.wire_type in _GROUP_WIRE_TYPES:
                raise DecodeError
            field = descriptor.fields_by_number.get(sent.number)
            if field and (value := self._read_apart(field, sent, data)) is not None:
                found[field].append(value)
        self._long = {field.name: self._merged(field, each) for field, each in found.items()}

    def __getattr__(self, name: str) -> Any:
        return self._long[name] if name in self._long else getattr(self._rest, name)

    def HasField(self, name: str) -> bool:
        return name in self._long or bool(self._rest.HasField(name))

    def ListFields(self) -> list[tuple[Any, Any]]:
        listed, fields = dict(self._rest.ListFields()), self._descriptor.fields_by_name
        for name, value in self._long.items():
            if fields[name].message_type or fields[name].containing_oneof or len(value):
                listed[fields[name]] = value
        return sorted(listed.items(), key=lambda pair: pair[0].number)

    def _read_apart(self, field: Any, sent: ScannedField, data: memoryview) -> Any:
        """None for what the library has read."""
        value = sent.value
        if field.type in _DTYPES and _is_list(field) and field.name not in _STRUCTURE:
            return _numbers(field, sent)
        if sent.wire_type == DELIMITED and field.type == field.TYPE_BYTES:
            return value if len(value) > LONG_BYTES else bytes(value)
        is_nested = sent.wire_type == DELIMITED and field.message_type
        if is_nested and (len(value) > LONG_BYTES or not _is_map(field)):
            return value
        if field.name in _STRUCTURE:
            self._counter.add(0, OBJECT_BYTES * (sent.run or varint_count(value)))
        self._counter.add(0, 4 * len(value))  # One wide character makes each take four bytes.
        self._rest.MergeFromString(bytes(data))
        return None

    def _merged(self, field: Any, values: list[Any]) -> Any:
        if field.type in _DTYPES:
            whole = values[0] if len(values) == 1 else joined(values)
            array = np.frombuffer(whole, _DTYPES[field.type])
            return array if array.flags.aligned else array.copy()
        if not (inner := field.message_type):
            return values if _is_list(field) else values[-1]
        if not _is_list(field):
            return LongMessage(inner, values, self._counter)
        items = [LongMessage(inner, [each], self._counter) for each in values]
        if not _is_map(field):
            return items
        return {**getattr(self._rest, field.name), **{each.key: each.value for each in items}}


def _numbers(field: Any, sent: ScannedField) -> Bytes:
    """As the bytes of an array."""
    dtype, data = _DTYPES[field.type], sent.value
    if dtype.kind == "f" and sent.wire_type == DELIMITED:
        if len(data) % dtype.itemsize:
            raise DecodeError
        return data if len(data) > LONG_BYTES else bytes(data)
    if dtype.kind == "f" and sent.wire_type == _WIRE_TYPE_OF_FLOAT[dtype.itemsize]:
        rows = np.frombuffer(data, np.uint8).reshape(sent.run, -1)
        return rows[:, -dtype.itemsize :].tobytes()
    kind = GetMessageClass(field.containing_type)
    pieces = _varint_fields(field.number, data) if sent.wire_type == DELIMITED else [data]
    lists = (getattr(kind.FromString(bytes(piece)), field.name) for piece in pieces)
    return joined(np.array(each[:], dtype).tobytes() for each in lists)


def _varint_fields(number: int, packed: memoryview) -> Iterator[bytes]:
    """A packed list as several short ones."""
    while packed:
        end = min(MANY_VALUES, len(packed))
        while packed[end - 1] & 0x80 and end < min(MANY_VALUES + 10, len(packed)):
            end += 1
        yield b"".join(delimited(number, [packed[:end]]))
        packed = packed[end:]


def _is_list(field: Any) -> bool:
    is_repeated = getattr(field, "is_repeated", None)  # Protobuf 5 has only the label.
    return bool(field.label == field.LABEL_REPEATED if is_repeated is None else is_repeated)


def _is_map(field: Any) -> bool:
    return bool(field.message_type.GetOptions().map_entry)


def delimited(number: int, parts: Iterable[Bytes]) -> list[Bytes]:
    """A field of bytes, of a message or of packed numbers, still in parts."""
    listed = list(within_reply_size(parts))
    return [_varint(number << 3 | DELIMITED) + _varint(sum(map(len, listed))), *listed]


def _varint(value: int) -> bytes:
    sevens = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(each | 0x80 for each in sevens[:-1]), sevens[-1]])
