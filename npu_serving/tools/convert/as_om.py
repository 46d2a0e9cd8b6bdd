"""Compiles a model of tensors on a host with no card, into a folder that needs no compiler.

For int8 it takes the route that Huawei documents: `atc` calls AMCT to calibrate as it compiles.
The keys of that config file are from the `--compression_optimize_conf` page of the ATC manual. This
route has not run with a real `atc`.
"""

import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from npu_serving.cann.toolkit import Toolkit
from npu_serving.compiler import accuracy, atc_options, cache, detectors, om
from npu_serving.compiler.accuracy import Deviation
from npu_serving.compiler.atc import AtcError, scratch_folder
from npu_serving.compiler.atc_options import PLAIN_NAME
from npu_serving.compiler.examples import (
    Example,
    candidates,
    first_taken,
    largest_shapes_first,
    own_inputs,
    read_examples,
    write_references,
)
from npu_serving.compiler.gear_plans import is_quantised
from npu_serving.compiler.gears import format_shapes
from npu_serving.compiler.om_manifest import CompiledModel, GraphSplit, facts_of
from npu_serving.compiler.paddle_answers import paddle_answers
from npu_serving.compiler.to_onnx import to_onnx
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, ServingError, bad_setup
from npu_serving.core.spec import Format, ModelSpec
from npu_serving.core.tensors import OPEN
from npu_serving.formats import paddle_model, portable
from npu_serving.tools.convert.job import ConversionCheck, ConversionReport, ConvertJob
from npu_serving.tools.convert.staging import companions_in, copy_companions, staged
from npu_serving.tools.local_model import LocalModel
from npu_serving.tools.simulating import SimulatedGraph

_AMCT_NEEDS = "atc calibrates int8 with Huawei's AMCT (acl) package, on a card in this host"
_MOST_CALIBRATION_ROWS = 32
"""They run as one batch, and the manual warns that a large one fails."""


def convert_to_om(
    job: ConvertJob, spec: ModelSpec, chip: str, toolkit: Toolkit
) -> ConversionReport:
    assert spec.signature
    if job.options.precision == "bf16":
        raise bad_setup("atc has no mode that is bf16 throughout; give --precision fp16 or fp32")
    if job.samples:
        read_examples(job.samples, spec.signature)  # A mistake here should not wait for atc.
    copies = companions_in(spec.tokenizer)
    with staged(job, spec.files.graph, *spec.files.weights, copies=copies) as stage:
        calibrates = job.options.precision == "int8" and not is_quantised(to_onnx(spec).operators)
        with scratch_folder(stage.scratch) as scratch:
            ready = with_amct_options(spec, chip, scratch) if calibrates else spec
            try:
                manifest = _write_portable(stage.path, ready, chip, toolkit)
            except AtcError as error:
                raise bad_setup(f"{error} ({_AMCT_NEEDS})" if calibrates else str(error)) from None
        if spec.tokenizer:
            copy_companions(spec.tokenizer, stage.path)
    precision = "int8" if calibrates else manifest["precision"]
    report = ConversionReport("a portable folder of .om files", [job.output], precision)
    report.facts = {"chip": manifest["chip"], "gears": manifest["gears"]}
    figures = manifest["accuracy"]
    what = f"its precision against its source ({figures['measured']})"
    deviations = [Deviation(**each) for each in figures["outputs"]]
    objection = "its answers would be off" if figures["verdict"] == "failed" else None
    report.checks = [ConversionCheck(what, deviations, objection)]
    if calibrates:
        report.notes.append(
            "The figures leave out AMCT's int8 rounding, which only a card can show. "
            "This route has not been tried on hardware."
        )
    if cut := manifest["om"]["cut"]:
        report.notes.append(f"It is split: {GraphSplit(**cut)}.")
    if host_cpu := manifest["om"]["host_cpu"]:
        report.notes.append(f"It loads only on an {host_cpu} host. --host_cpu chooses another.")
    report.notes.append(f"Serve it with: npu-serving serve --model {job.output}")
    return report


def with_amct_options(spec: ModelSpec, chip: str, scratch: Path) -> ModelSpec:
    """With the `atc` options that quantise it. `scratch` needs a path that `atc` can take."""
    assert spec.signature
    options = spec.options
    if not options.accuracy_inputs:
        raise bad_setup("int8 needs real samples to calibrate on; give --inputs FILE.npz")
    if options.shape_gears or len(options.batch_gears) > 1 or options.keep_fp32:
        raise bad_setup(
            "int8 on a card has one shape, that of --inputs at a batch of 1 or of one "
            "--batch_gears, and no fp32 nodes; leave out the other gears and keep_fp32"
        )
    samples = read_examples(options.accuracy_inputs, spec.signature)[:_MOST_CALIBRATION_ROWS]
    rows, files, calibrated, compiled = max(options.batch_gears, default=1), [], {}, {}
    for index, tensor in enumerate(spec.signature.inputs):
        if not (PLAIN_NAME.fullmatch(tensor.name) and tensor.shape):
            raise bad_setup(
                f"AMCT needs a plain name and a known rank, and {tensor.name!r} lacks one"
            )
        taken = samples if tensor.shape[0] == OPEN else samples[:1]
        values = np.concatenate([sample[tensor.name] for sample in taken])
        files.append(scratch / f"calibration_{index}.bin")
        values.tofile(files[-1])
        calibrated[tensor.name] = values.shape
        batch = rows if tensor.shape[0] == OPEN else tensor.shape[0]
        compiled[tensor.name] = (batch, *values.shape[1:])
    config = scratch / "compression.cfg"
    config.write_text(
        "calibration:\n{\n"
        f"    input_data_dir: {','.join(map(str, files))}\n"
        f"    input_shape: {format_shapes(calibrated)}\n"
        f"    infer_soc: {chip}\n"
        "}\n"
    )
    ours = {"compression_optimize_conf": str(config), "input_shape": format_shapes(compiled)}
    words = atc_options.flag_words({**ours, **atc_options.user_flags(options)})
    return replace(spec, options=replace(options, atc_options=tuple(words)))


def _write_portable(folder: Path, spec: ModelSpec, chip: str, toolkit: Toolkit) -> dict[str, Any]:
    """Fills an empty folder, and gives its manifest."""
    if spec.signature is None or spec.files.graph in spec.files.compiled:
        raise bad_setup(f"{spec.files.graph} is already compiled; give its source")
    compiled = om.compiled_for(spec, Device("npu", chip=chip), toolkit)
    if not compiled.files:
        raise bad_setup(f"model {spec.name!r} has nothing for a card to do: {compiled.cut}")
    spec = replace(spec, files=replace(spec.files, compiled=()))
    examples, label = _examples(spec, compiled)
    figures = _simulated_accuracy(spec, compiled, examples)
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
        is_detector=paddle_model.is_detector(spec),
        gives_boxes=detectors.gives_boxes(spec),
        checksums={path.name: cache.checksum(path) for path in sorted(folder.iterdir())},
        om=facts_of(compiled),
    )


def _examples(spec: ModelSpec, compiled: CompiledModel) -> tuple[list[Example], str]:
    assert spec.signature
    if own := own_inputs(spec):
        sets = [own]
    else:
        largest = largest_shapes_first(spec.signature)
        fitting = [{**largest[0], **compiled.example}] if compiled.example else largest
        sets = list(candidates(spec.signature, fitting))
    if spec.files.format is not Format.ONNX:
        try:
            return paddle_answers(spec, sets), "paddle on cpu, fp32"
        except ServingError as error:
            if error.cause is not Cause.UNSUPPORTED or spec.options.accuracy_guard == "enforce":
                raise
    with LocalModel(replace(spec, options=replace(spec.options, precision=None))) as model:
        return first_taken(sets, model.run), model.label


def _simulated_accuracy(
    spec: ModelSpec, compiled: CompiledModel, examples: list[Example]
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=spec.options.scratch) as scratch:
        graph = SimulatedGraph(spec, Path(scratch))
        kept = [node.name for node in graph.nodes] if compiled.precision == "fp32" else ()
        run = graph.in_fp16(examples[0].inputs, kept or spec.options.keep_fp32)
        answers = [run(each.inputs) for each in examples]
    expected = [each.outputs for each in examples]
    deviations = accuracy.measure(expected, answers, detectors.gives_boxes(spec))
    tolerance = accuracy.tolerance_for(compiled.precision, spec.options.accuracy_tolerance)
    reason = accuracy.objection(deviations, tolerance)
    if reason and spec.options.accuracy_guard == "enforce":
        raise bad_setup(
            f"in {compiled.precision}, the answers of model {spec.name!r} would be off: {reason}; "
            "run npu-serving compare --fix, or give --precision fp32"
        )
    return {
        "measured": "simulated on the CPU; the server checks it on the card",
        "verdict": "failed" if reason else "passed",
        "outputs": list(map(asdict, deviations)),
    }
