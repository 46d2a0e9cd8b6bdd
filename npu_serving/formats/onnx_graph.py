"""Reads an ONNX file's signature and external data, stepping over its weights.

Field and type numbers are those of `onnx.proto` (Apache-2.0).
"""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from npu_serving.core.errors import bad_setup
from npu_serving.core.protobuf import Schema, message_classes
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import OPEN
from npu_serving.formats.damage import check_is_there, damaged, unservable_tensor

_SCHEMA: Schema = {
    "Value": [(1, "string", "name"), (2, "Type", "type")],
    "Type": [(1, "TensorType", "tensor")],
    "TensorType": [(1, "int32", "element"), (2, "Shape", "shape")],
    "Shape": [(1, "Axis[]", "axes")],
    "Axis": [(1, "int64", "size")],
    "Entry": [(1, "string", "key"), (2, "string", "value")],
}
_TYPE_NAMES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    8: "object",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
}
_MODEL_GRAPH, _MODEL_OPSET = 7, 8
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 5, 11, 12
_NODE_ATTRIBUTE, _ATTRIBUTE_TENSOR, _ATTRIBUTE_GRAPH = 5, 5, 6
_TENSOR_NAME, _TENSOR_EXTERNAL = 8, 13
_VARINT, _BYTES = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}

Span = tuple[int, int]
"""Where a field's bytes start and end in the file."""


@cache
def _messages() -> dict[str, Any]:
    return message_classes("onnx", _SCHEMA, "proto2")


def read_graph(path: Path) -> tuple[Signature, tuple[Path, ...]]:
    """The signature, and the files that hold the graph's external data."""
    with path.open("rb") as file:
        try:
            whole = (0, path.stat().st_size)
            [graph] = _fields(file, whole, _MODEL_GRAPH)
            if not _fields(file, whole, _MODEL_OPSET):
                raise ValueError("no opset")
            signature = _signature(path, file, graph)
            external = [_extent(file, tensor) for tensor in _tensors(file, graph)]
        except (DecodeError, ValueError, TypeError, LookupError, RecursionError):
            raise damaged(path, "it is cut off, or not an ONNX model") from None
    if not signature.outputs:
        raise damaged(path, "it has no outputs")
    needed = dict(sorted(filter(None, external)))
    return signature, tuple(_data_file(path, name, size) for name, size in needed.items())


def _signature(path: Path, file: BinaryIO, graph: Span) -> Signature:
    # Old exporters list every weight among the inputs.
    weights = {
        _read(file, name).decode()
        for tensor in _fields(file, graph, _GRAPH_INITIALIZER)
        for name in _fields(file, tensor, _TENSOR_NAME)
    }
    inputs, outputs = (
        _parse(file, graph, number, "Value") for number in (_GRAPH_INPUT, _GRAPH_OUTPUT)
    )
    return Signature(
        tuple(_tensor_spec(path, value) for value in inputs if value.name not in weights),
        tuple(_tensor_spec(path, value) for value in outputs),
    )


def _tensor_spec(path: Path, value: Any) -> TensorSpec:
    tensor = value.type.tensor
    if tensor.element not in _TYPE_NAMES:
        raise unservable_tensor(path, value.name)
    shape = tuple(axis.size if axis.size > 0 else OPEN for axis in tensor.shape.axes)
    dtype = np.dtype(_TYPE_NAMES[tensor.element])
    return TensorSpec(value.name, dtype, shape if tensor.HasField("shape") else None)


def _tensors(file: BinaryIO, graph: Span) -> Iterator[Span]:
    yield from _fields(file, graph, _GRAPH_INITIALIZER)
    for node in _fields(file, graph, _GRAPH_NODE):
        for attribute in _fields(file, node, _NODE_ATTRIBUTE):
            yield from _fields(file, attribute, _ATTRIBUTE_TENSOR)
            for subgraph in _fields(file, attribute, _ATTRIBUTE_GRAPH):
                yield from _tensors(file, subgraph)


def _extent(file: BinaryIO, tensor: Span) -> tuple[str, int] | None:
    """The file that holds a tensor's values, and where in it they end."""
    facts = {entry.key: entry.value for entry in _parse(file, tensor, _TENSOR_EXTERNAL, "Entry")}
    if "location" not in facts:
        return None
    return facts["location"], int(facts.get("offset", 0)) + int(facts.get("length", 0))


def _data_file(graph: Path, name: str, least_size: int) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise damaged(graph, f"its weights, {name!r}, lie outside its folder")
    path = graph.parent / name
    if not path.is_file():
        raise bad_setup(f"{graph.parent} lacks {name}, the weights of {graph.name}; copy it in")
    check_is_there(path)
    if path.stat().st_size < least_size:
        raise damaged(path, "it is cut off")
    return path


def _parse(file: BinaryIO, message: Span, number: int, kind: str) -> list[Any]:
    parse = _messages()[kind].FromString
    return [parse(_read(file, span)) for span in _fields(file, message, number)]


def _read(file: BinaryIO, span: Span) -> bytes:
    file.seek(span[0])
    return file.read(span[1] - span[0])


def _fields(file: BinaryIO, message: Span, number: int) -> list[Span]:
    """Each occurrence of one length-delimited field."""
    fields = walk_fields(file, message)
    return [span for field, wire_type, span in fields if field == number and wire_type == _BYTES]


def walk_fields(file: BinaryIO, message: Span) -> Iterator[tuple[int, int, Span]]:
    """The number, wire type and contents of each field. The caller may seek between them."""
    position, end = message
    while position < end:
        file.seek(position)
        field, wire_type = divmod(_varint(file), 8)
        if wire_type == _VARINT:
            _varint(file)
            length = 0
        else:
            length = _varint(file) if wire_type == _BYTES else _FIXED_WIDTHS[wire_type]
        position = file.tell() + length
        if field == 0 or position > end:
            raise ValueError("not a whole field")
        yield field, wire_type, (position - length, position)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        [byte] = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("not a number")
