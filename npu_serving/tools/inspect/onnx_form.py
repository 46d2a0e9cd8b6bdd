"""The ONNX graph that a compiler would be given, for a model of any form."""

from onnx import ModelProto

from npu_serving.compiler import converters
from npu_serving.compiler.to_onnx import to_onnx
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.spec import Format, ModelSpec
from npu_serving.formats.onnx_outline import read_outline
from npu_serving.formats.paddle_model import read_program
from npu_serving.tools.inspect.verdict import Obstacle

CONVERTER = "the Paddle-to-ONNX converter"
_REMEDY = "serve it with --backend paddle, or export it again without what ONNX lacks"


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
