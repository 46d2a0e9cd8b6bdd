"""Checks that an ensemble fits its members. Each check raises ConfigError."""

from collections.abc import Sequence
from dataclasses import dataclass

from npu_serving.core.datatypes import config_name_of
from npu_serving.core.errors import ServingError
from npu_serving.core.spec import TensorSpec
from npu_serving.formats.triton.reading import ConfigError, FieldPath
from npu_serving.formats.triton.rules import require
from npu_serving.formats.triton.schema import Config
from npu_serving.models.contract import Contract, fits, models_spec
from npu_serving.scheduling.graph import in_order

STEPS = ("ensemble_scheduling", "step")


@dataclass(frozen=True)
class _Use:
    spec: TensorSpec
    batches: bool
    by: str


def check_ensemble(config: Config, members: Sequence[Contract]) -> list[int]:
    """The steps' indexes, each after those that feed it."""
    for field in ("instance_group", "optimization", "model_warmup"):
        is_set = any(each.name == field for each, _ in config.ListFields())
        require(not is_set, (field,), "an ensemble has none; set it on the members")
    steps, batches = config.ensemble_scheduling.step, config.max_batch_size > 0
    require(steps, STEPS, "an ensemble needs one")
    made = {
        each.name: _Use(models_spec(config, each), batches, "the ensemble") for each in config.input
    }
    maker: dict[str, int] = {}
    for index, (step, member) in enumerate(zip(steps, members, strict=True)):
        _check_step((*STEPS, index), step, member, config.max_batch_size)
        for own, name in step.output_map.items():
            require(name not in made, (*STEPS, index, "output_map"), f"{name!r} is produced twice")
            made[name], maker[name] = _use(member, member.outputs[own]), index
    for index, (step, member) in enumerate(zip(steps, members, strict=True)):
        for own, name in step.input_map.items():
            _check_flow((*STEPS, index, "input_map"), name, made, _use(member, member.inputs[own]))
    used = {name for step in steps for name in step.input_map.values()}
    for index, each in enumerate(config.input):
        require(each.name in used, ("input", index), f"no step uses {each.name!r}")
    for index, each in enumerate(config.output):
        use = _Use(models_spec(config, each), batches, "the ensemble")
        _check_flow(("output", index), each.name, made, use)
    return _ordered(steps, maker)


def _use(member: Contract, spec: TensorSpec) -> _Use:
    return _Use(spec, member.max_rows > 0, f"model {member.name!r}")


def _check_step(place: FieldPath, step: Config, member: Contract, rows: int) -> None:
    for field, known in (("input_map", member.inputs), ("output_map", member.outputs)):
        for own in getattr(step, field):
            why = f"each key is one of model {member.name!r}'s own {list(known)}, not {own!r}"
            require(own in known, (*place, field), why)
    for name, spec in member.inputs.items():
        why = f"nothing is mapped to input {name!r} of model {member.name!r}"
        require(spec.optional or name in step.input_map, (*place, "input_map"), why)
    for field in ("input_map", "output_map"):
        require(getattr(step, field), (*place, field), "a step needs one")
    why = f"it is {rows}, but model {member.name!r} takes batches of at most {member.max_rows}"
    require(not 0 < member.max_rows < rows, ("max_batch_size",), why)


def _check_flow(place: FieldPath, name: str, made: dict[str, _Use], use: _Use) -> None:
    require(name in made, place, f"no input or step produces {name!r}")
    source, given, taken = made[name], made[name].spec.shape or (), use.spec.shape or ()
    is_same = fits(given, taken) or (
        source.batches != use.batches and fits(given[source.batches :], taken[use.batches :])
    )
    if source.spec.dtype != use.spec.dtype or not is_same:
        raise ConfigError(
            place,
            f"{name!r} is {config_name_of(source.spec.dtype)} {list(given)} from {source.by}, "
            f"but {config_name_of(use.spec.dtype)} {list(taken)} for {use.by}",
        )


def _ordered(steps: Sequence[Config], maker: dict[str, int]) -> list[int]:
    names = [f"{index} ({step.model_name})" for index, step in enumerate(steps)]
    follows = {
        label: [names[maker[name]] for name in step.input_map.values() if name in maker]
        for label, step in zip(names, steps, strict=True)
    }
    try:
        return [names.index(label) for label in in_order(follows, "steps")]
    except ServingError as error:
        raise ConfigError(STEPS, error.message) from None
