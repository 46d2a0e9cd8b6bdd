"""Defines the `ModelConfig` message, and writes one as the JSON that Triton's clients read.

Field names and numbers are those of Triton's `model_config.proto` (BSD-3-Clause). KIND_NPU is ours.
"""

from functools import cache
from typing import Any, TypeAlias

from npu_serving.core.protobuf import Schema, message_classes

Config: TypeAlias = Any
"""A `ModelConfig`, or one of the messages inside it."""

SCHEMA: Schema = {
    "DataType": {
        "TYPE_INVALID": 0,
        "TYPE_BOOL": 1,
        "TYPE_UINT8": 2,
        "TYPE_UINT16": 3,
        "TYPE_UINT32": 4,
        "TYPE_UINT64": 5,
        "TYPE_INT8": 6,
        "TYPE_INT16": 7,
        "TYPE_INT32": 8,
        "TYPE_INT64": 9,
        "TYPE_FP16": 10,
        "TYPE_FP32": 11,
        "TYPE_FP64": 12,
        "TYPE_STRING": 13,
        "TYPE_BF16": 14,
    },
    "ModelRateLimiter": [(1, "Resource[]", "resources"), (2, "uint32", "priority")],
    "Resource": [(1, "string", "name"), (2, "bool", "global"), (3, "uint32", "count")],
    "ModelInstanceGroup": [
        (1, "string", "name"),
        (4, "InstanceKind", "kind"),
        (2, "int32", "count"),
        (6, "ModelRateLimiter", "rate_limiter"),
        (3, "int32[]", "gpus"),
        (8, "SecondaryDevice[]", "secondary_devices"),
        (5, "string[]", "profile"),
        (7, "bool", "passive"),
        (9, "string", "host_policy"),
    ],
    "InstanceKind": {"KIND_AUTO": 0, "KIND_GPU": 1, "KIND_CPU": 2, "KIND_MODEL": 3, "KIND_NPU": 4},
    "SecondaryDevice": [(1, "SecondaryKind", "kind"), (2, "int64", "device_id")],
    "SecondaryKind": {"KIND_NVDLA": 0},
    "ModelTensorReshape": [(1, "int64[]", "shape")],
    "ModelInput": [
        (1, "string", "name"),
        (2, "DataType", "data_type"),
        (3, "ImageFormat", "format"),
        (4, "int64[]", "dims"),
        (5, "ModelTensorReshape", "reshape"),
        (6, "bool", "is_shape_tensor"),
        (7, "bool", "allow_ragged_batch"),
        (8, "bool", "optional"),
        (9, "bool", "is_non_linear_format_io"),
    ],
    "ImageFormat": {"FORMAT_NONE": 0, "FORMAT_NHWC": 1, "FORMAT_NCHW": 2},
    "ModelOutput": [
        (1, "string", "name"),
        (2, "DataType", "data_type"),
        (3, "int64[]", "dims"),
        (5, "ModelTensorReshape", "reshape"),
        (4, "string", "label_filename"),
        (6, "bool", "is_shape_tensor"),
        (7, "bool", "is_non_linear_format_io"),
    ],
    "BatchInput": [
        (1, "BatchInputKind", "kind"),
        (2, "string[]", "target_name"),
        (3, "DataType", "data_type"),
        (4, "string[]", "source_input"),
    ],
    "BatchInputKind": {
        "BATCH_ELEMENT_COUNT": 0,
        "BATCH_ACCUMULATED_ELEMENT_COUNT": 1,
        "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": 2,
        "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": 3,
        "BATCH_ITEM_SHAPE": 4,
        "BATCH_ITEM_SHAPE_FLATTEN": 5,
    },
    "BatchOutput": [
        (1, "string[]", "target_name"),
        (2, "BatchOutputKind", "kind"),
        (3, "string[]", "source_input"),
    ],
    "BatchOutputKind": {"BATCH_SCATTER_WITH_INPUT_SHAPE": 0},
    "ModelVersionPolicy": [
        (1, "LatestVersions", "choice.latest"),
        (2, "AllVersions", "choice.all"),
        (3, "SpecificVersions", "choice.specific"),
    ],
    "LatestVersions": [(1, "uint32", "num_versions")],
    "AllVersions": [],
    "SpecificVersions": [(1, "int64[]", "versions")],
    "ModelOptimizationPolicy": [
        (1, "Graph", "graph"),
        (2, "ModelPriority", "priority"),
        (3, "Cuda", "cuda"),
        (4, "ExecutionAccelerators", "execution_accelerators"),
        (5, "PinnedMemoryBuffer", "input_pinned_memory"),
        (6, "PinnedMemoryBuffer", "output_pinned_memory"),
        (7, "uint32", "gather_kernel_buffer_threshold"),
        (8, "bool", "eager_batching"),
    ],
    "ModelPriority": {"PRIORITY_DEFAULT": 0, "PRIORITY_MAX": 1, "PRIORITY_MIN": 2},
    "Graph": [(1, "int32", "level")],
    "Cuda": [
        (1, "bool", "graphs"),
        (2, "bool", "busy_wait_events"),
        (3, "GraphSpec[]", "graph_spec"),
        (4, "bool", "output_copy_stream"),
    ],
    "GraphSpec": [
        (1, "int32", "batch_size"),
        (2, "GraphShape[string]", "input"),
        (3, "LowerBound", "graph_lower_bound"),
    ],
    "GraphShape": [(1, "int64[]", "dim")],
    "LowerBound": [(1, "int32", "batch_size"), (2, "GraphShape[string]", "input")],
    "ExecutionAccelerators": [
        (1, "Accelerator[]", "gpu_execution_accelerator"),
        (2, "Accelerator[]", "cpu_execution_accelerator"),
    ],
    "Accelerator": [(1, "string", "name"), (2, "string[string]", "parameters")],
    "PinnedMemoryBuffer": [(1, "bool", "enable")],
    "ModelQueuePolicy": [
        (1, "TimeoutAction", "timeout_action"),
        (2, "uint64", "default_timeout_microseconds"),
        (3, "bool", "allow_timeout_override"),
        (4, "uint32", "max_queue_size"),
    ],
    "TimeoutAction": {"REJECT": 0, "DELAY": 1},
    "ModelDynamicBatching": [
        (1, "int32[]", "preferred_batch_size"),
        (2, "uint64", "max_queue_delay_microseconds"),
        (3, "bool", "preserve_ordering"),
        (4, "uint64", "priority_levels"),
        (5, "uint64", "default_priority_level"),
        (6, "ModelQueuePolicy", "default_queue_policy"),
        (7, "ModelQueuePolicy[uint64]", "priority_queue_policy"),
    ],
    "ModelSequenceBatching": [
        (3, "StrategyDirect", "choice.direct"),
        (4, "StrategyOldest", "choice.oldest"),
        (1, "uint64", "max_sequence_idle_microseconds"),
        (2, "ControlInput[]", "control_input"),
        (5, "State[]", "state"),
        (6, "bool", "iterative_sequence"),
    ],
    "Control": [
        (1, "ControlKind", "kind"),
        (2, "int32[]", "int32_false_true"),
        (3, "float[]", "fp32_false_true"),
        (5, "bool[]", "bool_false_true"),
        (4, "DataType", "data_type"),
    ],
    "ControlKind": {
        "CONTROL_SEQUENCE_START": 0,
        "CONTROL_SEQUENCE_READY": 1,
        "CONTROL_SEQUENCE_END": 2,
        "CONTROL_SEQUENCE_CORRID": 3,
    },
    "ControlInput": [(1, "string", "name"), (2, "Control[]", "control")],
    "InitialState": [
        (1, "DataType", "data_type"),
        (2, "int64[]", "dims"),
        (3, "bool", "choice.zero_data"),
        (4, "string", "choice.data_file"),
        (5, "string", "name"),
    ],
    "State": [
        (1, "string", "input_name"),
        (2, "string", "output_name"),
        (3, "DataType", "data_type"),
        (4, "int64[]", "dims"),
        (5, "InitialState[]", "initial_state"),
        (6, "bool", "use_same_buffer_for_input_output"),
        (7, "bool", "use_growable_memory"),
    ],
    "StrategyDirect": [
        (1, "uint64", "max_queue_delay_microseconds"),
        (2, "float", "minimum_slot_utilization"),
    ],
    "StrategyOldest": [
        (1, "int32", "max_candidate_sequences"),
        (2, "int32[]", "preferred_batch_size"),
        (3, "uint64", "max_queue_delay_microseconds"),
        (4, "bool", "preserve_ordering"),
    ],
    "ModelEnsembling": [(1, "Step[]", "step"), (2, "uint32", "max_inflight_requests")],
    "Step": [
        (1, "string", "model_name"),
        (2, "int64", "model_version"),
        (3, "string[string]", "input_map"),
        (4, "string[string]", "output_map"),
        (5, "string", "model_namespace"),
    ],
    "ModelParameter": [(1, "string", "string_value")],
    "ModelWarmup": [
        (1, "string", "name"),
        (2, "uint32", "batch_size"),
        (3, "WarmupInput[string]", "inputs"),
        (4, "uint32", "count"),
    ],
    "WarmupInput": [
        (1, "DataType", "data_type"),
        (2, "int64[]", "dims"),
        (3, "bool", "choice.zero_data"),
        (4, "bool", "choice.random_data"),
        (5, "string", "choice.input_data_file"),
    ],
    "ModelOperations": [(1, "string[]", "op_library_filename")],
    "ModelTransactionPolicy": [(1, "bool", "decoupled")],
    "ModelRepositoryAgents": [(1, "Agent[]", "agents")],
    "Agent": [(1, "string", "name"), (2, "string[string]", "parameters")],
    "ModelResponseCache": [(1, "bool", "enable")],
    "ModelMetrics": [(1, "MetricControl[]", "metric_control")],
    "MetricControl": [
        (1, "MetricIdentifier", "metric_identifier"),
        (2, "HistogramOptions", "choice.histogram_options"),
    ],
    "MetricIdentifier": [(1, "string", "family")],
    "HistogramOptions": [(1, "double[]", "buckets")],
    "ModelConfig": [
        (1, "string", "name"),
        (2, "string", "platform"),
        (17, "string", "backend"),
        (25, "string", "runtime"),
        (3, "ModelVersionPolicy", "version_policy"),
        (4, "int32", "max_batch_size"),
        (5, "ModelInput[]", "input"),
        (6, "ModelOutput[]", "output"),
        (20, "BatchInput[]", "batch_input"),
        (21, "BatchOutput[]", "batch_output"),
        (12, "ModelOptimizationPolicy", "optimization"),
        (11, "ModelDynamicBatching", "choice.dynamic_batching"),
        (13, "ModelSequenceBatching", "choice.sequence_batching"),
        (15, "ModelEnsembling", "choice.ensemble_scheduling"),
        (7, "ModelInstanceGroup[]", "instance_group"),
        (8, "string", "default_model_filename"),
        (9, "string[string]", "cc_model_filenames"),
        (10, "string[string]", "metric_tags"),
        (14, "ModelParameter[string]", "parameters"),
        (16, "ModelWarmup[]", "model_warmup"),
        (18, "ModelOperations", "model_operations"),
        (19, "ModelTransactionPolicy", "model_transaction_policy"),
        (23, "ModelRepositoryAgents", "model_repository_agents"),
        (24, "ModelResponseCache", "response_cache"),
        (26, "ModelMetrics", "model_metrics"),
    ],
}


@cache
def _config_class() -> Any:
    return message_classes("inference", SCHEMA, "proto3")["ModelConfig"]


def new_config(**fields: object) -> Config:
    return _config_class()(**fields)


def copy_of(config: Config) -> Config:
    copy = new_config()
    copy.CopyFrom(config)
    return copy


def enum_name(message: Config, field: str) -> str:
    """The name of an enum field's value; empty for a number that has none."""
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[number].name) if (number := getattr(message, field)) in values else ""


def as_document(message: Config) -> dict[str, Any]:
    """Unlike protobuf's own JSON: every default is there, and 64-bit numbers are numbers."""
    declared: Any = SCHEMA[message.DESCRIPTOR.name]
    document: dict[str, Any] = {}
    for _, kind, name in declared:
        field = message.DESCRIPTOR.fields_by_name[name.rpartition(".")[2]]
        value = getattr(message, field.name)
        if kind.endswith("[]"):
            document[field.name] = [_plain(field, each) for each in value]
        elif kind.endswith("]"):
            item = field.message_type.fields_by_name["value"]
            document[field.name] = {str(key): _plain(item, value[key]) for key in sorted(value)}
        elif not field.has_presence or message.HasField(field.name):
            document[field.name] = _plain(field, value)
    return document


def _plain(field: Any, value: Any) -> Any:
    if field.message_type:
        return as_document(value)
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return value
