"""Describes each form of model. Nothing here reads a weight's values."""

from dataclasses import replace

from npu_serving.compiler.onnx_nodes import operator_of
from npu_serving.compiler.proofs.rows import why_not_batch
from npu_serving.core.datatypes import name_of
from npu_serving.core.errors import ServingError
from npu_serving.core.shortages import cannot_read
from npu_serving.core.spec import Format, Signature
from npu_serving.core.tensors import OPEN
from npu_serving.deployment.probe import signature_objection
from npu_serving.formats.om_file import read_om
from npu_serving.formats.paddle_model import read_program
from npu_serving.formats.safetensors_header import read_header
from npu_serving.generation.checkpoint.architecture import read_architecture
from npu_serving.generation.checkpoint.files import Kind, read_object
from npu_serving.generation.checkpoint.tensors import weight_files
from npu_serving.tools.inspect import onnx_facts, paddle_batching, starter
from npu_serving.tools.inspect.description import (
    Batching,
    Description,
    TensorDescription,
    Weights,
    counted,
    first_few,
)
from npu_serving.tools.inspect.subject import InspectedModel

_PADDLE_ENDS = ("feed", "fetch", "data")
_PROVEN = "the graph proves its rows independent"
_UNPROVEN = "nothing in the program rules it out, and the server looks for a proof at load"
_BY_STREAM = Batching(True, "each stream has its own KV cache")
_BY_CARD = Batching(None, "only if its source is beside it, or its folder or config says so")


def describe(inspected: InspectedModel) -> Description:
    try:
        if inspected.is_checkpoint:
            return _checkpoint(inspected)
        if inspected.kind is Kind.EXPORTED:
            return _exported_decoder(inspected)
        readers = {Format.ONNX: _onnx_file, Format.OM: _compiled}
        return readers.get(inspected.spec.files.format, _paddle)(inspected)
    except OSError as error:
        raise cannot_read(error.filename or inspected.path, error) from None


def _onnx_file(inspected: InspectedModel) -> Description:
    spec, model = inspected.spec, inspected.outline
    assert spec.signature
    details = {
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "external data": first_few([path.name for path in spec.files.weights]),
        "compiled": first_few([path.name for path in spec.files.compiled]),
    }
    described = _graph(inspected, spec.signature, onnx_facts.weights_of(model))
    return replace(described, path=spec.files.graph, details=details)


def _exported_decoder(inspected: InspectedModel) -> Description:
    from npu_serving.generation.worker.exported import read_export

    described = replace(_onnx_file(inspected), format="ONNX decoder")
    try:
        read_export(inspected.path)
    except ServingError as error:
        config = f"# The server cannot drive this export: {error}\n"
        return replace(described, batching=Batching(False, "it cannot be served"), config=config)
    return replace(described, batching=_BY_STREAM, config=starter.for_language(inspected))


def _checkpoint(inspected: InspectedModel) -> Description:
    headers = map(read_header, weight_files(inspected.path))
    entries = [entry for header in headers for entry in header.values()]
    weights = Weights.of((each.type_name, each.shape, each.end - each.start) for each in entries)
    described = _graph(inspected, onnx_facts.signature_of(inspected.outline.graph), weights)
    if inspected.kind is Kind.ENCODER:
        config = read_object(inspected.path, "config.json")
        sizes = "{model_type}, {num_hidden_layers} layers, width {hidden_size}".format_map(config)
        return replace(described, format="safetensors encoder", details={"architecture": sizes})
    shape = read_architecture(inspected.path)
    cached = 2 * shape.layers * shape.kv_heads * shape.head_size
    return replace(
        described,
        format="safetensors decoder",
        inputs=[TensorDescription("text_input", "string", (1,), "text_input")],
        outputs=[TensorDescription("text_output", "string", (1,), "text_output")],
        batching=_BY_STREAM,
        config=starter.for_language(inspected),
        details={
            "architecture": f"{shape.family}, {shape.layers} layers, width {shape.width}, "
            f"{shape.heads} heads, vocabulary {shape.vocabulary:,}, context {shape.context:,}",
            "KV cache": f"{shape.kv_heads} heads of {shape.head_size}; "
            f"{2 * cached:,} bytes a token in fp16",
        },
    )


def _graph(inspected: InspectedModel, signature: Signature, weights: Weights) -> Description:
    model = inspected.outline
    found = why_not_batch(model)
    batching = _batching(signature, found.reason if found else None, _PROVEN)
    batch_axis, names = _batch_axis(batching), onnx_facts.axis_names(model)
    return Description(
        inspected.path,
        "ONNX",
        onnx_facts.opsets(model),
        [TensorDescription.of(spec, batch_axis | names[spec.name]) for spec in signature.inputs],
        [TensorDescription.of(spec, batch_axis | names[spec.name]) for spec in signature.outputs],
        counted(map(operator_of, onnx_facts.all_nodes(model))),
        weights,
        batching,
        starter.for_tensors(inspected, "onnxruntime", signature, batching),
    )


def _paddle(inspected: InspectedModel) -> Description:
    files, signature = inspected.spec.files, inspected.spec.signature
    assert signature
    program = read_program(files.format, files.graph)
    batching = _batching(signature, paddle_batching.why_not_batch(program, signature), _UNPROVEN)
    form = "Paddle, separate" if len(files.weights) > 1 else "Paddle, combined"
    if lacking := [s for s in (*signature.inputs, *signature.outputs) if not name_of(s.dtype)]:
        config = f"# A config has no type for {lacking[0].dtype}; serve this with --model.\n"
    else:
        config = starter.for_tensors(inspected, "paddle", signature, batching)
    return Description(
        files.graph,
        "Paddle 3 (PIR)" if files.format is Format.PIR else form,
        {},
        [TensorDescription.of(spec, _batch_axis(batching)) for spec in signature.inputs],
        [TensorDescription.of(spec, _batch_axis(batching)) for spec in signature.outputs],
        counted(op.kind for op in program.operators if op.kind not in _PADDLE_ENDS),
        Weights(sum(path.stat().st_size for path in files.weights)),
        batching,
        config,
        {"compiled": first_few([path.name for path in files.compiled])},
    )


def _compiled(inspected: InspectedModel) -> Description:
    """Several files are the gears of one model, so the first describes them all."""
    paths = inspected.spec.files.compiled
    files = [read_om(path) for path in paths]
    first, known = files[0], inspected.spec.signature or files[0].signature
    signature = known or Signature((), ())
    details = {
        "files": first_few([f"{path.name} ({path.stat().st_size:,} bytes)" for path in paths]),
        "chip": first_few(sorted(inspected.chips - {""})),
        "atc": first.atc_version,
        "note": "" if known else "its layout is unknown; only a card can tell the rest",
    }
    return Description(
        paths[0],
        "Ascend .om",
        {},
        [TensorDescription.of(spec, {}) for spec in signature.inputs],
        [TensorDescription.of(spec, {}) for spec in signature.outputs],
        counted(first.operators),
        None if first.weight_bytes is None else Weights(first.weight_bytes),
        _BY_CARD,
        starter.for_compiled(inspected),
        details,
    )


def _batching(signature: Signature, why_not: str | None, otherwise: str) -> Batching:
    if reason := why_not or signature_objection(signature):
        return Batching(False, reason)
    for spec in signature.outputs:
        if spec.shape is not None and spec.shape[:1] != (OPEN,):
            return Batching(False, f"output {spec.public_name!r} has no open batch axis")
    return Batching(True, otherwise)


def _batch_axis(batching: Batching) -> dict[int, str]:
    """Paddle names no axis, and some exporters do not either."""
    return {0: "batch"} if batching.is_safe else {}
