"""Compiling on a host with no card, into a folder that a host with no compiler serves."""

import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from npu_serving.cann.toolkit import find_toolkit
from npu_serving.compiler import accuracy, cache, detectors, om
from npu_serving.compiler.examples import (
    Example,
    candidates,
    first_taken,
    own_inputs,
    roomy_shapes,
)
from npu_serving.compiler.om_manifest import Compiled, facts_of
from npu_serving.compiler.paddle_answers import paddle_answers
from npu_serving.compiler.references import write_references
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, ServingError, bad_setup
from npu_serving.core.spec import Format, ModelSpec
from npu_serving.formats import portable
from npu_serving.tools.running import Running
from npu_serving.tools.simulating import SimulatedGraph


def write_portable(folder: Path, spec: ModelSpec, chip: str) -> dict[str, Any]:
    """Fills an empty folder, and gives its manifest."""
    toolkit = find_toolkit()
    if toolkit is None or toolkit.atc is None:
        raise bad_setup("compiling needs atc; install the CANN toolkit, or set ASCEND_HOME_PATH")
    if spec.signature is None or spec.files.graph in spec.files.compiled:
        raise bad_setup(f"{spec.files.graph} is already compiled; give its source")
    compiled = om.compiled_for(spec, Device("npu", chip=chip), toolkit)
    if not compiled.files:
        raise bad_setup(f"model {spec.name!r} has nothing for a card to do: {compiled.cut}")
    spec = replace(spec, files=replace(spec.files, compiled=()))
    examples, label = _examples(spec, compiled)
    figures = _foreseen(spec, compiled, examples)
    with (folder / portable.REFERENCES).open("wb") as file:
        write_references(file, examples, label)
    for path in compiled.all_files:
        shutil.copyfile(path, folder / path.name)
    assert spec.signature
    return portable.write_portable_manifest(
        folder,
        spec.signature,
        chip=chip,
        toolkit=toolkit.version,
        precision=compiled.precision,
        gears=compiled.gears,
        accuracy=figures,
        is_detector=detectors.is_detector(spec),
        gives_boxes=detectors.gives_boxes(spec),
        checksums={path.name: cache.checksum(path) for path in sorted(folder.iterdir())},
        om=facts_of(compiled),
    )


def _examples(spec: ModelSpec, compiled: Compiled) -> tuple[list[Example], str]:
    assert spec.signature
    if own := own_inputs(spec):
        sets = [own]
    else:
        roomy = roomy_shapes(spec.signature)
        fitting = [{**roomy[0], **compiled.example}] if compiled.example else roomy
        sets = list(candidates(spec.signature, fitting))
    if spec.files.format is not Format.ONNX:
        try:
            return paddle_answers(spec, sets), "paddle on cpu, fp32"
        except ServingError as error:
            if error.cause is not Cause.UNSUPPORTED or spec.options.accuracy_guard == "enforce":
                raise
    with Running(replace(spec, options=replace(spec.options, precision=None))) as model:
        return first_taken(sets, model.run), model.label


def _foreseen(spec: ModelSpec, compiled: Compiled, examples: list[Example]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=spec.options.scratch) as scratch:
        graph = SimulatedGraph(spec, Path(scratch))
        kept = [node.name for node in graph.nodes] if compiled.precision == "fp32" else ()
        run = graph.halved(examples[0].inputs, kept or spec.options.keep_fp32)
        answers = [run(each.inputs) for each in examples]
    expected = [each.outputs for each in examples]
    departures = accuracy.measure(expected, answers, detectors.gives_boxes(spec))
    tolerance = accuracy.tolerance_for(compiled.precision, spec.options.accuracy_tolerance)
    reason = accuracy.objection(departures, tolerance)
    if reason and spec.options.accuracy_guard == "enforce":
        raise bad_setup(
            f"in {compiled.precision}, the answers of model {spec.name!r} would be off: {reason}; "
            "run npu-serving compare --fix, or give --precision fp32"
        )
    return {
        "measured": "simulated on the CPU; the server checks it on the card",
        "verdict": "failed" if reason else "passed",
        "outputs": list(map(asdict, departures)),
    }
