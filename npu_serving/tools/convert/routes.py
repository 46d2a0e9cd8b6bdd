"""Chooses the conversion that a model takes, by its kind."""

import logging
import re
from pathlib import Path

from npu_serving.cann.toolkit import find_toolkit
from npu_serving.core.errors import bad_setup
from npu_serving.core.spec import Format, ModelSpec
from npu_serving.generation.checkpoint.files import Kind, classify, fetch
from npu_serving.generation.options import LanguageOptions
from npu_serving.generation.tensor_models import read_tensor_model
from npu_serving.tools.convert.as_om import convert_to_om
from npu_serving.tools.convert.as_onnx import convert_to_onnx
from npu_serving.tools.convert.decoder import convert_decoder_to_om, convert_decoder_to_onnx
from npu_serving.tools.convert.job import ConversionReport, ConvertJob

log = logging.getLogger(__name__)

_CHIP = re.compile(r"Ascend\d[\w-]*")


def to_onnx(job: ConvertJob) -> ConversionReport:
    source = _read(job)
    if isinstance(source, Path):
        return convert_decoder_to_onnx(job, source)
    return convert_to_onnx(job, source)


def to_om(job: ConvertJob, chip: str, language: LanguageOptions) -> ConversionReport:
    if not _CHIP.fullmatch(chip):
        raise bad_setup(f"--soc_version is a chip's full name, such as Ascend310P3, not {chip!r}")
    if job.output.suffix.lower() in (".om", ".onnx"):
        raise bad_setup(f"--to om writes a folder, so give -o {job.output.with_suffix('')}")
    source, toolkit = _read(job), find_toolkit()
    if toolkit is None or toolkit.atc is None:
        raise bad_setup("--to om needs atc; install the CANN toolkit, which needs no card")
    if isinstance(source, Path):
        return convert_decoder_to_om(job, source, language, chip, toolkit)
    return convert_to_om(job, source, chip, toolkit)


def _read(job: ConvertJob) -> ModelSpec | Path:
    """A decoder is given as its folder."""
    kind, path = classify(fetch(job.model))
    if kind is Kind.EXPORTED:
        raise bad_setup(f"{path} is a decoder that is already exported; give its safetensors")
    if kind is Kind.DECODER:
        if job.samples or job.options.keep_fp32:
            log.warning("--inputs and --keep_fp32 have no effect on a language model")
        return path
    spec = read_tensor_model(job.model, None, job.options)
    if spec.files.format is Format.OM:
        raise bad_setup(f"{spec.files.graph} is compiled, and cannot be converted; give its source")
    return spec
