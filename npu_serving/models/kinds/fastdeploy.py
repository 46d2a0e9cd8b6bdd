"""Reads the accelerators of a config for FastDeploy 1, Paddle's own build of Triton.

Their names and parameters are those of its `serving/src/fastdeploy_runtime.cc`.
"""

from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import TypeVar

from npu_serving.core import values
from npu_serving.core.spec import Signature
from npu_serving.core.tensors import OPEN, Shape, Shapes
from npu_serving.formats.triton.reading import ConfigError
from npu_serving.formats.triton.schema import Config, enum_name
from npu_serving.models.contract import fits
from npu_serving.models.kinds.completion import by_any_name
from npu_serving.models.kinds.load_context import LoadContext
from npu_serving.models.kinds.tensor_mapping import inputs_of

_T = TypeVar("_T")

_PLACE = ("optimization", "execution_accelerators")
_CPU_ENGINES = ("paddle", "onnxruntime", "openvino", "paddle_xpu")
_GPU_ENGINES = ("paddle", "onnxruntime", "tensorrt")
_PROFILE = ("min_shape", "opt_shape", "max_shape")
# `pd_fp16` does nothing in FastDeploy either.
_PRECISIONS = {"trt_fp32": "fp32", "trt_fp16": "fp16", "ort_fp16": "fp16"}
_ENCRYPTED = (
    "FastDeploy's encrypted files cannot be read here. Encrypt the plain model with "
    "`npu-serving encrypt`, and remove encryption_key"
)


def xpu_device(config: Config) -> int | None:
    """The Kunlun card that a model runs on, though its instance groups say KIND_CPU."""
    for each in config.optimization.execution_accelerators.cpu_execution_accelerator:
        if (config.backend, each.name) == ("fastdeploy", "paddle_xpu"):
            return _read(values.whole(0), "kunlunxin_id", each.parameters.get("kunlunxin_id", "0"))
    return None


def engine_options(context: LoadContext, graph: Signature | None) -> dict[str, object]:
    """The changes to `EngineOptions`. What has no effect goes to `context.ignored`."""
    config, changes = context.config, dict[str, object]()
    kinds = {enum_name(group, "kind") for group in config.instance_group}
    accelerators, profile = config.optimization.execution_accelerators, dict[str, Shapes]()
    for each in accelerators.gpu_execution_accelerator:
        if each.name in _PROFILE and "KIND_NPU" in kinds:
            profile[each.name] = {n: _read(_sizes, n, text) for n, text in each.parameters.items()}
        elif each.name in _PROFILE and "KIND_GPU" in kinds:
            context.ignored[each.name] = "a GPU takes the shapes that come"
        elif each.name in _GPU_ENGINES and kinds & {"KIND_GPU", "KIND_NPU"}:
            changes |= _from_engine(context, each, is_for_gpu=True)
        elif each.name != "atc" or "KIND_NPU" not in kinds:
            _check_is_plain(each)
            context.ignored[f"the accelerator {each.name}"] = "the model's devices do not have it"
    for each in accelerators.cpu_execution_accelerator:
        if each.name not in ("", *_CPU_ENGINES):
            raise ConfigError(_PLACE, f"{each.name!r} is none of {', '.join(_CPU_ENGINES)}")
        changes |= _from_engine(context, each, is_for_gpu=False)
    return changes | (_from_profile(config, graph, profile) if graph else {})


def _from_engine(context: LoadContext, engine: Config, is_for_gpu: bool) -> dict[str, object]:
    """The engine itself is ours to choose, so that the model can move between devices."""
    _check_is_plain(engine)
    changes: dict[str, object] = {"use_trt": True} if engine.name == "tensorrt" else {}
    for name, text in sorted(engine.parameters.items()):
        if name == "cpu_threads":
            # OpenVINO's number is for all the instances together.
            sharers = sum(group.count for group in context.config.instance_group)
            if (threads := _read(values.whole(-1, 1024), name, text)) > 0:
                changes["threads"] = max(
                    threads // (sharers if engine.name == "openvino" else 1), 1
                )
        elif is_for_gpu and name == "precision" and text.lower() in _PRECISIONS:
            changes["precision"] = _PRECISIONS[text.lower()]
        elif is_for_gpu and name == "workspace_size":
            changes["trt_workspace_size"] = _read(values.whole(1), name, text)
        elif is_for_gpu and name in ("use_paddle", "use_paddle_trt"):
            changes["use_trt"] = _read(values.truth, name, text) or bool(changes.get("use_trt"))
        elif name != "kunlunxin_id":
            context.ignored[f"{engine.name}'s {name}"] = "nothing here takes it"
    return changes


def _check_is_plain(accelerator: Config) -> None:
    if accelerator.parameters.get("encryption_key"):
        raise ConfigError(_PLACE, _ENCRYPTED)


def _from_profile(
    config: Config, graph: Signature, profile: dict[str, Shapes]
) -> dict[str, object]:
    """TensorRT's least, usual and largest shapes become the sizes to compile for a card."""
    gears = {name: _gear(config, graph, name, shapes) for name, shapes in profile.items()}
    whole = [gear for gear in gears.values() if not any(OPEN in s[1:] for s in gear.values())]
    distinct = tuple(gear for at, gear in enumerate(whole) if gear not in whole[:at])
    is_one_size = len(whole) == len(_PROFILE) and len(distinct) == 1
    changes: dict[str, object] = {"shape_gears" if is_one_size else "likely_shapes": distinct}
    if not config.max_batch_size and (largest := profile.get("max_shape")):
        changes["max_batch_size"] = max(shape[0] for shape in largest.values())
    return changes


def _gear(config: Config, graph: Signature, source: str, given: Shapes) -> Shapes:
    """An input that is not given has the config's shape. The batch axis is the graph's."""
    known, gear = by_any_name(graph.inputs), {}
    for _, spec in inputs_of(config):
        shape, own = given.get(spec.name, spec.shape or ()), known.get(spec.name)
        if own and own.shape:
            if not fits(own.shape[1:], shape[1:]):
                why = f"{source} gives {spec.name!r} {list(shape)}; the model has {list(own.shape)}"
                raise ConfigError(_PLACE, why)
            gear[own.name] = (own.shape[0], *map(max, own.shape[1:], shape[1:]))
    return gear


def _sizes(text: str) -> Shape:
    return tuple(map(values.whole(1), text.split() or [text]))


def _read(read: Callable[[str], _T], name: str, text: str) -> _T:
    try:
        return read(text)
    except ArgumentTypeError as error:
        raise ConfigError(_PLACE, f"{name}: {error}") from None
