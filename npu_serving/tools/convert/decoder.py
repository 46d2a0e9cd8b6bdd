"""Converts a Hugging Face decoder to ONNX, or to a cache that a host with no `atc` serves."""

from pathlib import Path

from npu_serving.compiler.to_onnx import MODEL_FILE
from npu_serving.core.errors import bad_setup
from npu_serving.core.progress import working
from npu_serving.generation.checkpoint.weights import Checkpoint
from npu_serving.generation.graph.builder import GraphBuilder
from npu_serving.tools.convert.decoder_check import check_decoder
from npu_serving.tools.convert.decoder_graph import GrowingDecoder
from npu_serving.tools.convert.job import ConversionReport, ConvertJob
from npu_serving.tools.convert.staging import companions_in, copy_companions, data_file, staged

_OPSETS = {"fp32": 13, "fp16": 13, "int8": 21}
"""int8 has a scale for each block of weights, which older opsets cannot say."""


def export_decoder(source: Path, folder: Path, precision: str) -> Path:
    """Fills `folder` with the graph, its weights, config and tokenizer, and gives the graph."""
    if precision not in _OPSETS:
        raise bad_setup(f"a language model takes --precision fp32, fp16 or int8, not {precision}")
    checkpoint, path = Checkpoint(source, []), folder / MODEL_FILE
    folder.mkdir(parents=True, exist_ok=True)
    with working(f"writing the decoder's graph in {precision}"), data_file(path).open("wb") as data:
        builder = GraphBuilder(data, _OPSETS[precision])
        GrowingDecoder(builder, checkpoint, precision).build()
    builder.save(path)
    copy_companions(source, folder)
    return path


def convert_decoder_to_onnx(job: ConvertJob, source: Path) -> ConversionReport:
    if job.output.suffix.lower() == ".onnx":
        raise bad_setup("a decoder has its weights and tokenizer beside it; give -o a folder")
    precision = job.options.precision or "fp32"
    report = ConversionReport("ONNX with a KV cache", [job.output], precision)
    copies = companions_in(source)
    with staged(job.output, job.protected(source), job.overwrite, copies=copies) as stage:
        export_decoder(source, stage.path, precision)
        check_decoder(job, source, stage.path, stage.scratch, report)
    if not (source / "tokenizer.json").exists():
        report.notes.append("It has no tokenizer.json, so serve it with --tokenizer-name-or-path.")
    return report
