"""What a config's scheduler must satisfy. Each check raises Mistake."""

from npu_serving.formats.triton.reading import ConfigError, Place
from npu_serving.formats.triton.schema import Config, word

FALSE_TRUE_FIELDS = {
    "int32_false_true": "int32",
    "fp32_false_true": "float32",
    "bool_false_true": "bool",
}
_ID_TYPES = ("TYPE_UINT64", "TYPE_INT64", "TYPE_UINT32", "TYPE_INT32", "TYPE_STRING")


def require(holds: object, place: Place, why: str) -> None:
    if not holds:
        raise ConfigError(place, why)


def check_scheduler(config: Config) -> None:
    if config.HasField("dynamic_batching"):
        _check_preferred(("dynamic_batching",), config.dynamic_batching, config.max_batch_size)
        _check_priorities(config.dynamic_batching)
    if config.HasField("sequence_batching"):
        _check_sequences(config.sequence_batching, config.max_batch_size)


def _check_preferred(place: Place, batching: Config, most: int) -> None:
    fits = all(1 <= size <= most for size in batching.preferred_batch_size)
    why = f"each must be from 1 to max_batch_size, which is {most}"
    require(fits, (*place, "preferred_batch_size"), why)


def _check_priorities(batching: Config) -> None:
    levels, here = batching.priority_levels, "dynamic_batching"
    if levels:
        why = f"it must be from 1 to priority_levels, which is {levels}"
        require(
            1 <= batching.default_priority_level <= levels, (here, "default_priority_level"), why
        )
        fits = all(1 <= level <= levels for level in batching.priority_queue_policy)
        require(fits, (here, "priority_queue_policy"), why)
    if batching.preserve_ordering:
        policies = [batching.default_queue_policy, *batching.priority_queue_policy.values()]
        delays = any(word(each, "timeout_action") == "DELAY" for each in policies)
        why = "order cannot be kept with several priority levels, or with timeout_action DELAY"
        require(levels <= 1 and not delays, (here, "preserve_ordering"), why)


def _check_sequences(batching: Config, most: int) -> None:
    here = "sequence_batching"
    why = "it is not supported; a decoupled model can send each step as a reply"
    require(not batching.iterative_sequence, (here, "iterative_sequence"), why)
    _check_preferred((here, "oldest"), batching.oldest, most)
    place: Place = (here, "oldest", "max_candidate_sequences")
    require(batching.oldest.max_candidate_sequences >= 0, place, "it must be 1 or more")
    place = (here, "direct", "minimum_slot_utilization")
    require(0 <= batching.direct.minimum_slot_utilization <= 1, place, "it must be from 0 to 1")
    kinds: list[int] = []
    for index, each in enumerate(batching.control_input):
        place = (here, "control_input", index)
        require(each.name and len(each.control) == 1, place, "it needs a name and one control")
        require(each.control[0].kind not in kinds, place, "an earlier one has the same kind")
        kinds.append(each.control[0].kind)
        _check_control((*place, "control"), each.control[0])
    for index, state in enumerate(batching.state):
        _check_state((here, "state", index), state)


def _check_control(place: Place, control: Config) -> None:
    require(word(control, "kind"), place, "no kind has this number")
    lengths = [len(values) for name in FALSE_TRUE_FIELDS if (values := getattr(control, name))]
    if word(control, "kind") == "CONTROL_SEQUENCE_CORRID":
        is_typed = word(control, "data_type") in _ID_TYPES and not lengths
        require(is_typed, place, f"it takes only a data_type, one of {', '.join(_ID_TYPES)}")
    else:
        require(lengths == [2], place, f"it needs two values in one of {list(FALSE_TRUE_FIELDS)}")


def _check_state(place: Place, state: Config) -> None:
    is_typed = state.data_type and word(state, "data_type")
    is_whole = state.input_name and state.output_name and is_typed and state.dims
    require(is_whole, place, "it needs input_name, output_name, data_type and dims")
    require(
        all(size > 0 or size == -1 for size in state.dims), (*place, "dims"), "a size is under 1"
    )
    place = (*place, "initial_state")
    require(len(state.initial_state) <= 1, place, "a state has at most one")
    for first in state.initial_state:
        require(first.data_type == state.data_type, place, "it must have its state's data_type")
        fits = len(first.dims) == len(state.dims) and all(
            size >= 0 and allowed in (-1, size)
            for size, allowed in zip(first.dims, state.dims, strict=True)
        )
        require(fits, place, f"it needs fixed dims that fit {list(state.dims)}")
        require(first.WhichOneof("choice"), place, "it needs zero_data or a data_file")
