"""Paddle's protobuf program: `__model__` or `.pdmodel`.

Field and type numbers are those of Paddle's `framework.proto` (Apache-2.0).
"""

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
from npu_serving.formats.program import CUT_PREFIX, CUT_SLOTS, CutOut, Operator, Program

_ATTRIBUTE_VALUES = {
    0: (3, "int32", "i"),
    1: (4, "float", "f"),
    3: (6, "int32[]", "ints"),
    6: (10, "bool", "b"),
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


def cut_out(content: bytes) -> tuple[bytes, list[CutOut]]:
    program = messages()["Program"].FromString(content)
    block, ops, cuts = program.blocks[0], [], list[CutOut]()
    variables = {var.name: var for var in block.vars}
    columns = {kind: count(len(_ends(block, kind))) for kind in ("feed", "fetch")}

    def connect(kind: str, name: str, own: str) -> None:
        """Adds a feed or a fetch under a new name, since `own` may be one already."""
        block.vars.add(name=name, type=variables[own].type)
        steps = {
            "feed": [("feed", "feed", name), ("assign", name, own)],
            "fetch": [("assign", own, name), ("fetch", name, "fetch")],
        }
        for step, source, target in steps[kind]:
            op = messages()["Op"](type=step)
            op.inputs.add(parameter="X", arguments=[source])
            op.outputs.add(parameter="Out", arguments=[target])
            if step == kind:
                op.attrs.add(name="col", type=0, i=next(columns[kind]))
            ops.append(op)

    for op in list(block.ops):
        if op.type not in CUT_SLOTS:
            ops.append(op)
            continue
        cuts.append(cut := CutOut(f"{CUT_PREFIX}{len(cuts)}", op.type, _attributes(op)))
        given = {slot.parameter: slot.arguments for slot in op.inputs}
        made = {slot.parameter: slot.arguments for slot in op.outputs}
        for name, slot in zip(cut.inputs, CUT_SLOTS[op.type][0], strict=True):
            connect("fetch", name, given[slot][0])
        for name, slot in zip(cut.outputs, CUT_SLOTS[op.type][1], strict=True):
            if made.get(slot) and made[slot][0] in variables:
                connect("feed", name, made[slot][0])
    copies = messages()["Block"](ops=ops).ops
    del block.ops[:]
    block.ops.extend(copies)
    return program.SerializeToString(), cuts


def _attributes(op: Any) -> dict[str, Any]:
    known = (each for each in op.attrs if each.type in _ATTRIBUTE_VALUES)
    return {each.name: getattr(each, _ATTRIBUTE_VALUES[each.type][2]) for each in known}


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
    dense = var.type.dense
    if var.type.type != _DENSE or dense.tensor.data_type not in TYPE_NAMES:
        raise unservable_tensor(path, var.name)
    shape = tuple(size if size > 0 else OPEN for size in dense.tensor.dims)
    # An output whose shape Paddle could not infer is saved with no axes.
    known = shape if shape or is_input else None
    dtype = np.dtype(TYPE_NAMES[dense.tensor.data_type])
    return TensorSpec(var.name, dtype, known, has_lod=dense.lod_level > 0)


def _operator(op: Any) -> Operator:
    return Operator(
        op.type,
        {slot.parameter: tuple(slot.arguments) for slot in op.inputs},
        tuple(name for slot in op.outputs for name in slot.arguments),
    )
