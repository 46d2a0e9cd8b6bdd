"""Builds a language model's plan from its folder and config in a repository."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from npu_serving.core import values
from npu_serving.core.errors import bad_setup
from npu_serving.formats.triton.reading import ConfigError
from npu_serving.generation.checkpoint.files import fetch
from npu_serving.generation.options import LanguagePlan
from npu_serving.models.kinds import groups
from npu_serving.models.kinds.load_context import LoadContext

_READERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(
        ["tensor_model_parallel_size", "pipeline_model_parallel_size"], values.whole(1, 1024)
    ),
    "max_context": values.whole(2),
    "max_streams": values.whole(1, 1024),
    "system_template": values.escaped,
    "dialogue_template": values.escaped,
    "precision": values.one_of("fp32", "fp16", "int8"),
    "tokenizer_name_or_path": str,
    "model": str,
}


def language_plan(order: LoadContext) -> LanguagePlan:
    if order.files.parent != order.folder:
        raise bad_setup("an encrypted language model is not supported")
    own: dict[str, Any] = {}
    for name, text in order.parameters.items():
        try:
            if name in _READERS:
                own[name] = _READERS[name](text)
            else:
                order.idle[f"parameter {name}"] = "a language model does not read it"
        except ArgumentTypeError as error:
            raise ConfigError(("parameters",), f"{name}: {error}") from None
    for field in ("dynamic_batching", "sequence_batching", "model_warmup", "input", "output"):
        if any(each.name == field for each, _ in order.config.ListFields()):
            order.idle[field] = "a language model has its own"
    defaults, path = order.defaults, _named(order, own.pop("model", "."))
    if "tokenizer_name_or_path" in own:
        own["tokenizer_name_or_path"] = str(_named(order, own["tokenizer_name_or_path"], False))
    adapters = {
        each.parent.name: str(each.parent)
        for each in sorted(order.files.glob("adapters/*/adapter_config.json"))
    }
    options = replace(defaults.options, precision=own.pop("precision", defaults.options.precision))
    language = replace(defaults.language, lora=adapters, **own)
    placement = defaults.placement
    if order.config.instance_group:
        groups.complete_groups(order)
        placement = groups.placements(order)[0]
        if any(group.count > 1 for group in order.config.instance_group):
            order.idle["instance_group.count"] = "one copy batches all requests"
    return LanguagePlan(
        order.name, path, language, options, placement, defaults.queue, order.make_room
    )


def _named(order: LoadContext, name: str, with_weights: bool = True) -> Path:
    """A path from the version's folder, or else a hub name."""
    return order.files / name if (order.files / name).exists() else fetch(name, with_weights)
