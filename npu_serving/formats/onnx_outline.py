"""Reads an ONNX model without its weights, so that one of any size can be examined.

Field numbers are those of `onnx.proto` (Apache-2.0).
"""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError
from onnx import ModelProto

from npu_serving.formats.damage import damaged
from npu_serving.formats.onnx_graph import Span, walk_fields

_WAYS_TO_TENSORS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_TENSOR_VALUES = {4, 5, 6, 7, 9, 10, 11}
# Most nodes are smaller, and copying one is far quicker than taking it apart.
_KEPT_WHOLE = 1024
_BYTES = 2


def read_outline(path: Path) -> ModelProto:
    """Every tensor keeps its name, type and shape; only small ones keep their values."""
    with path.open("rb") as file:
        try:
            kept = b"".join(_without_values(file, (0, path.stat().st_size), "model"))
            return ModelProto.FromString(kept)
        except (DecodeError, ValueError, LookupError, RecursionError):
            raise damaged(path, "it is cut off, or not an ONNX model") from None


def _without_values(file: BinaryIO, message: Span, kind: str) -> Iterator[bytes]:
    field_start = message[0]
    for number, wire_type, (start, end) in walk_fields(file, message):
        inner = _WAYS_TO_TENSORS[kind].get(number) if wire_type == _BYTES else None
        if inner and end - start > _KEPT_WHOLE:
            body = b"".join(_without_values(file, (start, end), inner))
            yield _varint(number << 3 | _BYTES) + _varint(len(body)) + body
        elif not (kind == "tensor" and number in _TENSOR_VALUES):
            file.seek(field_start)
            yield file.read(end - field_start)
        field_start = end


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
