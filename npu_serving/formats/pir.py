"""Paddle 3's JSON program (PIR).

In it "#" is a kind, "A" attributes, "I" and "O" operands and results, "%" a value's number,
"TT" its type, and "D" the data of a type or attribute.
"""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import OPEN
from npu_serving.core.text import read_text
from npu_serving.formats.damage import damaged, unservable_tensor
from npu_serving.formats.program import CUT_PREFIX, NMS_KINDS, CutOut, Operator, Program

_PARAMETER = "p"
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


def cut_out(content: bytes) -> tuple[bytes, list[CutOut]]:
    """Only NMS, since the PIR converter has deformable convolutions."""
    document = orjson.loads(content)
    results = [op["O"] if op["#"] != _PARAMETER else [op["O"]] for op in _ops(document["program"])]
    types = {value["%"]: value["TT"] for values in results for value in values}
    block, numbers = document["program"]["regions"][0]["blocks"][0], count(max(types) + 1)
    columns = count(sum(op["#"] == "1.fetch" for op in block["ops"]))
    ops, fetches, cuts = list[Any](), list[Any](), list[CutOut]()

    def add(kind: str, operands: list[Any], result: Any, **attributes: tuple[str, Any]) -> Any:
        listed = [{"N": name, "AT": {"#": tag, "D": v}} for name, (tag, v) in attributes.items()]
        op = {"#": f"1.{kind}", "A": listed, "I": operands, "O": [result], "OA": []}
        (fetches if kind == "fetch" else ops).append(op)
        return {"%": result["%"]}

    def like(value: Any) -> Any:
        return {"%": next(numbers), "TT": types[value["%"]]}

    for op in block["ops"]:
        if (kind := op["#"].partition(".")[2]) not in NMS_KINDS:
            ops.append(op)
            continue
        settings = {name: value["D"] for name, value in _attributes(op).items()}
        cuts.append(cut := CutOut(f"{CUT_PREFIX}{len(cuts)}", kind, settings))
        # Through copies, since a value may be a feed or a fetch already.
        for name, value in zip(cut.inputs, op["I"], strict=False):
            copy, column = add("assign", [value], like(value)), ("0.a_i32", next(columns))
            add("fetch", [copy], like(value), name=("0.a_str", name), col=column)
        for name, value in zip(cut.outputs, op["O"], strict=True):
            element, shape = value["TT"]["D"][:2]
            facts = {"shape": ("1.a_intarray", shape), "place": ("1.a_place", [0, 0, ""])}
            facts |= {"name": ("0.a_str", name), "dtype": ("1.a_dtype", _TYPE_NAMES[element["#"]])}
            add("assign", [add("data", [], like(value), **facts)], value)
    block["ops"] = [*ops, *fetches]
    return orjson.dumps(document), cuts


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
    name, kind = _attributes(op)["name"]["D"], op["O"][0]["TT"]
    if kind["#"] != "0.t_dtensor" or kind["D"][0]["#"] not in _TYPE_NAMES:
        raise unservable_tensor(path, name)
    element, dims = kind["D"][:2]
    shape = tuple(size if size > 0 else OPEN for size in dims)
    return TensorSpec(name, np.dtype(_TYPE_NAMES[element["#"]]), shape)


def _operator(op: Any) -> Operator:
    return Operator(
        # A trailing underscore marks the in-place form of the same operator.
        op["#"].partition(".")[2].rstrip("_"),
        {str(slot): (str(value["%"]),) for slot, value in enumerate(op["I"])},
        tuple(str(value["%"]) for value in op["O"]),
    )
