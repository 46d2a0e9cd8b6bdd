"""`--to om`, for a Hugging Face decoder: a cache that a host with no `atc` serves from."""

import shlex
import shutil
from pathlib import Path

from npu_serving.cann.toolkit import Toolkit
from npu_serving.generation.graph.building import KIND
from npu_serving.generation.graph.layout import DecoderLayout
from npu_serving.generation.options import LanguageOptions
from npu_serving.tools.card_decoder import CardDecoder
from npu_serving.tools.convert.decoder_check import check_decoder
from npu_serving.tools.convert.job import ConversionReport, ConvertJob
from npu_serving.tools.convert.staging import staged


def convert_decoder_to_om(
    job: ConvertJob, source: Path, language: LanguageOptions, chip: str, toolkit: Toolkit
) -> ConversionReport:
    decoder = CardDecoder(job.model.name, source, language, job.options)
    layout = decoder.layout
    report = ConversionReport(
        "a cache of .om files", [job.output], layout.precision, facts={"chip": chip}
    )
    with staged(job.output, job.protected(source), job.overwrite) as stage:
        if layout.precision != "fp32":
            check_decoder(job, source, None, stage.scratch, report)
        # In the usual cache first, where atc's log outlives a failure.
        entry = decoder.compile(chip, toolkit)
        shutil.copytree(entry, stage.path / KIND / entry.name)
    report.notes += [
        "The .om files have not been run: that needs a card.",
        "This is a cache, not a model. A host with no atc needs it and the checkpoint, and runs:",
        f"  {_command(job, layout, language)}",
    ]
    return report


def _command(job: ConvertJob, layout: DecoderLayout, language: LanguageOptions) -> str:
    words = ["npu-serving", "serve", "--model", job.model, "--use_ascend_cl"]
    words += ["--cache_dir", job.output, "--precision", layout.precision]
    sizes = {"max_context": layout.context, "max_streams": layout.slots}
    if layout.ranks * layout.stages > 1:
        sizes["tensor-model-parallel-size"] = layout.ranks
        sizes["pipeline-model-parallel-size"] = layout.stages
    words += [word for name, size in sizes.items() for word in (f"--{name}", str(size))]
    words += [word for name, at in language.lora.items() for word in ("--lora", f"{name}={at}")]
    if job.options.atc_options:
        words.append(f"--atc_options={shlex.join(job.options.atc_options)}")
    return shlex.join(map(str, words))
