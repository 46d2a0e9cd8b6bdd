"""Runs paddle2onnx on a Paddle program, and converts by itself what that would get wrong.

Such an operator is cut out: the program fetches its operands and is fed its results. Our own
nodes then close that gap in the ONNX graph. The converter may abort, so only children call this.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib import util
from pathlib import Path
from typing import Any

import onnx

from npu_serving.compiler import converters
from npu_serving.compiler.onnx_nodes import (
    NodeBuilder,
    inputs_of,
    opset_of,
    rename_tensors,
    sort_nodes,
)
from npu_serving.compiler.paddle_faults import known_fault
from npu_serving.compiler.paddle_operators import own_nodes, results_of
from npu_serving.compiler.paddle_predictor import import_paddle
from npu_serving.compiler.preparation.facts import CannotRewrite
from npu_serving.core.errors import one_line
from npu_serving.core.spec import Format, ModelSpec
from npu_serving.formats.paddle_model import cut_program, read_nodes, stage
from npu_serving.formats.program import NMS_KINDS, OperatorNode, ProgramCut, Slots

_FIRST_OPSET_TRIED = 13
_CONVERTER_FAILED = 255
_CUT_PREFIX = "npu_serving_cut_"


class Unconvertible(Exception):
    """Says why a model does not convert. The message ends a sentence about the model."""


def convert(
    spec: ModelSpec, extension: Path, scratch: Path, corrects: bool = True
) -> onnx.ModelProto:
    """Without `corrects`, the result is the converter's own, as the first release stored it."""
    assert spec.signature
    graph, weights = stage(spec.files, scratch)
    nodes = read_nodes(spec.files.format, graph) if corrects else []
    if fault := known_fault(nodes):
        raise Unconvertible(f"does not convert to ONNX: {fault}")
    cuts = {_index_of(node): cut for node in nodes if (cut := _cut_for(node))}
    if cuts:
        cut_program(spec.files.format, graph, cuts)
    model = _export(spec, extension, graph, weights)
    fetched = [name for cut in cuts.values() for name in cut.fetched.values()]
    _name_outputs(model, [*(tensor.name for tensor in spec.signature.outputs), *fetched])
    if cuts:
        _put_back(model, [(node, cuts[node.index]) for node in nodes if node.index in cuts])
    return model


def _index_of(node: OperatorNode) -> int:
    if node.index is None:
        raise Unconvertible(
            f"does not convert to ONNX: its {node.kind} is inside a branch or a loop, where the "
            "converter's form of it cannot be corrected"
        )
    return node.index


def _cut_for(node: OperatorNode) -> ProgramCut | None:
    """A first draft of our nodes shows whether they are needed, and which operands they read."""
    draft, prefix = NodeBuilder("", _FIRST_OPSET_TRIED), f"{_CUT_PREFIX}{node.index}"
    try:
        if not (results := own_nodes(node, draft)):
            return None
    except CannotRewrite as reason:
        raise Unconvertible(f"does not convert to ONNX: its {node.kind} {reason}") from None
    read = {*results, *(name for each in draft.nodes for name in inputs_of(each))}
    operands = [each.name for each in node.all_inputs if each.name in read]
    return ProgramCut(
        {name: f"{prefix}_in_{number}" for number, name in enumerate(operands)},
        {each.name: f"{prefix}_out_{n}" for n, each in enumerate(results_of(node)) if each},
        removes=True,
    )


def _put_back(model: onnx.ModelProto, cuts: Sequence[tuple[OperatorNode, ProgramCut]]) -> None:
    graph = model.graph
    for node, cut in cuts:
        builder = NodeBuilder(f"{_CUT_PREFIX}{node.index}/{node.kind}", opset_of(model))
        inputs: Slots = {
            slot: tuple(replace(each, name=cut.fetched.get(each.name, "")) for each in variables)
            for slot, variables in node.inputs.items()
        }
        values = own_nodes(replace(node, inputs=inputs), builder)
        names = [cut.fed[each.name] if each else "" for each in results_of(node)]
        graph.node.extend(builder.deliver(values, names))
    for ends in (graph.input, graph.output):
        for value in [each for each in ends if each.name.startswith(_CUT_PREFIX)]:
            ends.remove(value)
    for value in graph.output if any(node.kind in NMS_KINDS for node, _ in cuts) else ():
        for rows in value.type.tensor_type.shape.dim[:1]:
            rows.Clear()  # Paddle 2 saved a fixed number for the results of matrix_nms.
    del graph.value_info[:]
    sort_nodes(graph)


def _export(spec: ModelSpec, extension: Path, graph: Path, weights: Path) -> onnx.ModelProto:
    if spec.files.format is Format.PIR:
        import_paddle()  # The PIR converter links to Paddle's library.
    auto_upgrade = verbose = check = experimental = optimise = True
    try:
        exported = _load(extension).export(
            *(str(graph), str(weights) if spec.files.weights else "", _FIRST_OPSET_TRIED),
            *(auto_upgrade, verbose, check, experimental, optimise),
            *({}, "onnxruntime", "", str(graph.parents[1] / "weights.bin"), False),
        )
    except (RuntimeError, ValueError, IndexError) as error:
        raise Unconvertible(f"does not convert to ONNX: {one_line(error)}") from None
    if not exported:
        sys.exit(_CONVERTER_FAILED)
    return onnx.load_from_string(exported)


@cache
def _load(extension: Path) -> Any:
    """The extension alone: its Python wrapper would import Paddle, and optional optimisers."""
    found = util.spec_from_file_location(converters.EXTENSION, extension)
    assert found
    return util.module_from_spec(found)


def _name_outputs(model: onnx.ModelProto, wanted: list[str]) -> None:
    """The PIR converter numbers the outputs, whatever the program calls them."""
    present = [output.name for output in model.graph.output]
    if set(wanted) <= set(present):
        return
    if len(wanted) != len(present):
        raise Unconvertible(f"converts to ONNX with the outputs {present} in place of {wanted}")
    rename_tensors(model.graph, dict(zip(present, wanted, strict=True)))
