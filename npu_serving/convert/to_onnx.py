"""Any model with a graph, as ONNX that is known to load. The work is done once, in a child."""

import json
import logging
import pickle
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import npu_serving
from npu_serving.convert import cache, converters, detectors
from npu_serving.core.children import Finished, python_module, run_child
from npu_serving.core.errors import Cause, ServingError, one_line
from npu_serving.core.progress import working
from npu_serving.core.shortages import check_room
from npu_serving.core.spec import Format, ModelSpec, Signature

log = logging.getLogger(__name__)

MODEL_FILE = "model.onnx"
REPORT_FILE = "report.json"
SCRATCH_FOLDER = "scratch"
JOB_FILE = f"{SCRATCH_FOLDER}/job.pickle"

_RECIPE = 1
"""Raise it when the child would make something else of the same model."""
_DETECTOR_RECIPE = 2
"""Recipe 1 has paddle2onnx's own NMS, which takes one image and can differ from Paddle's."""
_REASON_FILE = "reason.txt"
_TIMEOUT_SECONDS = 1800
_OWN_FAULTS = {-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGFPE, 255}
"""How a library ends the child, as opposed to its being ended from outside."""


@dataclass(frozen=True)
class OnnxModel:
    path: Path
    opset: int
    operators: frozenset[str]
    proofs: dict[str, Any] | None
    """For `proofs.stored`. None in an entry of the first release."""


class _Refused(Exception):
    """This model does not convert, and would not on another try."""


def to_onnx(spec: ModelSpec) -> OnnxModel:
    """Raises Cause.UNSUPPORTED, with the reason, for a model that has no faithful ONNX form."""
    if spec.files.format is Format.OM or spec.signature is None:
        raise _unsupported(spec, "is an .om, which runs only on an Ascend card")
    is_detector = detectors.is_detector(spec)
    if not is_detector:
        _refuse_offsets(spec, spec.signature)
    # No tool's version is in this key, so that a host without the tools finds the entry.
    key = {
        "model": cache.digest(spec.files),
        "recipe": _DETECTOR_RECIPE if is_detector else _RECIPE,
    }
    folder = cache.find(spec.options.cache_dir, "onnx", key) or _convert_once(spec, key)
    report = json.loads((folder / REPORT_FILE).read_bytes())
    return OnnxModel(
        folder / MODEL_FILE if (folder / MODEL_FILE).exists() else spec.files.graph,
        report["opset"],
        frozenset(report["operators"]),
        report.get("proofs"),
    )


def _refuse_offsets(spec: ModelSpec, signature: Signature) -> None:
    for tensor in (*signature.inputs, *signature.outputs):
        if tensor.has_lod:
            reason = f"has sequence offsets (LoD) on {tensor.public_name!r}, which ONNX lacks"
            if tensor not in signature.inputs:
                reason += "; if no client reads them, set is_lod_tensor: false in its prototxt"
            raise _unsupported(spec, reason)


def _convert_once(spec: ModelSpec, key: cache.Key) -> Path:
    cache_dir = spec.options.cache_dir
    try:
        extension = None if spec.files.format is Format.ONNX else converters.extension_for(spec)
    except ServingError:
        if earlier := cache.find(cache_dir, "onnx", {**key, "recipe": _RECIPE}):
            return earlier
        raise
    attempt = {**key, "tools": converters.tool_versions(), "server": npu_serving.__version__}
    if remembered := cache.find(cache_dir, "refusals", attempt):
        reason = json.loads((remembered / _REASON_FILE).read_bytes())
        raise _unsupported(spec, f"{reason} (remembered; delete {remembered} to try again)")
    try:
        return cache.cached(cache_dir, "onnx", key, lambda to: _convert(spec, extension, key, to))
    except _Refused as refusal:
        reason = str(refusal)
    cache.note(cache_dir, "refusals", attempt, _REASON_FILE, reason)
    raise _unsupported(spec, reason)


def _convert(spec: ModelSpec, extension: Path | None, key: cache.Key, folder: Path) -> None:
    (folder / SCRATCH_FOLDER).mkdir()
    (folder / JOB_FILE).write_bytes(pickle.dumps((spec, extension)))
    with working(f"converting {spec.name} to ONNX" if extension else f"checking {spec.name}"):
        child = run_child(
            python_module("npu_serving.convert.onnx_child", str(folder)),
            timeout=_TIMEOUT_SECONDS,
            env={
                "ORT_DISABLE_TELEMETRY": "1",
                "FLAGS_enable_pir_api": "1",
                **converters.NO_PLUGINS,
            },
        )
    if child.status or _is_refusal(folder):  # A full disk must not be remembered as a refusal.
        check_room(folder, child.stdout + child.stderr)
    shutil.rmtree(folder / SCRATCH_FOLDER)
    if cache.digest(spec.files) != key["model"]:
        raise ServingError(Cause.BAD_SETUP, f"{spec.files.graph} changed as it was read; try again")
    report = _read_report(spec, folder, child)
    if "refusal" in report:
        raise _Refused(report["refusal"])
    if report["unchecked"]:
        log.info("the ONNX form of %s was not compared: %s", spec.name, report["unchecked"])


def _is_refusal(folder: Path) -> bool:
    report = folder / REPORT_FILE
    return not report.exists() or "refusal" in json.loads(report.read_bytes())


def _read_report(spec: ModelSpec, folder: Path, child: Finished) -> Any:
    ended_by_itself = not child.timed_out and child.status in {0, *_OWN_FAULTS}
    if ended_by_itself and (folder / REPORT_FILE).exists():
        return json.loads((folder / REPORT_FILE).read_bytes())
    reason = _complaint(spec, child)
    # A crash with no word on the model may be the host's fault, such as a broken library.
    is_the_models = ended_by_itself and converters.blames_the_model(child.stdout + child.stderr)
    raise _Refused(reason) if is_the_models else _unsupported(spec, reason)


def _complaint(spec: ModelSpec, child: Finished) -> str:
    output = child.stdout + child.stderr
    ending = f"{child.ending}: {one_line(converters.last_words(output), 300)}"
    if spec.files.format is Format.ONNX:
        return f"does not load in ONNX Runtime, which {ending}"
    if operators := converters.operators_refused(output):
        ending = f"cannot take its operators {', '.join(operators)}"
    elif "unsupported operators" in output:
        ending = f"cannot take some of its operators ({converters.operators_of(spec)})"
    return f"does not convert to ONNX: the converter {ending}"


def _unsupported(spec: ModelSpec, reason: str) -> ServingError:
    return ServingError(Cause.UNSUPPORTED, f"model {spec.name!r} {reason}")
