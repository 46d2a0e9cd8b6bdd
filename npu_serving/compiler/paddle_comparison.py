"""Compares a Paddle model's ONNX form with Paddle itself. It may abort, so only children use it."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from npu_serving.compiler import agreement, converters
from npu_serving.compiler.comparison_inputs import try_samples
from npu_serving.compiler.examples import own_inputs
from npu_serving.compiler.forked import ForkedModel
from npu_serving.compiler.onnx_session import Run
from npu_serving.compiler.paddle_predictor import Predictor, import_paddle
from npu_serving.compiler.segment_comparison import ConversionDiffers, SegmentComparison
from npu_serving.compiler.verdicts import Verdict
from npu_serving.core.device import CPU
from npu_serving.core.errors import Cause, ServingError, one_line
from npu_serving.core.spec import ModelSpec
from npu_serving.core.tensors import Array, Tensors
from npu_serving.formats import paddle_model

_SMALL_BYTES = 2 << 20
_SAMPLES_FOR_EVIDENCE = 3


@dataclass(frozen=True)
class _Sample:
    inputs: Tensors
    expected: Tensors
    actual: Tensors
    difference: str | None


class PaddleComparison:
    def __init__(
        self,
        spec: ModelSpec,
        converted: Run,
        convert_alike: Callable[[ModelSpec], Run],
        scratch: Path,
        takes_one_row: bool = False,
    ) -> None:
        """`convert_alike` converts the model's segments in the way that `converted` was made."""
        assert spec.signature
        self._spec, self._signature, self._converted = spec, spec.signature, converted
        self._convert_alike, self._scratch = convert_alike, scratch
        self._takes_one_row = takes_one_row
        self._is_detector = paddle_model.is_detector(spec)
        self._samples: list[_Sample] = []
        self._refusal = ""

    def verdict(self) -> Verdict:
        """Raises Cause.CRASH if Paddle died as it loaded, which may be the host's fault."""
        try:
            with np.errstate(all="ignore"):
                return self._judge()
        except ConversionDiffers as difference:
            return Verdict("wrong", str(difference))
        except ServingError as error:
            if error.cause is Cause.CRASH:
                raise
            return Verdict("unchecked", error.message)

    def _judge(self) -> Verdict:
        self._onnx = ForkedModel(lambda: self._converted)
        self._paddle = ForkedModel(lambda: _in_paddle(self._spec))
        with closing(self._onnx), closing(self._paddle):
            self._run_samples()
            differing = [each for each in self._samples if each.difference]
            if differing and not self._is_repeatable(differing[0]):
                return Verdict("unchecked", "its results are random")
        if not self._samples:
            return Verdict("unchecked", f"Paddle took none of the inputs ({self._refusal})")
        constant = self._constant_outputs()
        if not differing and not constant:
            return Verdict("passed")
        with SegmentComparison(self._spec, self._scratch) as segments:
            try:
                return self._judge_segments(segments, differing, constant)
            except ServingError as error:
                if not differing:
                    reason = f"no input made output {constant[0]!r} vary, and {error}"
                    return Verdict("unchecked", reason)
        # With no converter there are no segments. Ties are then accepted if one sample agrees.
        has_ties = self._is_detector and all(map(_has_same_scores, differing))
        if has_ties and not constant and len(differing) < len(self._samples):
            return Verdict("passed")
        operators = converters.operators_of(self._spec)
        return Verdict("wrong", f"{differing[0].difference} (its operators: {operators})")

    def _run_samples(self) -> None:
        for inputs in own_inputs(self._spec):
            self._try_inputs(inputs)
        is_small = sum(path.stat().st_size for path in self._spec.files.weights) < _SMALL_BYTES
        rows = 1 if self._takes_one_row else 3 if is_small else 2
        try_samples(self._signature, self._try_inputs, rows, is_small)

    def _try_inputs(self, inputs: Tensors, is_extreme: bool = False) -> bool:
        # ONNX Runtime goes first. It checks lengths and indices that would corrupt Paddle's memory.
        actual = _attempt(self._onnx, inputs, is_extreme)
        if is_extreme and isinstance(actual, ServingError):
            return False
        if isinstance(expected := _attempt(self._paddle, inputs, is_extreme), ServingError):
            self._refusal = self._refusal or one_line(expected, 200)
            return False
        if isinstance(actual, ServingError):
            failure = one_line(actual, 300)
            raise ConversionDiffers(f"it fails on inputs that Paddle takes: {failure}")
        self._samples.append(_Sample(inputs, expected, actual, self._difference(expected, actual)))
        return True

    def _difference(self, expected: Tensors, actual: Tensors) -> str | None:
        for tensor in self._signature.outputs:
            wanted, got = expected[tensor.name], actual[tensor.name]
            if how := agreement.disagreement(wanted, got, are_boxes=self._is_detector):
                return f"output {tensor.public_name!r} {how}"
        return None

    def _is_repeatable(self, sample: _Sample) -> bool:
        return not self._difference(sample.expected, self._paddle.run(sample.inputs))

    def _constant_outputs(self) -> list[str]:
        constant = [
            tensor
            for tensor in self._signature.outputs
            if not agreement.varies([each.expected[tensor.name] for each in self._samples])
        ]
        # A detector may always fill its quota of boxes. Those are the evidence for its counts.
        floats = {tensor for tensor in self._signature.outputs if tensor.dtype.kind == "f"}
        if self._is_detector and floats.difference(constant):
            constant = [tensor for tensor in constant if tensor in floats]
        return [tensor.name for tensor in constant]

    def _judge_segments(
        self, segments: SegmentComparison, differing: list[_Sample], constant: list[str]
    ) -> Verdict:
        constant = list(filter(segments.may_vary, constant))
        others = [each for each in self._samples if not each.difference] if constant else []
        if not differing and not constant:
            return Verdict("passed")
        segments.load(_in_paddle, self._convert_alike)
        for sample in [*differing, *others[:_SAMPLES_FOR_EVIDENCE][::-1]]:
            feed = segments.compare(sample.inputs)
        if operators := segments.force_to_vary(feed, constant):
            reason = f"no input made the result of its operators {operators} vary"
            return Verdict("unchecked", reason)
        return Verdict("passed")


def _has_same_scores(sample: _Sample) -> bool:
    """Whether a detector's sides differ only in which of equally good boxes they chose."""

    def scores(values: Array) -> Array:
        return np.sort(values[:, 1]) if values.ndim == 2 and values.shape[1] == 6 else values

    return not any(
        agreement.disagreement(scores(sample.expected[name]), scores(values))
        for name, values in sample.actual.items()
    )


def _attempt(side: ForkedModel, inputs: Tensors, is_extreme: bool) -> Tensors | ServingError:
    try:
        return side.run(inputs, is_risky=is_extreme)
    except ServingError as error:
        return error


def _in_paddle(spec: ModelSpec) -> Run:
    import_paddle().disable_signal_handler()  # It can hang as it reports a crash.
    return Predictor(spec, CPU, optimised=False).run
