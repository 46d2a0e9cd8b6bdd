"""Reads an `.om` with no card: its header, and then tables of parts, one of them a graph.

Offsets and numbers are those of `framework_types_internal.h` and `ge_ir.proto` in hicann/ge.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from npu_serving.core.protobuf import Schema, message_classes
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import OPEN
from npu_serving.formats.damage import damaged

_MAGIC = b"IMOD"
_HEADER = struct.Struct("<4xI68xI76xI24xQ64x")
"""Its own size, the rest's in 32 bits, the count of models, and the rest's in 64."""
_NARROW_TABLE = struct.Struct("<I"), struct.Struct("<III")
_WIDE_TABLE = struct.Struct("<I4x"), struct.Struct("<I4xQQ")
_GRAPH_PART, _WEIGHTS_PART = 0, 1
_LARGEST_GRAPH = 64 << 20
_GEAR_INPUT = "ascend_mbatch_shape_data"
_SCHEMA: Schema = {
    "Model": [(7, "Graph[]", "graphs"), (11, "Attribute[string]", "attributes")],
    "Attribute": [(2, "bytes", "text")],
    "Graph": [(6, "Op[]", "ops")],
    "Op": [
        (1, "string", "name"),
        (2, "string", "kind"),
        (5, "string[]", "sources"),
        (33, "Tensor[]", "inputs"),
        (34, "Tensor[]", "outputs"),
    ],
    "Tensor": [(2, "int32", "element"), (3, "Shape", "shape")],
    "Shape": [(1, "int64[]", "sizes")],
}
_TYPE_NAMES = "void float32 float16 int8 uint8 int16 uint16 int32 int64 uint32 uint64 bool float64"
_UNKNOWN_RANK = [-2]


@dataclass(frozen=True)
class OmFile:
    """Each is empty where the file does not say, or is laid out in a way that we do not know."""

    chip: str = ""
    atc_version: str = ""
    weight_bytes: int | None = None
    signature: Signature | None = None
    operators: tuple[str, ...] = ()


@cache
def _messages() -> dict[str, Any]:
    return message_classes("ge", _SCHEMA, "proto3")


def read_om(path: Path) -> OmFile:
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        if not header.startswith(_MAGIC):
            raise damaged(path, "it does not begin as an .om does")
        if len(header) < _HEADER.size:
            raise damaged(path, "it is cut off")
        own_size, narrow_length, models, wide_length = _HEADER.unpack(header)
        if own_size != _HEADER.size:
            return OmFile()
        size, whole = path.stat().st_size, own_size + (wide_length or narrow_length)
        if size < whole:
            raise damaged(path, f"it is cut off, at {size:,} of {whole:,} bytes")
        try:
            return _contents(file, list(_parts(file, max(models, 1), bool(wide_length), size)))
        except (struct.error, DecodeError, ValueError, LookupError):
            return OmFile()


def _parts(file: BinaryIO, models: int, is_wide: bool, end: int) -> Iterator[tuple[int, int, int]]:
    """The kind, start and size of each. A model's parts follow its table, in its order."""
    head, row = _WIDE_TABLE if is_wide else _NARROW_TABLE
    position = _HEADER.size
    for _ in range(models):
        file.seek(position)
        [count] = head.unpack(file.read(head.size))
        rows = [row.unpack(file.read(row.size)) for _ in range(count)]
        position = file.tell()
        for kind, _, size in rows:
            if position + size > end:
                raise ValueError("a part lies outside the file")
            yield kind, position, size
            position += size


def _contents(file: BinaryIO, parts: list[tuple[int, int, int]]) -> OmFile:
    # The first is the whole model's; any others are of its subgraphs.
    (start, size), *_ = ((start, size) for kind, start, size in parts if kind == _GRAPH_PART)
    weight_bytes = sum(size for kind, _, size in parts if kind == _WEIGHTS_PART)
    if size > _LARGEST_GRAPH:
        return OmFile(weight_bytes=weight_bytes)
    file.seek(start)
    model = _messages()["Model"].FromString(file.read(size))
    chip, version = (
        model.attributes[name].text.decode() for name in ("soc_version", "atc_version")
    )
    operators = tuple(op.kind for graph in model.graphs for op in graph.ops)
    return OmFile(chip, version, weight_bytes, _signature(model.graphs[0].ops), operators)


def _signature(ops: Any) -> Signature:
    feeds = (op for op in ops if op.kind == "Data" and op.name != _GEAR_INPUT)
    ends = (op for op in ops if op.kind == "NetOutput")
    return Signature(
        tuple(_tensor(op.name, op.outputs[0]) for op in feeds),
        # Sources past the tensors only order the work.
        tuple(_tensor(*pair) for op in ends for pair in zip(op.sources, op.inputs, strict=False)),
    )


def _tensor(name: str, tensor: Any) -> TensorSpec:
    sizes, types = list(tensor.shape.sizes), _TYPE_NAMES.split()
    shape = None if sizes == _UNKNOWN_RANK else tuple(max(size, OPEN) for size in sizes)
    return TensorSpec(name, np.dtype(types[tensor.element * (tensor.element < len(types))]), shape)
