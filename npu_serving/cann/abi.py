"""Lists all that we assume of AscendCL's binary interface, spelled as its headers spell it.

The binding takes its ctypes from these tables, so a compiler can check them against the headers.
The names and numbers are Huawei's, from `acl/acl.h`.
"""

import ctypes
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import Any


@dataclass(frozen=True)
class Function:
    result: str
    arguments: tuple[str, ...]
    optional: bool = False
    """Only newer toolkits have it."""


@dataclass(frozen=True)
class StructField:
    name: str
    type: str
    lengths: tuple[int, ...] = ()
    """For an array, each of its bounds."""


def _returns(result: str, *arguments: str) -> Function:
    return Function(result, arguments)


def _checked(*arguments: str, optional: bool = False) -> Function:
    return Function("aclError", arguments, optional)


_DESC, _CONST_DESC = "aclmdlDesc *", "const aclmdlDesc *"
_DATASET, _CONST_DATASET = "aclmdlDataset *", "const aclmdlDataset *"
_CONFIG = "aclmdlConfigHandle *"

FUNCTIONS: dict[str, Function] = {
    # The process and its devices
    "aclInit": _checked("const char *"),
    "aclFinalize": _checked(),
    "aclGetRecentErrMsg": _returns("const char *"),
    "aclrtGetSocName": _returns("const char *"),
    "aclrtGetDeviceCount": _checked("uint32_t *"),
    "aclrtGetPhyDevIdByUserDevId": _checked("int32_t", "int32_t *", optional=True),
    "aclrtSetDevice": _checked("int32_t"),
    "aclrtResetDevice": _checked("int32_t"),
    # Contexts and streams
    "aclrtCreateContext": _checked("aclrtContext *", "int32_t"),
    "aclrtSetCurrentContext": _checked("aclrtContext"),
    "aclrtDestroyContext": _checked("aclrtContext"),
    "aclrtCreateStream": _checked("aclrtStream *"),
    "aclrtSynchronizeStream": _checked("aclrtStream"),
    "aclrtSynchronizeStreamWithTimeout": _checked("aclrtStream", "int32_t", optional=True),
    "aclrtDestroyStream": _checked("aclrtStream"),
    "aclrtDestroyStreamForce": _checked("aclrtStream", optional=True),
    # Memory
    "aclrtGetMemInfo": _checked("aclrtMemAttr", "size_t *", "size_t *"),
    "aclrtMalloc": _checked("void **", "size_t", "aclrtMemMallocPolicy"),
    "aclrtFree": _checked("void *"),
    "aclrtMallocHost": _checked("void **", "size_t"),
    "aclrtFreeHost": _checked("void *"),
    "aclrtMemcpy": _checked("void *", "size_t", "const void *", "size_t", "aclrtMemcpyKind"),
    "aclrtMemcpyAsync": _checked(
        "void *", "size_t", "const void *", "size_t", "aclrtMemcpyKind", "aclrtStream"
    ),
    # Models
    "aclmdlQuerySize": _checked("const char *", "size_t *", "size_t *"),
    "aclmdlLoadFromFile": _checked("const char *", "uint32_t *"),
    "aclmdlCreateConfigHandle": Function(_CONFIG, (), optional=True),
    "aclmdlSetConfigOpt": _checked(
        _CONFIG, "aclmdlConfigAttr", "const void *", "size_t", optional=True
    ),
    "aclmdlLoadWithConfig": _checked(f"const {_CONFIG}", "uint32_t *", optional=True),
    "aclmdlDestroyConfigHandle": _checked(_CONFIG, optional=True),
    "aclmdlUnload": _checked("uint32_t"),
    "aclmdlExecute": _checked("uint32_t", _CONST_DATASET, _DATASET),
    "aclmdlExecuteAsync": _checked("uint32_t", _CONST_DATASET, _DATASET, "aclrtStream"),
    # What a model takes and gives
    "aclmdlCreateDesc": _returns(_DESC),
    "aclmdlGetDesc": _checked(_DESC, "uint32_t"),
    "aclmdlDestroyDesc": _checked(_DESC),
    "aclmdlGetNumInputs": _returns("size_t", _DESC),
    "aclmdlGetNumOutputs": _returns("size_t", _DESC),
    "aclmdlGetInputSizeByIndex": _returns("size_t", _DESC, "size_t"),
    "aclmdlGetOutputSizeByIndex": _returns("size_t", _DESC, "size_t"),
    "aclmdlGetInputNameByIndex": _returns("const char *", _CONST_DESC, "size_t"),
    "aclmdlGetOutputNameByIndex": _returns("const char *", _CONST_DESC, "size_t"),
    "aclmdlGetInputDataType": _returns("aclDataType", _CONST_DESC, "size_t"),
    "aclmdlGetOutputDataType": _returns("aclDataType", _CONST_DESC, "size_t"),
    "aclmdlGetInputDims": _checked(_CONST_DESC, "size_t", "aclmdlIODims *"),
    "aclmdlGetOutputDims": _checked(_CONST_DESC, "size_t", "aclmdlIODims *"),
    # Gears
    "aclmdlGetDynamicBatch": _checked(_CONST_DESC, "aclmdlBatch *"),
    "aclmdlSetDynamicBatchSize": _checked("uint32_t", _DATASET, "size_t", "uint64_t"),
    "aclmdlGetDynamicHW": _checked(_CONST_DESC, "size_t", "aclmdlHW *"),
    "aclmdlSetDynamicHWSize": _checked("uint32_t", _DATASET, "size_t", "uint64_t", "uint64_t"),
    "aclmdlGetInputDynamicGearCount": _checked(_CONST_DESC, "size_t", "size_t *"),
    "aclmdlGetInputDynamicDims": _checked(_CONST_DESC, "size_t", "aclmdlIODims *", "size_t"),
    "aclmdlSetInputDynamicDims": _checked("uint32_t", _DATASET, "size_t", "const aclmdlIODims *"),
    "aclmdlGetCurOutputDims": _checked(_CONST_DESC, "size_t", "aclmdlIODims *"),
    # Datasets
    "aclmdlCreateDataset": _returns(_DATASET),
    "aclmdlAddDatasetBuffer": _checked(_DATASET, "aclDataBuffer *"),
    "aclmdlDestroyDataset": _checked(_CONST_DATASET),
    "aclCreateDataBuffer": _returns("aclDataBuffer *", "void *", "size_t"),
    "aclUpdateDataBuffer": _checked("aclDataBuffer *", "void *", "size_t"),
    "aclGetDataBufferAddr": _returns("void *", "const aclDataBuffer *"),
    "aclDestroyDataBuffer": _checked("const aclDataBuffer *"),
    # Shape ranges
    "aclCreateTensorDesc": _returns(
        "aclTensorDesc *", "aclDataType", "int", "const int64_t *", "aclFormat"
    ),
    "aclDestroyTensorDesc": _returns("void", "const aclTensorDesc *"),
    "aclmdlSetDatasetTensorDesc": _checked(_DATASET, "aclTensorDesc *", "size_t"),
    "aclmdlGetDatasetTensorDesc": _returns("aclTensorDesc *", _CONST_DATASET, "size_t"),
    "aclGetTensorDescNumDims": _returns("size_t", "const aclTensorDesc *"),
    "aclGetTensorDescDimV2": _checked("const aclTensorDesc *", "size_t", "int64_t *"),
}

STRUCTS: dict[str, tuple[StructField, ...]] = {
    "aclmdlIODims": (
        StructField("name", "char", (128,)),
        StructField("dimCount", "size_t"),
        StructField("dims", "int64_t", (128,)),
    ),
    "aclmdlBatch": (StructField("batchCount", "size_t"), StructField("batch", "uint64_t", (128,))),
    "aclmdlHW": (StructField("hwCount", "size_t"), StructField("hw", "uint64_t", (128, 2))),
}

CONSTANTS: dict[str, int] = {
    "ACL_SUCCESS": 0,
    "ACL_ERROR_REPEAT_INITIALIZE": 100002,
    "ACL_FLOAT": 0,
    "ACL_FLOAT16": 1,
    "ACL_INT8": 2,
    "ACL_INT32": 3,
    "ACL_UINT8": 4,
    "ACL_INT16": 6,
    "ACL_UINT16": 7,
    "ACL_UINT32": 8,
    "ACL_INT64": 9,
    "ACL_UINT64": 10,
    "ACL_DOUBLE": 11,
    "ACL_BOOL": 12,
    "ACL_FORMAT_ND": 2,
    "ACL_MEMCPY_HOST_TO_DEVICE": 1,
    "ACL_MEMCPY_DEVICE_TO_HOST": 2,
    "ACL_MEMCPY_DEVICE_TO_DEVICE": 3,
    "ACL_MEM_MALLOC_HUGE_FIRST": 0,
    "ACL_DDR_MEM": 0,
    "ACL_HBM_MEM": 1,
}

LOAD_OPTIONS: dict[str, int] = {
    "ACL_MDL_LOAD_TYPE_SIZET": 1,
    "ACL_MDL_LOAD_FROM_FILE": 1,
    "ACL_MDL_PATH_PTR": 2,
    "ACL_MDL_WORKSPACE_MEM_OPTIMIZE": 13,
    "ACL_WORKSPACE_MEM_OPTIMIZE_INPUTOUTPUT": 1,
}
"""The constants of `aclmdlSetConfigOpt`. Only newer toolkits have them all."""

STRINGS: dict[str, str] = {
    "ACL_DYNAMIC_TENSOR_NAME": "ascend_mbatch_shape_data",
    "ACL_DYNAMIC_AIPP_NAME": "ascend_dynamic_aipp_data",
}

SCALARS: dict[str, Any] = {
    "char": ctypes.c_char,
    "int": ctypes.c_int,
    "int32_t": ctypes.c_int32,
    "uint32_t": ctypes.c_uint32,
    "int64_t": ctypes.c_int64,
    "uint64_t": ctypes.c_uint64,
    "size_t": ctypes.c_size_t,
    "aclError": ctypes.c_int,
    "aclDataType": ctypes.c_int,
    "aclFormat": ctypes.c_int,
    "aclmdlConfigAttr": ctypes.c_int,
    "aclrtMemAttr": ctypes.c_int,
    "aclrtMemcpyKind": ctypes.c_int,
    "aclrtMemMallocPolicy": ctypes.c_int,
    "aclrtContext": ctypes.c_void_p,
    "aclrtStream": ctypes.c_void_p,
}

OPAQUE = frozenset(
    {"void", "aclDataBuffer", "aclTensorDesc", "aclmdlConfigHandle", "aclmdlDataset", "aclmdlDesc"}
)
"""Types that we only ever point to."""


def _structure(name: str) -> Any:
    fields = [
        (field.name, reduce(mul, reversed(field.lengths), SCALARS[field.type]))
        for field in STRUCTS[name]
    ]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


STRUCTURES: dict[str, Any] = {name: _structure(name) for name in STRUCTS}


def ctype(spelling: str) -> Any:
    """The ctypes type for a C type in the tables above; None for `void`."""
    name = spelling.removeprefix("const ")
    if not name.endswith("*"):
        return None if name == "void" else {**SCALARS, **STRUCTURES}[name]
    target = name[:-1].rstrip()
    if target == "char":
        return ctypes.c_char_p
    return ctypes.c_void_p if target in OPAQUE else ctypes.POINTER(ctype(target))
