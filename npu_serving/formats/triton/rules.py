"""What a config must satisfy by itself, whatever its model. Each check raises Mistake."""

import math
from collections.abc import Sequence

from npu_serving.core.checks import MAX_RANK
from npu_serving.formats.triton.reading import ConfigError, Place
from npu_serving.formats.triton.scheduler_rules import check_scheduler, require
from npu_serving.formats.triton.schema import Config, word

_MOST_INSTANCES = 256


def check_before_loading(config: Config, name: str) -> None:
    """All that auto-completion cannot mend."""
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
        has_memory = config.HasField("sequence_batching")
        why = "the replies of a sequence model or a decoupled one cannot be cached"
        require(
            not (has_memory or config.model_transaction_policy.decoupled), ("response_cache",), why
        )


def _check_names(side: str, tensors: Sequence[Config]) -> None:
    names = [tensor.name for tensor in tensors]
    for index, name in enumerate(names):
        require(name, (side, index), "it needs a name")
        require(name not in names[:index], (side, index, "name"), f"{name!r} is listed twice")


def _check_tensor(place: Place, tensor: Config) -> None:
    is_typed = tensor.data_type and word(tensor, "data_type")
    require(is_typed, (*place, "data_type"), f"{tensor.name!r} needs a type, such as TYPE_FP32")
    require(tensor.dims, (*place, "dims"), f"{tensor.name!r} needs dims; a scalar has [ 1 ]")
    _check_sizes((*place, "dims"), tensor.dims)
    if getattr(tensor, "format", 0):
        require(len(tensor.dims) == 3, (*place, "format"), "an image's format needs 3 dims")
    if tensor.HasField("reshape"):
        dims, shape = list(tensor.dims), list(tensor.reshape.shape)
        _check_sizes((*place, "reshape"), shape)
        is_same = dims.count(-1) == shape.count(-1) and math.prod(dims) == math.prod(shape)
        why = f"{shape} must hold as many elements as dims {dims}, and as many -1s"
        require(is_same, (*place, "reshape"), why)


def _check_sizes(place: Place, sizes: Sequence[int]) -> None:
    require(len(sizes) < MAX_RANK, place, f"the limit is {MAX_RANK - 1} axes")
    if any(size < 1 and size != -1 for size in sizes):
        raise ConfigError(
            place, f"each size must be 1 or more, or -1 for any, but got {list(sizes)}"
        )


def _check_group(place: Place, group: Config) -> None:
    why = f"it must be from 1 to {_MOST_INSTANCES}"
    require(0 <= group.count <= _MOST_INSTANCES, (*place, "count"), why)
    require(kind := word(group, "kind"), (*place, "kind"), "no kind has this number")
    has_no_device = kind in ("KIND_CPU", "KIND_MODEL")
    require(not (group.gpus and has_no_device), (*place, "gpus"), f"{kind} takes no gpus")
    require(min(group.gpus, default=0) >= 0, (*place, "gpus"), "devices are counted from 0")


def _check_batch_tensors(config: Config) -> None:
    inputs = [tensor.name for tensor in config.input]
    outputs = [tensor.name for tensor in config.output]
    for side in ("batch_input", "batch_output"):
        for index, each in enumerate(getattr(config, side)):
            has_source = len(each.source_input) == 1 and each.source_input[0] in inputs
            require(has_source, (side, index, "source_input"), f"it must name one of {inputs}")
            require(each.target_name, (side, index, "target_name"), "it needs one")
            require(word(each, "kind"), (side, index, "kind"), "no kind has this number")
    for index, each in enumerate(config.batch_input):
        is_typed = word(each, "data_type") in ("TYPE_INT32", "TYPE_INT64", "TYPE_FP32")
        why = "it must be TYPE_INT32, TYPE_INT64 or TYPE_FP32"
        require(is_typed, ("batch_input", index, "data_type"), why)
    for index, each in enumerate(config.batch_output):
        is_known = set(each.target_name) <= set(outputs)
        require(is_known, ("batch_output", index, "target_name"), f"it must be among {outputs}")
