"""Defines the gRPC service's messages. Those that have the same fields share an entry.

Field names and numbers are those of Triton's `grpc_service.proto` (BSD-3-Clause).
"""

from functools import cache
from typing import Any

from google.protobuf.message import DecodeError

from npu_serving.core.long_protobuf import damaged, read_message
from npu_serving.core.pieces import Bytes
from npu_serving.core.protobuf import Schema, message_classes

SERVICE = "inference.GRPCInferenceService"

_SCHEMA: Schema = {
    "Empty": [],
    "Named": [(1, "string", "name"), (2, "string", "version")],
    "HealthResponse": [(1, "int32", "status")],
    "ModelConfigResponse": [(1, "bytes", "config")],
    "ServerLiveResponse": [(1, "bool", "live")],
    "ReadyResponse": [(1, "bool", "ready")],
    "ServerMetadataResponse": [
        (1, "string", "name"),
        (2, "string", "version"),
        (3, "string[]", "extensions"),
    ],
    "ModelMetadataResponse": [
        (1, "string", "name"),
        (2, "string[]", "versions"),
        (3, "string", "platform"),
        (4, "TensorMetadata[]", "inputs"),
        (5, "TensorMetadata[]", "outputs"),
    ],
    "TensorMetadata": [(1, "string", "name"), (2, "string", "datatype"), (3, "int64[]", "shape")],
    "InferParameter": [
        (1, "bool", "choice.bool_param"),
        (2, "int64", "choice.int64_param"),
        (3, "string", "choice.string_param"),
        (4, "double", "choice.double_param"),
        (5, "uint64", "choice.uint64_param"),
    ],
    "InferTensorContents": [
        (1, "bool[]", "bool_contents"),
        (2, "int32[]", "int_contents"),
        (3, "int64[]", "int64_contents"),
        (4, "uint32[]", "uint_contents"),
        (5, "uint64[]", "uint64_contents"),
        (6, "float[]", "fp32_contents"),
        (7, "double[]", "fp64_contents"),
        (8, "bytes[]", "bytes_contents"),
    ],
    "ModelInferRequest": [
        (1, "string", "model_name"),
        (2, "string", "model_version"),
        (3, "string", "id"),
        (4, "InferParameter[string]", "parameters"),
        (5, "InferTensor[]", "inputs"),
        (6, "RequestedOutput[]", "outputs"),
        (7, "bytes[]", "raw_input_contents"),
    ],
    "InferTensor": [
        (1, "string", "name"),
        (2, "string", "datatype"),
        (3, "int64[]", "shape"),
        (4, "InferParameter[string]", "parameters"),
        (5, "InferTensorContents", "contents"),
    ],
    "RequestedOutput": [(1, "string", "name"), (2, "InferParameter[string]", "parameters")],
    "ModelInferResponse": [
        (1, "string", "model_name"),
        (2, "string", "model_version"),
        (3, "string", "id"),
        (4, "InferParameter[string]", "parameters"),
        (5, "InferTensor[]", "outputs"),
        (6, "bytes[]", "raw_output_contents"),
    ],
    "ModelStreamInferResponse": [
        (1, "string", "error_message"),
        (2, "ModelInferResponse", "infer_response"),
    ],
    "StatisticDuration": [(1, "uint64", "count"), (2, "uint64", "ns")],
    "InferStatistics": [
        (1, "StatisticDuration", "success"),
        (2, "StatisticDuration", "fail"),
        (3, "StatisticDuration", "queue"),
        (4, "StatisticDuration", "compute_input"),
        (5, "StatisticDuration", "compute_infer"),
        (6, "StatisticDuration", "compute_output"),
        (7, "StatisticDuration", "cache_hit"),
        (8, "StatisticDuration", "cache_miss"),
    ],
    "InferBatchStatistics": [
        (1, "uint64", "batch_size"),
        (2, "StatisticDuration", "compute_input"),
        (3, "StatisticDuration", "compute_infer"),
        (4, "StatisticDuration", "compute_output"),
    ],
    "ModelStatistics": [
        (1, "string", "name"),
        (2, "string", "version"),
        (3, "uint64", "last_inference"),
        (4, "uint64", "inference_count"),
        (5, "uint64", "execution_count"),
        (6, "InferStatistics", "inference_stats"),
        (7, "InferBatchStatistics[]", "batch_stats"),
    ],
    "ModelStatisticsResponse": [(1, "ModelStatistics[]", "model_stats")],
    "ModelRepositoryParameter": [
        (1, "bool", "choice.bool_param"),
        (2, "int64", "choice.int64_param"),
        (3, "string", "choice.string_param"),
        (4, "bytes", "choice.bytes_param"),
    ],
    "RepositoryIndexRequest": [(1, "string", "repository_name"), (2, "bool", "ready")],
    "RepositoryIndexResponse": [(1, "ModelIndex[]", "models")],
    "ModelIndex": [
        (1, "string", "name"),
        (2, "string", "version"),
        (3, "string", "state"),
        (4, "string", "reason"),
    ],
    "ControlRequest": [
        (1, "string", "repository_name"),
        (2, "string", "model_name"),
        (3, "ModelRepositoryParameter[string]", "parameters"),
    ],
    "SystemSharedMemoryStatusResponse": [(1, "SystemRegion[string]", "regions")],
    "SystemRegion": [
        (1, "string", "name"),
        (2, "string", "key"),
        (3, "uint64", "offset"),
        (4, "uint64", "byte_size"),
    ],
    "TraceSettings": [(1, "TraceSetting[string]", "settings"), (2, "string", "model_name")],
    "TraceSetting": [(1, "string[]", "value")],
    "LogSettings": [(1, "LogSetting[string]", "settings")],
    "LogSetting": [
        (1, "bool", "choice.bool_param"),
        (2, "uint32", "choice.uint32_param"),
        (3, "string", "choice.string_param"),
    ],
}


@cache
def message(kind: str) -> Any:
    return _classes()[kind]


@cache
def _classes() -> dict[str, Any]:
    return message_classes("inference", _SCHEMA, "proto3")


def parse(kind: str, body: Bytes) -> Any:
    try:
        return read_message(message(kind), body)
    except DecodeError:
        raise damaged("request", body) from None


def values_of(parameters: Any) -> dict[str, Any]:
    """A map of parameters, each of which is a choice of types."""
    return {name: value for name, choice in parameters.items() for _, value in choice.ListFields()}
