"""Completes a config from its model's graph, and then checks it against every rule."""

from argparse import ArgumentTypeError

from npu_serving.core import values
from npu_serving.core.spec import Signature
from npu_serving.formats.triton.reading import ConfigError
from npu_serving.formats.triton.rules import check_whole
from npu_serving.models.kinds.completion import can_batch, complete_tensors
from npu_serving.models.kinds.load_context import LoadContext
from npu_serving.models.kinds.tensor_mapping import check_mapping

_TRITON_DEFAULT_BATCH_SIZE = 4


def complete_and_check(context: LoadContext, graph: Signature) -> None:
    """Raises ConfigError."""
    config = context.config
    if context.defaults.completes_configs:
        if not config.max_batch_size and can_batch(config, graph):
            config.max_batch_size = _default_batch_size(context)
        complete_tensors(config, graph)
    _check_names(context, graph)
    check_whole(config)
    check_mapping(config, graph)


def _check_names(context: LoadContext, graph: Signature) -> None:
    """A misspelt name would otherwise show as a missing type."""
    for side, specs in (("input", graph.inputs), ("output", graph.outputs)):
        names = [name for spec in specs for name in (spec.name, spec.public_name)]
        for index, tensor in enumerate(getattr(context.config, side)):
            if not tensor.data_type and tensor.name not in names:
                raise ConfigError((side, index, "name"), f"the model has no {tensor.name!r}")


def _default_batch_size(context: LoadContext) -> int:
    is_paddle = context.config.backend == "paddle"
    usual = context.defaults.options.max_batch_size if is_paddle else _TRITON_DEFAULT_BATCH_SIZE
    given = context.parameters.get("default-max-batch-size", str(usual))
    try:
        return values.whole(0, 1 << 20)(given)
    except ArgumentTypeError as error:
        raise ConfigError(("max_batch_size",), f"default-max-batch-size: {error}") from None
