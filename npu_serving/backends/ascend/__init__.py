"""Runs `.om` files on Ascend cards. `build` finds or compiles them, and never touches a card."""

import logging
import platform
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from npu_serving.backends.ascend.detector import AscendDetector, OneImageDetector
from npu_serving.backends.ascend.instance import AscendInstance
from npu_serving.backends.ascend.split import SplitInstance
from npu_serving.backends.interface import Build, Instance, with_proof
from npu_serving.cann.toolkit import Toolkit, find_toolkit
from npu_serving.compiler import cache, om
from npu_serving.compiler.atc_options import log_precision
from npu_serving.compiler.gear_plans import has_ranges, wanted_shapes
from npu_serving.compiler.gears import format_shapes
from npu_serving.compiler.om_manifest import CompiledModel, from_facts
from npu_serving.compiler.proofs import stored
from npu_serving.core.batching import Objection, Unbatchable
from npu_serving.core.device import Device
from npu_serving.core.errors import bad_setup, unsupported
from npu_serving.core.spec import Format, ModelFiles, ModelSpec
from npu_serving.formats import paddle_model
from npu_serving.formats.boxes import has_counted_boxes
from npu_serving.formats.portable import read_portable

log = logging.getLogger(__name__)


__all__ = ["build"]


_COMPILER_OPTIONS = (
    "precision",
    "batch_gears",
    "shape_gears",
    "atc_options",
    "aipp_config",
    "keep_fp32",
)


def build(spec: ModelSpec, device: Device) -> Build:
    if spec.optional_inputs:
        name = spec.optional_inputs[0].name
        raise unsupported(f"input {name!r} is optional, which atc lacks")
    toolkit = find_toolkit()
    if toolkit is None:
        raise unsupported(
            "no CANN toolkit or nnrt was found; install one, or set ASCEND_HOME_PATH to its folder"
        )
    compiled = _supplied(spec) if spec.files.compiled else _from_source(spec, device, toolkit)

    def rebuild() -> Build:
        om.discard(spec, device, toolkit, compiled)
        return _build_of(spec, _from_source(spec, device, toolkit), toolkit)

    built = _build_of(spec, compiled, toolkit)
    return built if spec.files.format is Format.OM else replace(built, rebuild=rebuild)


def _from_source(spec: ModelSpec, device: Device, toolkit: Toolkit) -> CompiledModel:
    if not device.chip:
        raise unsupported(f"cannot tell which chip {device} is; run npu-serving doctor")
    compiled = om.compiled_for(spec, device, toolkit)
    asked = spec.options.precision
    log_precision(spec.name, asked, compiled.precision, compiled.judged_as, device.chip)
    assert spec.signature
    is_guessed = wanted_shapes(spec.signature, spec.options).unlisted_axes and compiled.example
    if is_guessed and not compiled.padding and not has_ranges(device.chip):
        log.warning(
            "an %s cannot take inputs of any size, so model %r runs on it only at a few sizes, "
            "such as %s; list the sizes that you send in --shape_gears",
            *(device.chip, spec.name, format_shapes(compiled.example or {})),
        )
    return compiled


def _supplied(spec: ModelSpec) -> CompiledModel:
    names = ", ".join(path.name for path in spec.files.compiled)
    log.info("model %r runs the supplied %s, in the precision it was compiled in", spec.name, names)
    if unused := [name for name in _COMPILER_OPTIONS if getattr(spec.options, name)]:
        log.warning("%s cannot change the supplied %s", ", ".join(unused), names)
    if spec.files.format is Format.OM and (manifest := read_portable(spec.files.graph)):
        return _portable(spec.files.graph.parent, manifest)
    files = tuple(path.absolute() for path in spec.files.compiled)
    if spec.files.format is Format.OM:
        reason = "a bare .om has no graph that could prove its rows independent"
        unbatchable = Unbatchable(Objection.NO_GRAPH, reason)
        # Only the user can tell that it is not in fp16, which is atc's default.
        rounded = () if spec.options.precision == "fp32" else None
        return CompiledModel(files, is_supplied=True, unbatchable=unbatchable, fp16_inputs=rounded)
    return CompiledModel(files, is_supplied=True, unbatchable=stored.why_not_batch(spec))


def _portable(folder: Path, manifest: dict[str, Any]) -> CompiledModel:
    for name, checksum in manifest["checksums"].items():
        path = folder / Path(name).name
        if not path.is_file() or cache.checksum(path) != checksum:
            raise bad_setup(f"{path} is missing or damaged; copy the whole folder again")
    compiled = replace(from_facts(folder, manifest["om"]), is_portable=True)
    if not compiled.loads_here:
        here = platform.machine()
        raise bad_setup(
            f"the files in {folder} hold code for an {compiled.host_cpu} host, and this one is "
            f"{here}; convert the model again with --host_cpu {here}"
        )
    return compiled


def _build_of(spec: ModelSpec, compiled: CompiledModel, toolkit: Toolkit) -> Build:
    open_instance: Callable[[Device], Instance] = partial(AscendInstance, spec, compiled)
    if compiled.cut:
        log.info("model %r is split: %s", spec.name, compiled.cut)
        open_instance = partial(SplitInstance, spec, compiled)
    elif paddle_model.is_detector(spec):
        open_instance = partial(OneImageDetector, open_instance)
    elif has_counted_boxes(spec):
        open_instance = partial(AscendDetector, open_instance)
    first, *others = compiled.all_files
    built = Build(
        open=open_instance,
        isolated=True,
        precision=compiled.precision,
        environment=toolkit.environment(),
        fingerprint=cache.digest(ModelFiles(Format.OM, first, tuple(others))),
        judged_as=compiled.judged_as,
        split=asdict(compiled.cut) if compiled.cut else None,
    )
    return with_proof(built, compiled.unbatchable)
