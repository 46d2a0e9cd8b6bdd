"""Reads and edits Paddle 3's JSON program (PIR).

In it "#" is a kind, "A" attributes, "I" and "O" operands and results, "%" a value's number,
"TT" its type, and "D" the data of a type or attribute.
"""

from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import OPEN
from npu_serving.core.text import read_text
from npu_serving.formats.damage import damaged, unservable_tensor
from npu_serving.formats.program import Operator, OperatorNode, Program, ProgramCut, Slots, Variable

_PARAMETER = "p"
_PACK, _UNPACK = "0.combine", "0.split"
"""These make one value of a list of tensors, and take it apart."""
_TYPE_NAMES = {
    "0.t_bool": "bool",
    "0.t_i8": "int8",
    "0.t_ui8": "uint8",
    "0.t_i16": "int16",
    "0.t_i32": "int32",
    "0.t_i64": "int64",
    "0.t_f16": "float16",
    "0.t_f32": "float32",
    "0.t_f64": "float64",
    "0.t_c64": "complex64",
    "0.t_c128": "complex128",
}
_VERSION_OF_3_2 = 3
_WIDENED_IN_3_3 = {
    "1.group_norm": {"epsilon"},
    "1.leaky_relu": {"negative_slope"},
    "1.logit": {"eps"},
    "1.pad3d": {"pad_value"},
    "1.softplus": {"beta", "threshold"},
    "1.bicubic_interp": {"scale"},
    "1.bilinear_interp": {"scale"},
    "1.linear_interp": {"scale"},
    "1.nearest_interp": {"scale"},
    "1.trilinear_interp": {"scale"},
}


def read_program(path: Path) -> Program:
    try:
        document = orjson.loads(read_text(path))
        if document["base_code"]["magic"] != "pir":
            raise ValueError("another kind of JSON")
        ops = list(_ops(document["program"]))
        feeds = [op for op in ops if op["#"] in ("1.data", "1.feed")]
        fetches = sorted((op for op in ops if op["#"] == "1.fetch"), key=_column)
        return Program(
            Signature(
                tuple(_tensor(path, op) for op in feeds), tuple(_tensor(path, op) for op in fetches)
            ),
            tuple(_operator(op) for op in ops if op["#"] != _PARAMETER),
            frozenset(str(op["O"][0]["%"]) for op in feeds),
            tuple(sorted({op["A"][3] for op in ops if op["#"] == _PARAMETER})),
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        raise damaged(path, "it is cut off, or not a PIR program") from None


def rewritten(path: Path, *, for_paddle_3_2: bool) -> bytes:
    """The program as plain UTF-8; for 3.2, with the doubles of Paddle 3.3 tagged as floats."""
    document = orjson.loads(read_text(path))
    if for_paddle_3_2 and document["base_code"]["version"] == _VERSION_OF_3_2 + 1:
        document["base_code"]["version"] = _VERSION_OF_3_2
        for op in _ops(document["program"]):
            for name in _WIDENED_IN_3_3.get(op["#"].rstrip("_"), ()):
                _narrow(_attributes(op).get(name, {"#": None}))
    return orjson.dumps(document)


def read_nodes(content: bytes) -> Iterator[OperatorNode]:
    """A list of tensors is given as its members."""
    program = orjson.loads(content)["program"]
    positions = {id(op): index for index, op in enumerate(_main_block(program)["ops"])}
    members: dict[int, tuple[Variable, ...]] = {}

    def slots(values: Any) -> Slots:
        return {position: members.get(value["%"], ()) for position, value in enumerate(values)}

    for op in _ops(program):
        constant = _settings(op).get("value") if op["#"] in ("1.full", "1.full_int_array") else None
        members |= {value["%"]: (_variable(value, constant),) for value in _results(op)}
        if op["#"] in (_PACK, _UNPACK):
            (whole,), parts = (op["O"], op["I"]) if op["#"] == _PACK else (op["I"], op["O"])
            members[whole["%"]] = sum(slots(parts).values(), ())
    for op in _ops(program):
        if op["#"] not in (_PARAMETER, _PACK, _UNPACK):
            yield OperatorNode(
                _kind(op), positions.get(id(op)), _settings(op), slots(op["I"]), slots(op["O"])
            )


def with_cuts(content: bytes, cuts: Mapping[int, ProgramCut]) -> bytes:
    document = orjson.loads(content)
    values = {str(value["%"]): value for op in _ops(document["program"]) for value in _results(op)}
    block, numbers = _main_block(document["program"]), count(max(map(int, values)) + 1)
    columns = count(sum(op["#"] == "1.fetch" for op in block["ops"]))
    ops, fetches, removed = list[Any](), list[Any](), list[int]()

    def add(kind: str, operands: list[Any], result: Any, **attributes: tuple[str, Any]) -> Any:
        listed = [{"N": name, "AT": {"#": tag, "D": v}} for name, (tag, v) in attributes.items()]
        op = {"#": f"1.{kind}", "A": listed, "I": operands, "O": [result], "OA": []}
        (fetches if kind == "fetch" else ops).append(op)
        return {"%": result["%"]}

    def like(own: str) -> Any:
        return {"%": next(numbers), "TT": values[own]["TT"]}

    def feed(own: str, name: str) -> Any:
        element, shape = values[own]["TT"]["D"][:2]
        facts = {"shape": ("1.a_intarray", shape), "place": ("1.a_place", [0, 0, ""])}
        facts |= {"name": ("0.a_str", name), "dtype": ("1.a_dtype", _TYPE_NAMES[element["#"]])}
        return add("data", [], like(own), **facts)

    for index, op in enumerate(block["ops"]):
        cut = cuts.get(index, ProgramCut({}, {}))
        # Through copies, since a value may be a feed or a fetch already.
        for own, name in cut.fetched.items():
            copy, column = add("assign", [{"%": int(own)}], like(own)), ("0.a_i32", next(columns))
            add("fetch", [copy], like(own), name=("0.a_str", name), col=column)
        fed = {own: feed(own, name) for own, name in cut.fed.items()}
        if cut.removes:
            removed += [value["%"] for value in op["O"]]
            for own, value in fed.items():
                add("assign", [value], values[own])
        elif not (op["#"] == _UNPACK and op["I"][0]["%"] in removed):
            ops.append(
                op | {"I": [fed.get(str(each["%"]), each) for each in op["I"]]} if fed else op
            )
    block["ops"] = [*ops, *fetches]
    return orjson.dumps(document)


def _main_block(program: Any) -> Any:
    return program["regions"][0]["blocks"][0]


def _results(op: Any) -> Any:
    return [op["O"]] if op["#"] == _PARAMETER else op["O"]


def _variable(value: Any, constant: Any) -> Variable:
    name, kind = str(value["%"]), value["TT"]
    if kind["#"] != "0.t_dtensor" or kind["D"][0]["#"] not in _TYPE_NAMES:
        return Variable(name)
    return Variable(name, np.dtype(_TYPE_NAMES[kind["D"][0]["#"]]), tuple(kind["D"][1]), constant)


def _settings(op: Any) -> dict[str, Any]:
    return {each["N"]: _plain(each["AT"]) for each in op.get("A", ())}


def _plain(attribute: Any) -> Any:
    if attribute["#"] == "0.a_array":
        return list(map(_plain, attribute["D"]))
    # JSON has no infinity and no NaN, so they are saved as text.
    return float(attribute["VD"]) if "VD" in attribute else attribute.get("D")


def _narrow(attribute: Any) -> None:
    if attribute["#"] == "0.a_f64":
        attribute["#"] = "0.a_f32"
    elif attribute["#"] == "0.a_array":
        for element in attribute["D"]:
            _narrow(element)


def _ops(owner: Any) -> Iterator[Any]:
    for region in owner.get("regions", ()):
        for block in region["blocks"]:
            for op in block["ops"]:
                yield op
                yield from _ops(op)


def _attributes(op: Any) -> dict[str, Any]:
    return {attribute["N"]: attribute["AT"] for attribute in op["A"]}


def _column(op: Any) -> int:
    return int(_attributes(op)["col"]["D"])


def _tensor(path: Path, op: Any) -> TensorSpec:
    name, variable = _attributes(op)["name"]["D"], _variable(op["O"][0], None)
    if variable.dtype is None:
        raise unservable_tensor(path, name)
    return TensorSpec(name, variable.dtype, tuple(n if n > 0 else OPEN for n in variable.shape))


def _kind(op: Any) -> str:
    """A trailing underscore marks the in-place form of the same operator."""
    return str(op["#"].partition(".")[2].rstrip("_"))


def _operator(op: Any) -> Operator:
    return Operator(
        _kind(op),
        {str(slot): (str(value["%"]),) for slot, value in enumerate(op["I"])},
        tuple(str(value["%"]) for value in op["O"]),
    )
