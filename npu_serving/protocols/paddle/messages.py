"""Defines the service's messages. Names and numbers are those of Paddle Serving 0.9.0."""

from typing import Any

import numpy as np

from npu_serving.core.protobuf import message_classes
from npu_serving.core.tensors import STRING

PACKAGE = "baidu.paddle_serving.predictor.general_model"
SERVICE = "GeneralModelService"
PROTO_CONTENT_TYPE = b"application/proto"

RAW_FIELD = "tensor_content"
FIELD_DTYPES: dict[str, np.dtype[Any]] = {
    "int64_data": np.dtype(np.int64),
    "float_data": np.dtype(np.float32),
    "int_data": np.dtype(np.int32),
    "float64_data": np.dtype(np.float64),
    "uint32_data": np.dtype(np.uint32),
    "bool_data": np.dtype(np.bool_),
    "complex64_data": np.dtype(np.complex64),
    "complex128_data": np.dtype(np.complex128),
    "data": STRING,
}
FIELD_OF_DTYPE = {dtype: field for field, dtype in FIELD_DTYPES.items()} | {
    np.dtype(np.int16): "int_data"
}
"""Types that are not here travel as raw bytes, in RAW_FIELD."""

FIXED_WIDTH_FIELDS = frozenset({"float_data", "float64_data", "complex64_data", "complex128_data"})


def _classes(float32: str, float64: str) -> dict[str, Any]:
    tensor = [
        (1, "int64[]", "int64_data"),
        (2, f"{float32}[]", "float_data"),
        (3, "int32[]", "int_data"),
        (4, f"{float64}[]", "float64_data"),
        (5, "uint32[]", "uint32_data"),
        (6, "bool[]", "bool_data"),
        (7, f"{float32}[]", "complex64_data"),
        (8, f"{float64}[]", "complex128_data"),
        (9, "bytes[]", "data"),
        (10, "int32", "elem_type"),
        (11, "int32[]", "shape"),
        (12, "int32[]", "lod"),
        (13, "string", "name"),
        (14, "string", "alias_name"),
        (15, "bytes", RAW_FIELD),
    ]
    request = [
        (1, "Tensor[]", "tensor"),
        (2, "string[]", "fetch_var_names"),
        (3, "bool", "profile_server"),
        (4, "uint64", "log_id"),
    ]
    response = [
        (1, "ModelOutput[]", "outputs"),
        (2, "int64[]", "profile_time"),
        (3, "bool", "profile_server"),
        (4, "uint64", "log_id"),
        (5, "int32", "err_no"),
        (6, "string", "err_msg"),
    ]
    output = [(1, "Tensor[]", "tensor"), (2, "string", "engine_name")]
    schema = {"Tensor": tensor, "Request": request, "ModelOutput": output, "Response": response}
    return message_classes(PACKAGE, schema, "proto3")


EXACT = _classes("float", "double")
"""The messages as Paddle Serving declares them."""

PACKED = _classes("bytes", "bytes")
"""The same bytes on the wire, with packed floats left as bytes that NumPy can view."""
