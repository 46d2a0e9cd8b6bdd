"""Reads and edits Paddle's protobuf program: `__model__` or `.pdmodel`.

Field and type numbers are those of Paddle's `framework.proto` (Apache-2.0).
"""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from npu_serving.core.protobuf import Schema, message_classes
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import OPEN, STRING
from npu_serving.formats.damage import damaged, unservable_tensor
from npu_serving.formats.program import Operator, OperatorNode, Program, ProgramCut, Slots, Variable

_ATTRIBUTE_VALUES = {
    0: (3, "int32", "i"),
    1: (4, "float", "f"),
    2: (5, "bytes", "s"),
    3: (6, "int32[]", "ints"),
    4: (7, "float[]", "floats"),
    6: (10, "bool", "b"),
    9: (13, "int64", "l"),
    11: (15, "int64[]", "longs"),
    15: (19, "double", "float64"),
}
"""The field that holds an attribute, by the number of its type."""
_SCHEMA: Schema = {
    "Program": [(1, "Block[]", "blocks")],
    "Block": [(3, "Var[]", "vars"), (4, "Op[]", "ops")],
    "Op": [
        (1, "Slot[]", "inputs"),
        (2, "Slot[]", "outputs"),
        (3, "string", "type"),
        (4, "Attr[]", "attrs"),
    ],
    "Slot": [(1, "string", "parameter"), (2, "string[]", "arguments")],
    "Attr": [(1, "string", "name"), (2, "int32", "type"), *_ATTRIBUTE_VALUES.values()],
    "Var": [(1, "string", "name"), (2, "VarType", "type"), (3, "bool", "persistable")],
    "VarType": [(1, "int32", "type"), (3, "Dense", "dense")],
    "Dense": [(1, "Tensor", "tensor"), (2, "int32", "lod_level")],
    "Tensor": [(1, "int32", "data_type"), (2, "int64[]", "dims")],
}

TYPE_NAMES = {
    0: "bool",
    1: "int16",
    2: "int32",
    3: "int64",
    4: "float16",
    5: "float32",
    6: "float64",
    20: "uint8",
    21: "int8",
    23: "complex64",
    24: "complex128",
}
_DENSE, _STRINGS = 7, 26
_NOT_SAVED = {9, 10, 15, 17, 28}  # The feed and fetch lists, readers, and raw holders.


@cache
def messages() -> dict[str, Any]:
    return message_classes("paddle", _SCHEMA, "proto2")


def read_program(path: Path) -> Program:
    try:
        blocks = messages()["Program"].FromString(path.read_bytes()).blocks
        variables = {var.name: var for var in blocks[0].vars}
        feeds, fetches = _ends(blocks[0], "feed"), _ends(blocks[0], "fetch")
        signature = Signature(
            tuple(_tensor(path, variables[name], is_input=True) for name in feeds),
            tuple(_tensor(path, variables[name], is_input=False) for name in fetches),
        )
    except (DecodeError, LookupError):
        raise damaged(path, "it is cut off, encrypted, or not a Paddle program") from None
    saved = [v for v in variables.values() if v.persistable and v.type.type not in _NOT_SAVED]
    return Program(
        signature,
        tuple(_operator(op) for block in blocks for op in block.ops),
        frozenset(feeds),
        tuple(sorted(var.name for var in saved)),
        all(var.type.type == _DENSE for var in saved),
    )


def read_nodes(content: bytes) -> Iterator[OperatorNode]:
    blocks = messages()["Program"].FromString(content).blocks
    variables = {var.name: _variable(var) for block in blocks for var in block.vars}

    def slots(listed: Any) -> Slots:
        return {
            slot.parameter: tuple(variables[name] for name in slot.arguments if name in variables)
            for slot in listed
        }

    for number, block in enumerate(blocks):
        for index, op in enumerate(block.ops):
            settings, at = _attributes(op), None if number else index
            yield OperatorNode(op.type, at, settings, slots(op.inputs), slots(op.outputs))


def with_cuts(content: bytes, cuts: Mapping[int, ProgramCut]) -> bytes:
    program = messages()["Program"].FromString(content)
    block, ops = program.blocks[0], list[Any]()
    types = {var.name: var.type for var in block.vars}
    columns = {kind: count(len(_ends(block, kind))) for kind in ("feed", "fetch")}

    def add(kind: str, source: str, target: str) -> None:
        ops.append(op := messages()["Op"](type=kind))
        op.inputs.add(parameter="X", arguments=[source])
        op.outputs.add(parameter="Out", arguments=[target])
        if kind in columns:
            op.attrs.add(name="col", type=0, i=next(columns[kind]))

    for index, op in enumerate(block.ops):
        cut = cuts.get(index, ProgramCut({}, {}))
        # Through copies, since a variable may be a feed or a fetch already.
        for own, name in cut.fetched.items():
            block.vars.add(name=name, type=types[own])
            add("assign", own, name)
            add("fetch", name, "fetch")
        for own, name in cut.fed.items():
            block.vars.add(name=name, type=types[own])
            add("feed", "feed", name)
            if cut.removes:
                add("assign", name, own)
        if not cut.removes:
            for slot in op.inputs:
                slot.arguments[:] = [cut.fed.get(name, name) for name in slot.arguments]
            ops.append(op)
    copies = messages()["Block"](ops=ops).ops
    del block.ops[:]
    block.ops.extend(copies)
    return bytes(program.SerializeToString())


def _variable(var: Any) -> Variable:
    tensor = var.type.dense.tensor
    if var.type.type != _DENSE or tensor.data_type not in TYPE_NAMES:
        return Variable(var.name)
    return Variable(var.name, np.dtype(TYPE_NAMES[tensor.data_type]), tuple(tensor.dims))


def _attributes(op: Any) -> dict[str, Any]:
    settings = {}
    for each in op.attrs:
        if each.type in _ATTRIBUTE_VALUES:
            _, kind, field = _ATTRIBUTE_VALUES[each.type]
            value = getattr(each, field)
            value = value.decode(errors="replace") if kind == "bytes" else value
            settings[each.name] = list(value) if kind.endswith("[]") else value
    return settings


def _ends(block: Any, kind: str) -> list[str]:
    """The variables that are fed, or fetched, in the order of their columns."""
    ops = sorted((op for op in block.ops if op.type == kind), key=_column)
    names = ((op.outputs if kind == "feed" else op.inputs)[0].arguments[0] for op in ops)
    return list(dict.fromkeys(names))


def _column(op: Any) -> int:
    return next((attr.i for attr in op.attrs if attr.name == "col"), 0)


def _tensor(path: Path, var: Any, is_input: bool) -> TensorSpec:
    if var.type.type == _STRINGS:
        return TensorSpec(var.name, STRING, (OPEN,))
    if (variable := _variable(var)).dtype is None:
        raise unservable_tensor(path, var.name)
    shape = tuple(size if size > 0 else OPEN for size in variable.shape)
    # An output whose shape Paddle could not infer is saved with no axes.
    known = shape if shape or is_input else None
    return TensorSpec(var.name, variable.dtype, known, has_lod=var.type.dense.lod_level > 0)


def _operator(op: Any) -> Operator:
    return Operator(
        op.type,
        {slot.parameter: tuple(slot.arguments) for slot in op.inputs},
        tuple(name for slot in op.outputs for name in slot.arguments),
    )
