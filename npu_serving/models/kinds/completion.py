"""Fills in the inputs and outputs that a config leaves out, from the model's own tensors."""

from collections.abc import Sequence

import numpy as np

from npu_serving.core.datatypes import config_name_of
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import OPEN, lod_key
from npu_serving.formats.triton.schema import Config


def by_any_name(specs: Sequence[TensorSpec]) -> dict[str, TensorSpec]:
    """A config may use the graph's names or a prototxt's aliases. Offsets are `NAME.lod`."""
    known = {spec.name: spec for spec in specs} | {spec.public_name: spec for spec in specs}
    return known | {lod_key(name): _offsets(spec) for name, spec in known.items() if spec.has_lod}


def _offsets(spec: TensorSpec) -> TensorSpec:
    alias = lod_key(spec.public_name)
    return TensorSpec(lod_key(spec.name), np.dtype(np.int32), (OPEN,), alias=alias)


def supplied_by_server(config: Config) -> list[str]:
    """The model's inputs that no caller sends."""
    sequences = config.sequence_batching
    return [
        *(each.name for each in sequences.control_input),
        *(each.input_name for each in sequences.state),
        *(name for each in config.batch_input for name in each.target_name),
    ]


def can_batch(config: Config, graph: Signature) -> bool:
    """Every tensor has an open first axis, and the config does not count it among its dims."""
    for listed, specs in ((config.input, graph.inputs), (config.output, graph.outputs)):
        if any(spec.has_lod or (spec.shape or ())[:1] != (OPEN,) for spec in specs):
            return False
        known = by_any_name(specs)
        for tensor in listed:
            dims = tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims
            if tensor.name in known and len(dims) == len(known[tensor.name].shape or ()):
                return False
    return bool(graph.inputs)


def complete_tensors(config: Config, graph: Signature) -> None:
    inputs, outputs = by_any_name(graph.inputs), by_any_name(graph.outputs)
    states = [each.output_name for each in config.sequence_batching.state]
    _add_missing(config.input, inputs, supplied_by_server(config))
    if not config.output:
        _add_missing(config.output, outputs, states)
    for tensor in config.input:
        if spec := inputs.get(tensor.name):
            _fill(config, tensor, spec, config_name_of(spec.dtype))
    for tensor in config.output:
        if spec := outputs.get(tensor.name):
            _fill(config, tensor, spec, config_name_of(spec.public_dtype))


def _add_missing(listed: Config, known: dict[str, TensorSpec], others: list[str]) -> None:
    names = [*(tensor.name for tensor in listed), *others]
    have = {known[name].name for name in names if name in known}
    for spec in {spec.name: spec for spec in known.values()}.values():
        if spec.name not in have:
            listed.add(name=spec.public_name)


def _fill(config: Config, tensor: Config, spec: TensorSpec, type_name: str) -> None:
    if not tensor.data_type:
        types = tensor.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_name
        tensor.data_type = types[type_name].number
    if not tensor.dims:
        shape = (OPEN, *spec.declared_shape) if spec.shape is None else spec.shape
        dims = shape[1:] if config.max_batch_size else shape
        tensor.dims.extend(dims or [1])
        if not dims and spec.shape is not None:
            tensor.reshape.SetInParent()
