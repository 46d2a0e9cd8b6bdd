"""`--to om`, for a model that takes tensors: the portable folder."""

from npu_serving.compiler.accuracy import Departure
from npu_serving.compiler.atc import AtcError, scratch_folder
from npu_serving.compiler.examples import read_examples
from npu_serving.compiler.gears_plan import is_quantised
from npu_serving.compiler.om_manifest import GraphSplit
from npu_serving.compiler.to_onnx import to_onnx
from npu_serving.core.errors import bad_setup
from npu_serving.core.spec import ModelSpec
from npu_serving.tools.convert import amct
from npu_serving.tools.convert.companions import companions_in, copy_companions
from npu_serving.tools.convert.job import ConvertJob
from npu_serving.tools.convert.report import ConversionCheck, ConversionReport
from npu_serving.tools.convert.staging import staged
from npu_serving.tools.portable import write_portable


def convert_to_om(job: ConvertJob, spec: ModelSpec, chip: str) -> ConversionReport:
    assert spec.signature
    if job.options.precision == "bf16":
        raise bad_setup("atc has no mode that is bf16 throughout; give --precision fp16 or fp32")
    if job.samples:
        read_examples(job.samples, spec.signature)  # A mistake here should not wait for atc.
    protected = job.protected(spec.files.graph, *spec.files.weights)
    with staged(
        job.output, protected, job.overwrite, copies=companions_in(spec.tokenizer)
    ) as stage:
        calibrates = job.options.precision == "int8" and not is_quantised(to_onnx(spec).operators)
        with scratch_folder(stage.scratch) as scratch:
            ready = amct.calibrating(spec, chip, scratch) if calibrates else spec
            try:
                manifest = write_portable(stage.path, ready, chip)
            except AtcError as error:
                raise bad_setup(f"{error} ({amct.NEEDS})" if calibrates else str(error)) from None
        if spec.tokenizer:
            copy_companions(spec.tokenizer, stage.path)
    precision = "int8" if calibrates else manifest["precision"]
    facts = {"chip": manifest["chip"], "gears": manifest["gears"]}
    report = ConversionReport(
        "a portable folder of .om files", [job.output], precision, facts=facts
    )
    figures = manifest["accuracy"]
    report.checks.append(
        ConversionCheck(
            f"its precision against its source ({figures['measured']})",
            [Departure(**each) for each in figures["outputs"]],
            "its answers would be off" if figures["verdict"] == "failed" else None,
        )
    )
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
