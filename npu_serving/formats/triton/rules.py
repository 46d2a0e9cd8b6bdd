"""Checks what a config must satisfy by itself, whatever its model. Errors are ConfigError."""

import math
from collections.abc import Sequence

from npu_serving.core.checks import MAX_RANK
from npu_serving.formats.triton.reading import ConfigError, FieldPath
from npu_serving.formats.triton.schema import Config, enum_name

_MOST_INSTANCES = 256


FALSE_TRUE_FIELDS = {
    "int32_false_true": "int32",
    "fp32_false_true": "float32",
    "bool_false_true": "bool",
}
_ID_TYPES = ("TYPE_UINT64", "TYPE_INT64", "TYPE_UINT32", "TYPE_INT32", "TYPE_STRING")


def check_before_loading(config: Config, name: str) -> None:
    """All that auto-completion cannot correct."""
    require(config.name in ("", name), ("name",), f"it must be the folder's name, {name!r}")
    require(config.max_batch_size >= 0, ("max_batch_size",), "it must be 0 or more")
    policy = config.version_policy
    if policy.HasField("specific"):
        require(policy.specific.versions, ("version_policy", "specific"), "it lists no version")
    for side in ("input", "output"):
        _check_names(side, getattr(config, side))
    for index, group in enumerate(config.instance_group):
        _check_group(("instance_group", index), group)


def check_whole(config: Config) -> None:
    is_ensemble = config.HasField("ensemble_scheduling")
    require(config.output or not is_ensemble, ("output",), "an ensemble needs one")
    for side in ("input", "output"):
        _check_names(side, getattr(config, side))
        for index, tensor in enumerate(getattr(config, side)):
            _check_tensor((side, index), tensor)
    _check_batch_tensors(config)
    check_scheduler(config)
    if config.response_cache.enable:
        is_decoupled = config.model_transaction_policy.decoupled
        may_cache = not (config.HasField("sequence_batching") or is_decoupled)
        why = "the replies of a sequence model or a decoupled one cannot be cached"
        require(may_cache, ("response_cache",), why)


def _check_names(side: str, tensors: Sequence[Config]) -> None:
    names = [tensor.name for tensor in tensors]
    for index, name in enumerate(names):
        require(name, (side, index), "it needs a name")
        require(name not in names[:index], (side, index, "name"), f"{name!r} is listed twice")


def _check_tensor(field_path: FieldPath, tensor: Config) -> None:
    is_typed = tensor.data_type and enum_name(tensor, "data_type")
    why = f"{tensor.name!r} needs a type, such as TYPE_FP32"
    require(is_typed, (*field_path, "data_type"), why)
    require(tensor.dims, (*field_path, "dims"), f"{tensor.name!r} needs dims; a scalar has [ 1 ]")
    _check_sizes((*field_path, "dims"), tensor.dims)
    if getattr(tensor, "format", 0):
        require(len(tensor.dims) == 3, (*field_path, "format"), "an image's format needs 3 dims")
    if tensor.HasField("reshape"):
        dims, shape = list(tensor.dims), list(tensor.reshape.shape)
        _check_sizes((*field_path, "reshape"), shape)
        is_same = dims.count(-1) == shape.count(-1) and math.prod(dims) == math.prod(shape)
        why = f"{shape} must hold as many elements as dims {dims}, and as many -1s"
        require(is_same, (*field_path, "reshape"), why)


def _check_sizes(field_path: FieldPath, sizes: Sequence[int]) -> None:
    require(len(sizes) < MAX_RANK, field_path, f"the limit is {MAX_RANK - 1} axes")
    why = f"each size must be 1 or more, or -1 for any, but got {list(sizes)}"
    require(_are_sizes(sizes), field_path, why)


def _are_sizes(sizes: Sequence[int]) -> bool:
    return all(size > 0 or size == -1 for size in sizes)


def _check_group(field_path: FieldPath, group: Config) -> None:
    why = f"it must be from 1 to {_MOST_INSTANCES}"
    require(0 <= group.count <= _MOST_INSTANCES, (*field_path, "count"), why)
    require(kind := enum_name(group, "kind"), (*field_path, "kind"), "no kind has this number")
    has_no_device = kind in ("KIND_CPU", "KIND_MODEL")
    require(not (group.gpus and has_no_device), (*field_path, "gpus"), f"{kind} takes no gpus")
    require(min(group.gpus, default=0) >= 0, (*field_path, "gpus"), "devices are counted from 0")


def _check_batch_tensors(config: Config) -> None:
    inputs = [tensor.name for tensor in config.input]
    outputs = [tensor.name for tensor in config.output]
    for side in ("batch_input", "batch_output"):
        for index, each in enumerate(getattr(config, side)):
            has_source = len(each.source_input) == 1 and each.source_input[0] in inputs
            require(has_source, (side, index, "source_input"), f"it must name one of {inputs}")
            require(each.target_name, (side, index, "target_name"), "it needs one")
            require(enum_name(each, "kind"), (side, index, "kind"), "no kind has this number")
    for index, each in enumerate(config.batch_input):
        is_typed = enum_name(each, "data_type") in ("TYPE_INT32", "TYPE_INT64", "TYPE_FP32")
        why = "it must be TYPE_INT32, TYPE_INT64 or TYPE_FP32"
        require(is_typed, ("batch_input", index, "data_type"), why)
    for index, each in enumerate(config.batch_output):
        is_known = set(each.target_name) <= set(outputs)
        require(is_known, ("batch_output", index, "target_name"), f"it must be among {outputs}")


def require(holds: object, field_path: FieldPath, why: str) -> None:
    if not holds:
        raise ConfigError(field_path, why)


def check_scheduler(config: Config) -> None:
    if config.HasField("dynamic_batching"):
        _check_preferred(("dynamic_batching",), config.dynamic_batching, config.max_batch_size)
        _check_priorities(config.dynamic_batching)
    if config.HasField("sequence_batching"):
        _check_sequences(config.sequence_batching, config.max_batch_size)


def _check_preferred(field_path: FieldPath, batching: Config, most: int) -> None:
    fits = all(1 <= size <= most for size in batching.preferred_batch_size)
    why = f"each must be from 1 to max_batch_size, which is {most}"
    require(fits, (*field_path, "preferred_batch_size"), why)


def _check_priorities(batching: Config) -> None:
    levels, here = batching.priority_levels, "dynamic_batching"
    if levels:
        why = f"it must be from 1 to priority_levels, which is {levels}"
        fits = 1 <= batching.default_priority_level <= levels
        require(fits, (here, "default_priority_level"), why)
        fits = all(1 <= level <= levels for level in batching.priority_queue_policy)
        require(fits, (here, "priority_queue_policy"), why)
    if batching.preserve_ordering:
        policies = [batching.default_queue_policy, *batching.priority_queue_policy.values()]
        delays = any(enum_name(each, "timeout_action") == "DELAY" for each in policies)
        why = "order cannot be kept with several priority levels, or with timeout_action DELAY"
        require(levels <= 1 and not delays, (here, "preserve_ordering"), why)


def _check_sequences(batching: Config, most: int) -> None:
    here = "sequence_batching"
    why = "it is not supported; a decoupled model can send each step as a reply"
    require(not batching.iterative_sequence, (here, "iterative_sequence"), why)
    _check_preferred((here, "oldest"), batching.oldest, most)
    field_path: FieldPath = (here, "oldest", "max_candidate_sequences")
    require(batching.oldest.max_candidate_sequences >= 0, field_path, "it must be 1 or more")
    is_share = 0 <= batching.direct.minimum_slot_utilization <= 1
    require(is_share, (here, "direct", "minimum_slot_utilization"), "it must be from 0 to 1")
    kinds: list[int] = []
    for index, each in enumerate(batching.control_input):
        field_path = (here, "control_input", index)
        require(each.name and len(each.control) == 1, field_path, "it needs a name and one control")
        require(each.control[0].kind not in kinds, field_path, "an earlier one has the same kind")
        kinds.append(each.control[0].kind)
        names = [earlier.name for earlier in batching.control_input[:index]]
        require(each.name not in names, field_path, "an earlier one has the same name")
        _check_control((*field_path, "control"), each.control[0])
    for index, state in enumerate(batching.state):
        _check_state((here, "state", index), state)


def _check_control(field_path: FieldPath, control: Config) -> None:
    require(enum_name(control, "kind"), field_path, "no kind has this number")
    lengths = [len(values) for name in FALSE_TRUE_FIELDS if (values := getattr(control, name))]
    if enum_name(control, "kind") == "CONTROL_SEQUENCE_CORRID":
        is_typed = enum_name(control, "data_type") in _ID_TYPES and not lengths
        require(is_typed, field_path, f"it takes only a data_type, one of {', '.join(_ID_TYPES)}")
    else:
        why = f"it needs two values in one of {list(FALSE_TRUE_FIELDS)}"
        require(lengths == [2], field_path, why)


def _check_state(field_path: FieldPath, state: Config) -> None:
    is_typed = state.data_type and enum_name(state, "data_type")
    is_whole = state.input_name and state.output_name and is_typed and state.dims
    require(is_whole, field_path, "it needs input_name, output_name, data_type and dims")
    require(_are_sizes(state.dims), (*field_path, "dims"), "a size is under 1")
    field_path = (*field_path, "initial_state")
    require(len(state.initial_state) <= 1, field_path, "a state has at most one")
    for first in state.initial_state:
        is_same_type = first.data_type == state.data_type
        require(is_same_type, field_path, "it must have its state's data_type")
        fits = len(first.dims) == len(state.dims) and all(
            size >= 0 and allowed in (-1, size)
            for size, allowed in zip(first.dims, state.dims, strict=True)
        )
        require(fits, field_path, f"it needs fixed dims that fit {list(state.dims)}")
        require(first.WhichOneof("choice"), field_path, "it needs zero_data or a data_file")
