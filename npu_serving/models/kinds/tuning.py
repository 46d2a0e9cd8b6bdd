"""Maps a config's `optimization` and `parameters` to engine options."""

import shlex
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from npu_serving.core import values
from npu_serving.core.spec import EngineOptions, Signature
from npu_serving.core.tensors import OPEN, Shapes
from npu_serving.formats.triton.reading import ConfigError, FieldPath
from npu_serving.formats.triton.schema import Config, enum_name
from npu_serving.models.kinds import fastdeploy
from npu_serving.models.kinds.completion import by_any_name
from npu_serving.models.kinds.load_context import LoadContext, check_is_inside
from npu_serving.models.kinds.tensor_mapping import inputs_of

_GRAPH_LEVELS = {-1: "basic", 0: "all", 1: "extended", 2: "none"}
_PRECISION = values.one_of("fp32", "fp16", "bf16", "int8")
_Readers = dict[str, tuple[str, Callable[[str], object]]]
_PARAMETERS: _Readers = {
    "precision": ("precision", _PRECISION),
    "batch_gears": ("batch_gears", values.sizes),
    "shape_gears": ("shape_gears", lambda text: tuple(map(values.shapes, text.split()))),
    "atc_options": ("atc_options", lambda text: tuple(shlex.split(text))),
    "keep_fp32": ("keep_fp32", lambda text: tuple(shlex.split(text))),
    "accuracy_guard": ("accuracy_guard", values.one_of("enforce", "warn", "off")),
    "accuracy_tolerance": ("accuracy_tolerance", values.share),
    "npu_memory_mb": ("npu_memory_mb", values.whole(1)),
    "intra_op_thread_count": ("threads", values.whole(0, 1024)),
    "INTRA_OP_THREAD_COUNT": ("threads", values.whole(0, 1024)),
    "INFERENCE_NUM_THREADS": ("threads", values.whole(0, 1024)),
}
_TENSORRT: _Readers = {
    "precision_mode": ("precision", _PRECISION),
    "max_workspace_size_bytes": ("trt_workspace_size", values.whole(1)),
    "trt_max_workspace_size": ("trt_workspace_size", values.whole(1)),
    "trt_min_subgraph_size": ("min_subgraph_size", values.whole(1)),
}
_GE_OPTIONS = {
    "ge.exec.precision_mode": "precision_mode",
    "ge.exec.precision_mode_v2": "precision_mode_v2",
    "ge.aicoreNum": "aicore_num",
}
_READ_ELSEWHERE = ("default-max-batch-size", "device_ids", "static_model", "aipp_config")


def tuned(context: LoadContext, graph: Signature | None, reads_parameters: bool) -> EngineOptions:
    """`reads_parameters` says that the backend itself may know further ones."""
    config, base, parameters = context.config, context.defaults.options, context.parameters
    changes: dict[str, Any] = {"max_batch_size": config.max_batch_size or _most_rows(config)}
    changes |= {"keep_fp32": (), "accuracy_inputs": None}
    changes["threads"] = max(base.threads // _cpu_instances(config), 1)
    if graph and (gear := _shapes_from_dims(config, graph)):
        changes["shape_gears"] = (gear,)
    changes |= _from_graph_level(context)
    if config.backend == "fastdeploy":
        changes |= fastdeploy.engine_options(context, graph)
    else:
        changes |= _from_accelerators(context)
    for name, text in parameters.items():
        if name in _PARAMETERS:
            changes |= _read(("parameters",), _PARAMETERS, name, text)
        elif name not in (*_READ_ELSEWHERE, *_GE_OPTIONS) and not reads_parameters:
            context.ignored[f"parameter {name}"] = "no engine here reads it"
    if file := parameters.get("aipp_config"):
        check_is_inside(("parameters",), file)
        changes["aipp_config"] = context.folder / file
    if parameters.get("static_model") == "1":
        changes |= {"batch_gears": (1,), "max_batch_size": 1}
    own = (*changes.get("atc_options", ()), *_for_atc(context))
    changes["atc_options"] = (*base.atc_options, *own)
    return replace(base, **changes)


def _read(place: FieldPath, readers: _Readers, name: str, text: str) -> dict[str, object]:
    option, read = readers[name]
    try:
        return {option: value} if (value := read(text)) else {}
    except (ArgumentTypeError, ValueError) as error:
        raise ConfigError(place, f"{name}: {error}") from None


def _cpu_instances(config: Config) -> int:
    on_cpu = [each for each in config.instance_group if enum_name(each, "kind") == "KIND_CPU"]
    return sum(group.count for group in on_cpu) or 1


def _most_rows(config: Config) -> int:
    """With no batch axis declared, the first is still the one that a card's gears vary."""
    sizes = [tensor.dims[0] for tensor in config.input if tensor.dims]
    return max(sizes) if sizes and OPEN not in sizes else EngineOptions.max_batch_size


def _shapes_from_dims(config: Config, graph: Signature) -> Shapes:
    """Where the config fixes axes that the graph leaves open, only those sizes are compiled."""
    known, shapes, narrows = by_any_name(graph.inputs), {}, False
    for _, spec in inputs_of(config):
        own = known.get(spec.name)
        if not (own and own.shape and spec.shape) or OPEN in spec.shape[1:]:
            return {}
        shapes[own.name] = (own.shape[0], *spec.shape[1:])
        narrows |= OPEN in own.shape[1:]
    return shapes if narrows else {}


def _from_graph_level(context: LoadContext) -> dict[str, object]:
    config = context.config
    if not config.optimization.HasField("graph"):
        return {}
    is_on_cards = all(enum_name(group, "kind") == "KIND_NPU" for group in config.instance_group)
    if is_on_cards or config.backend not in ("onnxruntime", "paddle", "fastdeploy"):
        context.ignored["optimization.graph"] = "it is ONNX Runtime's"
    return {"graph_level": _GRAPH_LEVELS.get(config.optimization.graph.level, "all")}


def _from_accelerators(context: LoadContext) -> dict[str, object]:
    optimization, changes = context.config.optimization, dict[str, object]()
    kinds = {enum_name(group, "kind") for group in context.config.instance_group}
    place = ("optimization", "execution_accelerators")
    accelerators = optimization.execution_accelerators
    for each in (*accelerators.gpu_execution_accelerator, *accelerators.cpu_execution_accelerator):
        if each.name == "tensorrt" and kinds & {"KIND_GPU", "KIND_NPU"}:
            changes["use_trt"] = True
            for name, text in each.parameters.items():
                if name in _TENSORRT:
                    changes |= _read(place, _TENSORRT, name, text)
                if name not in _TENSORRT or (name != "precision_mode" and "KIND_GPU" not in kinds):
                    context.ignored[f"tensorrt's {name}"] = "nothing here takes it"
        elif each.name != "atc" or "KIND_NPU" not in kinds:
            context.ignored[f"the accelerator {each.name}"] = "the model's devices do not have it"
    return changes


def _for_atc(context: LoadContext) -> Iterator[str]:
    for each in context.config.optimization.execution_accelerators.gpu_execution_accelerator:
        if each.name == "atc":
            yield from (f"--{name}={value}" for name, value in sorted(each.parameters.items()))
    for name, value in context.parameters.items():
        if name in _GE_OPTIONS:
            yield f"--{_GE_OPTIONS[name]}={value}"
