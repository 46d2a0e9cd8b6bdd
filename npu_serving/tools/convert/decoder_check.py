"""Holding a converted decoder to its checkpoint, as the server runs that on the CPU in fp32."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from npu_serving.compiler.accuracy import measure
from npu_serving.core.errors import NoRoom
from npu_serving.core.progress import working
from npu_serving.core.spec import EngineOptions
from npu_serving.core.tensors import Tensors
from npu_serving.generation.checkpoint.architecture import read_architecture
from npu_serving.generation.loader import DecoderLoader
from npu_serving.generation.options import LanguageOptions, LanguagePlan
from npu_serving.generation.text.tokenizer import Tokenizer
from npu_serving.generation.worker.jobs import StepRow
from npu_serving.tools.convert import checking
from npu_serving.tools.convert.job import ConversionReport, ConvertJob

_TEXT = (
    "The harbour froze early that year, so the boats stayed in and the 40 families of the town "
    "spent the winter mending their nets and telling each other old stories."
)
_TOKENS, _STEPS = 32, 8


def check_decoder(
    job: ConvertJob, source: Path, export: Path | None, scratch: Path, report: ConversionReport
) -> None:
    """With no `export`, it checks the server's own graph in the report's precision."""
    if not job.is_checked:
        report.notes.append(checking.UNCHECKED)
        return
    precision, tokens = report.precision or "fp32", _prompt(source)
    exact = replace(job.options, cache_dir=scratch, precision=None)
    narrow = exact if export else replace(exact, precision=precision)
    try:
        with working("checking the decoder against its checkpoint"):
            expected = _logits(source, exact, tokens)
            actual = _logits(export or source, narrow, tokens)
    except NoRoom as error:
        report.notes.append(f"Not checked, as the checkpoint does not fit this host: {error}")
        return
    what = "the result" if export else f"its {precision} graph on the CPU"
    what += f" against the checkpoint in fp32, on a prompt and {len(expected) - 1} cached steps"
    report.checks = [checking.judged(what, measure(expected, actual), precision, job.options)]
    checking.enforce(report.checks, job.options)


def _prompt(source: Path) -> list[int]:
    shape, tokens = read_architecture(source), list(_TEXT.encode())
    if (source / "tokenizer.json").exists():
        tokens = Tokenizer(source).encode(_TEXT)
    return [token % shape.vocabulary for token in tokens[: min(_TOKENS, shape.context)]]


def _logits(model: Path, options: EngineOptions, tokens: list[int]) -> list[Tensors]:
    plan = LanguagePlan("the decoder", model, LanguageOptions(max_streams=1), options)
    first = max(len(tokens) - _STEPS, 1)
    rows = [StepRow(0, tokens[:first], 0, None)]
    rows += [StepRow(0, [tokens[at]], at, None) for at in range(first, len(tokens))]
    with closing(DecoderLoader(plan).land("cpu").open()) as decoder:
        return [{"logits": decoder.start([row]).result().copy()} for row in rows]
