"""Finds a Paddle program's weights, and checks that they are whole without reading them."""

import math
import os
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from npu_serving.core.errors import bad_setup
from npu_serving.formats import folder
from npu_serving.formats.damage import check_is_there, damaged
from npu_serving.formats.program import Program
from npu_serving.formats.program_desc import TYPE_NAMES, messages

_ITEM_SIZES = {number: np.dtype(name).itemsize for number, name in TYPE_NAMES.items()}
_ITEM_SIZES |= {22: 2, 32: 1, 33: 1}  # bfloat16 and two kinds of float8.
_LONGEST_DESCRIPTION = 4096


def find_weights(graph: Path, program: Program) -> tuple[Path, ...]:
    if not program.parameters:
        return ()
    weights = _locate(graph, program.parameters)
    for path in weights:
        check_is_there(path)
        if program.has_only_dense_parameters:
            _check_whole(path, len(program.parameters) // len(weights))
    return weights


def _locate(graph: Path, parameters: tuple[str, ...]) -> tuple[Path, ...]:
    if namesake := folder.file_named(graph.parent, f"{graph.stem}.pdiparams"):
        return (namesake,)
    separate = _separate_files(graph.parent, parameters)
    missing = [path for path in separate if not path.is_file()]
    if not missing:
        return separate
    others = {path.stem for path in folder.graphs_in(graph.parent) if path != graph}
    unclaimed = [path for path in folder.files_in(graph.parent) if path.stem not in others]
    for ending in (".pdiparams", "__params__", "params"):
        for path in unclaimed:
            if path.name.lower().endswith(ending) and path.suffix.lower() != ".pdparams":
                return (path,)
    wanted = "a .pdiparams or __params__ file" if len(missing) == len(separate) else missing[0].name
    raise bad_setup(f"{graph.parent} lacks {wanted}, the weights of {graph.name}; copy it in")


def _separate_files(parent: Path, parameters: tuple[str, ...]) -> tuple[Path, ...]:
    in_any_case = {path.name.lower(): path for path in folder.files_in(parent)}
    exact = (parent / name for name in parameters)
    if len({name.lower() for name in parameters}) < len(parameters):
        return tuple(exact)
    return tuple(p if p.is_file() else in_any_case.get(p.name.lower(), p) for p in exact)


def _check_whole(path: Path, expected: int) -> None:
    size, found = path.stat().st_size, 0
    with path.open("rb") as file:
        try:
            while file.tell() < size:
                _skip_tensor(file)
                found += 1
        except (struct.error, DecodeError, LookupError, ValueError, OverflowError, OSError):
            raise damaged(path, "it is cut off, encrypted, or not Paddle weights") from None
        if file.tell() > size:
            raise damaged(path, "it is cut off")
    if found != expected:
        raise damaged(path, f"it holds {found} tensors where the program has {expected}")


def _skip_tensor(file: BinaryIO) -> None:
    """A saved tensor is: version 0, LoD levels, version 0, a description, then the values."""
    version, levels = struct.unpack("<IQ", file.read(12))
    if version != 0:
        raise ValueError(version)
    for _ in range(levels):
        file.seek(struct.unpack("<Q", file.read(8))[0], os.SEEK_CUR)
    version, length = struct.unpack("<II", file.read(8))
    if version != 0 or not 0 < length <= _LONGEST_DESCRIPTION:
        raise ValueError(length)
    tensor = messages()["Tensor"].FromString(struct.unpack(f"{length}s", file.read(length))[0])
    if min(tensor.dims, default=0) < 0:
        raise ValueError(tensor.dims)
    file.seek(math.prod(tensor.dims) * _ITEM_SIZES[tensor.data_type], os.SEEK_CUR)
