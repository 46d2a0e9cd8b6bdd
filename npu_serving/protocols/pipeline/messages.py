"""Defines the service's messages. Names and numbers are those of Paddle Serving 0.9.0."""

from typing import Any

from npu_serving.core.protobuf import message_classes

PACKAGE = "baidu.paddle_serving.pipeline_serving"
RPC_PATH = f"/{PACKAGE}.PipelineService/inference"
PROFILE_KEY = "pipeline.profile"

_CLASSES = message_classes(
    PACKAGE,
    {
        "Tensor": [
            (1, "int64[]", "int64_data"),
            (2, "float[]", "float_data"),
            (3, "int32[]", "int_data"),
            (4, "double[]", "float64_data"),
            (5, "uint32[]", "uint32_data"),
            (6, "bool[]", "bool_data"),
            (7, "float[]", "complex64_data"),
            (8, "double[]", "complex128_data"),
            (9, "string[]", "str_data"),
            (10, "bytes", "byte_data"),
            (20, "int32", "elem_type"),
            (21, "int32[]", "shape"),
            (22, "int32[]", "lod"),
            (23, "string", "name"),
        ],
        "Request": [
            (1, "string[]", "key"),
            (2, "string[]", "value"),
            (3, "Tensor[]", "tensors"),
            (4, "string", "name"),
            (5, "string", "method"),
            (6, "int64", "logid"),
            (7, "string", "clientip"),
        ],
        "Response": [
            (1, "int32", "err_no"),
            (2, "string", "err_msg"),
            (3, "string[]", "key"),
            (4, "string[]", "value"),
            (5, "Tensor[]", "tensors"),
        ],
    },
    "proto3",
)
Tensor: Any = _CLASSES["Tensor"]
Request: Any = _CLASSES["Request"]
Response: Any = _CLASSES["Response"]

Outline: Any = message_classes(
    PACKAGE,
    {
        "Label": [(21, "int32[]", "shape"), (23, "string", "name")],
        "Outline": [
            (1, "string[]", "key"),
            (2, "bytes[]", "value"),
            (3, "Label[]", "tensors"),
            (4, "string", "name"),
            (5, "string", "method"),
            (6, "int64", "logid"),
        ],
    },
    "proto3",
)["Outline"]
"""What the server reads of a long Request. A worker reads the rest."""
