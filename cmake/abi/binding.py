"""What npu_serving.cann assumes, as claims. Layouts are read from its own ctypes."""

import ctypes
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from npu_serving.cann import abi, dcmi, hccl
from npu_serving.cann.codes import MEANINGS

from .claims import Claim, constant, signature

# Every toolkit has it, but the headers in the torch-npu wheel do not.
_NOT_IN_THE_WHEEL = {"aclmdlExecuteAsync"}
_DCMI_TYPES = {
    ctypes.c_int: "int",
    ctypes.c_uint: "unsigned int",
    dcmi.ChipInfo: "dcmi_chip_info",
    dcmi.HbmInfo: "dcmi_hbm_info",
    dcmi.MemoryInfo: "dcmi_get_memory_info_stru",
    dcmi.PcieInfo: "dcmi_pcie_info_all",
}


def acl_claims(codes: bool = True) -> list[Claim]:
    claims = [
        signature(name, f.result, f.arguments, not f.optional and name not in _NOT_IN_THE_WHEEL)
        for name, f in abi.FUNCTIONS.items()
    ]
    claims += [constant(name, value) for name, value in abi.CONSTANTS.items()]
    claims += [constant(name, value, False) for name, value in abi.LOAD_OPTIONS.items()]
    claims += [_scalar(name, ctype) for name, ctype in abi.SCALARS.items()]
    for name, structure in abi.STRUCTURES.items():
        claims += _layout(name, structure)
    if codes:
        for name, text in abi.STRINGS.items():
            condition = f'__builtin_strcmp({name}, "{text}") == 0'
            claims.append(Claim(name, f"{name} is {text}", condition))
        # We know error codes by number alone, so the most to learn is whether they exist.
        claims += [
            Claim(str(code), f"{code} is a code", "true", False) for code in sorted(MEANINGS)
        ]
    return claims


def dcmi_claims() -> list[Claim]:
    claims = [
        signature(name, "int", [_spelling(each) for each in types], True)
        for name, types in dcmi.SIGNATURES.items()
    ]
    for ctype, name in _DCMI_TYPES.items():
        if issubclass(ctype, ctypes.Structure):
            claims += _layout(name, ctype)
    # The binding does without a reading that an old driver does not offer.
    return [replace(claim, is_required=claim.name == "dcmi_init") for claim in claims]


def hccl_claims(codes: bool = True) -> list[Claim]:
    claims = [signature(name, "HcclResult", types, True) for name, types in hccl.SIGNATURES.items()]
    claims += [constant(name, value) for name, value in hccl.CONSTANTS.items()]
    claims += [_scalar(name, ctype) for name, ctype in hccl.SCALARS.items()]
    claims += _layout("HcclRootInfo", hccl.RootInfo)
    if codes:
        claims += [constant(name, code, False) for name, (code, _) in hccl.ERRORS.items()]
    return claims


def _spelling(ctype: Any) -> str:
    if issubclass(ctype, ctypes._Pointer):
        return f"{_spelling(ctype._type_)} *"
    return _DCMI_TYPES.get(ctype, ctype.__name__)


def _scalar(name: str, ctype: Any) -> Claim:
    return Claim(name, f"{name} is a {ctype.__name__}", _is_like(name, ctype))


def _layout(name: str, structure: Any) -> Iterator[Claim]:
    size = ctypes.sizeof(structure)
    yield Claim(name, f"{name} has {size} bytes", f"sizeof({name}) == {size}")
    for field, ctype in structure._fields_:
        offset = getattr(structure, field).offset
        is_like = _is_like(f"decltype({name}::{field})", ctype)
        text = f"{name}.{field} is a {ctype.__name__} at byte {offset}"
        yield Claim(name, text, f"offsetof({name}, {field}) == {offset} && {is_like}")


def _is_like(c_type: str, ctype: Any) -> str:
    """The same size, and for a number the same kind. An enum or a char may have either sign."""
    same_size = f"sizeof({c_type}) == {ctypes.sizeof(ctype)}"
    if issubclass(ctype, ctypes.Array):
        return f"{same_size} && {_is_like(f'std::remove_extent<{c_type}>::type', ctype._type_)}"
    kinds = {"P": "pointer", "c": "integral", "f": "floating_point", "d": "floating_point"}
    kind = kinds.get(ctype._type_, "signed" if ctype._type_.islower() else "unsigned")
    is_enum = f"std::is_enum<{c_type}>::value" if ctype is ctypes.c_int else "false"
    return f"{same_size} && ({is_enum} || std::is_{kind}<{c_type}>::value)"
