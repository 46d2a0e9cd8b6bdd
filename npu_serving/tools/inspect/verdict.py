"""Describes what keeps a model from compiling for an accelerator, and what to do about it."""

import re
from dataclasses import dataclass, field

from onnx import ModelProto

from npu_serving.compiler import converters
from npu_serving.compiler.om_manifest import GraphSplit
from npu_serving.compiler.to_onnx import to_onnx
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.spec import Format, ModelSpec
from npu_serving.formats.onnx_outline import read_outline
from npu_serving.formats.paddle_model import read_program

_BY_OPERATOR = {
    r"Gelu|GroupNormalization|RMSNormalization|RotaryEmbedding|Attention|Swish|CenterCropPad": (
        "export at opset 17 or lower, where it is written as plain arithmetic"
    ),
    r"GRU|LSTM|Resize|AveragePool": "export it with fixed sizes, and the server rewrites it",
    r"(Q|Deq)uantizeLinear": "start from the float model, and quantise it with Huawei's AMCT",
    r"Scatter|Upsample": "export again, so that ScatterElements or Resize takes its place",
    r"DynamicQuantize.*|QLinear.*|.*Integer.*|.*::(Q[A-Z].*|DynamicQuantize.*|MatMulNBits)": (
        "start from the float model: this is ONNX Runtime's own kind of quantisation"
    ),
    r"com\.microsoft::.*": "export again without ONNX Runtime's optimiser, which fused it",
    r"ai\.onnx\.ml::.*": "serve it on the CPU, where trees and other classical models belong",
    r".*::.*": "export it as standard operators, or install a plugin that implements it",
    r"Loop|Scan|RNN": "unroll it by tracing with a fixed count, or loop in a pipeline",
    r".*Sequence.*|Optional.*": "export with plain tensors in place of lists and optional values",
    r"String.*|Regex.*|TfIdfVectorizer|ImageDecoder": (
        "move it into the client or a pipeline step, and feed the model numbers"
    ),
    r"DFT|STFT|.*Window|MelWeightMatrix": (
        "compute the spectrum before the model, or export it as a convolution"
    ),
    r"Bernoulli|Multinomial|Random.*": "draw the random values outside the model, as an input",
    r"NonMaxSuppression|NonZero|Unique|Compress": (
        "end the model before it, and do that step in the client or a pipeline"
    ),
    r".*Loss": "export the model for inference, without its loss",
    r"Bit.*": "use And, Or and Not on bools, or arithmetic on integers",
}
_OTHERWISE = "write it with other operators, or cut the model there and run that part on the CPU"


CONVERTER = "the Paddle-to-ONNX converter"
_REMEDY = "serve it with --backend paddle, or export it again without what ONNX lacks"


@dataclass(frozen=True)
class Obstacle:
    reason: str
    remedy: str
    operator: str | None = None
    """None for what concerns the whole model."""
    nodes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TargetVerdict:
    """Says whether a model will compile for one accelerator, and on what evidence."""

    target: str
    source: str
    """The compiler or the table, with its version."""
    obstacles: list[Obstacle]
    notes: list[str] = field(default_factory=list)
    split: GraphSplit | None = None
    """Where the graph is cut, if its end runs on the host."""


def remedy_for(operator: str) -> str:
    fitting = (text for pattern, text in _BY_OPERATOR.items() if re.fullmatch(pattern, operator))
    return next(fitting, _OTHERWISE)


def is_paddle(spec: ModelSpec) -> bool:
    return spec.files.format in (Format.PADDLE, Format.PIR)


def converted(spec: ModelSpec) -> ModelProto | list[Obstacle]:
    """A Paddle model's ONNX form, from the cache or a child process, or else why it has none."""
    try:
        return read_outline(to_onnx(spec).path)
    except ServingError as error:
        if error.cause is not Cause.UNSUPPORTED:
            raise
        converters.extension_for(spec)  # A missing converter says nothing of the model.
        return _refusal(spec, error.message)


def _refusal(spec: ModelSpec, message: str) -> list[Obstacle]:
    refused = message.partition("cannot take its operators ")[2].partition(" (")[0].split(", ")
    nodes: dict[str, list[str]] = {}
    for op in read_program(spec.files.format, spec.files.graph).operators:
        if op.kind in refused:
            label = f"the one that gives {next(iter(op.outputs), 'nothing')}"
            nodes.setdefault(op.kind, []).append(label)
    named = [Obstacle("it has no ONNX form", _REMEDY, *pair) for pair in nodes.items()]
    return named or [Obstacle(message, _REMEDY)]
