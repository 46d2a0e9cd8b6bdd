"""Checks a converted model against the answers of its source."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from npu_serving.backends.onnxruntime.instance import open_instance
from npu_serving.compiler import accuracy, detectors
from npu_serving.compiler.examples import (
    Example,
    candidates,
    first_taken,
    largest_shapes_first,
    read_examples,
)
from npu_serving.compiler.onnx_session import Run
from npu_serving.core.device import CPU
from npu_serving.core.errors import Cause, ServingError, bad_setup, one_line
from npu_serving.core.progress import working
from npu_serving.core.spec import EngineOptions, Format, ModelSpec
from npu_serving.deployment.plan import Placement
from npu_serving.formats import read_model
from npu_serving.tools.convert.job import ConversionCheck
from npu_serving.tools.local_model import LocalModel

UNCHECKED = "Not checked, because of --accuracy_guard off."
_MOST_EXAMPLES = 32


@dataclass(frozen=True)
class SourceAnswers:
    spec: ModelSpec
    examples: list[Example]
    engine: str

    def check(self, what: str, run: Run, precision: str) -> ConversionCheck:
        with working(f"checking {what}"):
            actual = [run(example.inputs) for example in self.examples]
        expected = [example.outputs for example in self.examples]
        deviations = accuracy.measure(expected, actual, detectors.gives_boxes(self.spec))
        samples = self.spec.options.accuracy_inputs
        inputs = f"inputs from {samples.name}" if samples else "made-up inputs"
        label = f"{what} against {self.engine}, on {len(expected)} {inputs}"
        return judged(label, deviations, precision, self.spec.options)

    def check_onnx(self, what: str, path: Path, precision: str) -> ConversionCheck:
        with _opened_onnx(path, self.spec.options) as run:
            return self.check(what, run, precision)


def judged(
    what: str, deviations: Sequence[accuracy.Deviation], precision: str, options: EngineOptions
) -> ConversionCheck:
    tolerance = accuracy.tolerance_for(precision, options.accuracy_tolerance)
    return ConversionCheck(what, deviations, accuracy.objection(deviations, tolerance))


def enforce(checks: Sequence[ConversionCheck], options: EngineOptions, advice: str = "") -> None:
    for check in checks:
        if check.objection and options.accuracy_guard == "enforce":
            raise bad_setup(
                f"nothing was written: {check.objection}, checking {check.what}; {advice}"
                "--accuracy_tolerance allows more, and --accuracy_guard warn writes it anyway"
            )


def reference_for(spec: ModelSpec) -> SourceAnswers:
    assert spec.signature
    samples = spec.options.accuracy_inputs
    sets = candidates(spec.signature, largest_shapes_first(spec.signature))
    if samples:
        given = read_examples(samples, spec.signature)
        sets = iter([given[:: -(-len(given) // _MOST_EXAMPLES)]])
    with working(f"running {spec.name} as it is"), opened(spec) as (run, engine):
        try:
            return SourceAnswers(spec, first_taken(sets, run), engine)
        except ServingError as error:
            if error.cause not in (Cause.ENGINE, Cause.INVALID_INPUT):
                raise
            what = f"the inputs in {samples}" if samples else "made-up inputs, so give --inputs"
            raise bad_setup(f"model {spec.name!r} refuses {what}: {one_line(error, 250)}") from None


@contextmanager
def opened(spec: ModelSpec) -> Iterator[tuple[Run, str]]:
    """In its own engine, with that engine's name."""
    exact = replace(spec, options=replace(spec.options, precision=None, keep_fp32=()))
    if spec.files.format is Format.ONNX:
        with _opened_onnx(spec.files.graph, exact.options) as run:
            yield run, "its source in ONNX Runtime"
    else:
        with LocalModel(exact, Placement(backend="paddle")) as model:
            yield model.run, "its source in Paddle"


@contextmanager
def _opened_onnx(path: Path, options: EngineOptions) -> Iterator[Run]:
    instance = open_instance(read_model(path, None, options), path, "fp32", None, CPU)
    try:
        yield instance.run
    finally:
        instance.close()
