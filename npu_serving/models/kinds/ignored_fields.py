"""Lists the config fields that are accepted but have no effect, so that each gets a warning."""

from collections.abc import Iterator

from npu_serving.formats.triton.schema import Config

_TENSORRT = "it is for TensorRT plans"
_PINNED_FIELDS = ("input_pinned_memory", "output_pinned_memory")
_WHY_IGNORED = {
    "runtime": "each backend has one",
    "cc_model_filenames": "it is for CUDA compute capabilities",
    "model_operations": "libraries of custom operators are not loaded",
    "model_metrics": "the buckets are fixed",
    "input.is_shape_tensor": _TENSORRT,
    "input.is_non_linear_format_io": _TENSORRT,
    "output.is_shape_tensor": _TENSORRT,
    "output.is_non_linear_format_io": _TENSORRT,
    "instance_group.rate_limiter": "there is no rate limiter",
    "instance_group.secondary_devices": _TENSORRT,
    "instance_group.profile": _TENSORRT,
    "instance_group.passive": "such a group is not loaded",
    "instance_group.host_policy": "there are no host policies",
    "optimization.priority": "it is for CUDA streams",
    "optimization.cuda": "CUDA graphs are not captured",
    "optimization.gather_kernel_buffer_threshold": "batches are joined on the host",
    "optimization.eager_batching": _TENSORRT,
    "sequence_batching.state.use_same_buffer_for_input_output": "state is kept on the host",
    "sequence_batching.state.use_growable_memory": "state is kept on the host",
    "ensemble_scheduling.step.model_namespace": "there are no namespaces",
}


def ignored_fields(config: Config) -> dict[str, str]:
    ignored = {name: _WHY_IGNORED[name] for name in _set_fields(config, "") if name in _WHY_IGNORED}
    for name in filter(config.optimization.HasField, _PINNED_FIELDS):
        if not getattr(config.optimization, name).enable:
            ignored[f"optimization.{name}"] = "--pinned-memory-pool-byte-size decides"
    return ignored


def show_pinned_memory(config: Config) -> None:
    """Triton's `/config` always has these fields, so its clients may read them."""
    for name in () if config.HasField("ensemble_scheduling") else _PINNED_FIELDS:
        if not config.optimization.HasField(name):
            getattr(config.optimization, name).enable = True


def _set_fields(message: Config, prefix: str) -> Iterator[str]:
    for field, value in message.ListFields():
        yield prefix + field.name
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from _set_fields(each, f"{prefix}{field.name}.")
