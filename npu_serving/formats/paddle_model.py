"""Reads a Paddle model in either form, and lays it out as Paddle's own tools expect."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from npu_serving.core.spec import Format, ModelFiles, ModelSpec, TensorSpec
from npu_serving.core.tensors import OPEN
from npu_serving.formats import pir, program_desc
from npu_serving.formats.damage import damaged
from npu_serving.formats.portable import read_portable
from npu_serving.formats.program import NMS_KINDS, OperatorNode, Program, ProgramCut, Slots

SHAPE_ONLY = {"shape", "shape64", "size", "numel", "fill_any_like", "full_like"}
_READ_ANYTHING = {"feed", "data", "if", "while"}
"""The inputs, and PIR's operators whose blocks read variables that are not their operands."""


def read_program(form: Format, graph: Path) -> Program:
    program = pir.read_program(graph) if form is Format.PIR else program_desc.read_program(graph)
    if not program.signature.inputs or not program.signature.outputs:
        raise damaged(graph, "it has no feed or no fetch, so it is not an inference model")
    if any(op.kind == "matrix_nms" for op in program.operators):
        # Paddle 2 saved the number of candidates as the number of its results.
        outputs = tuple(map(_with_open_rows, program.signature.outputs))
        return replace(program, signature=replace(program.signature, outputs=outputs))
    return program


def _with_open_rows(tensor: TensorSpec) -> TensorSpec:
    return replace(tensor, shape=(OPEN, *tensor.shape[1:])) if tensor.shape else tensor


def is_detector(spec: ModelSpec) -> bool:
    """Whether it is a Paddle model with non-maximum suppression, or was compiled from one."""
    if spec.files.format is Format.OM:
        return bool((read_portable(spec.files.graph) or {}).get("is_detector"))
    if spec.files.format not in (Format.PADDLE, Format.PIR) or spec.signature is None:
        return False
    if any(tensor.has_lod for tensor in spec.signature.inputs):
        return False
    operators = read_program(spec.files.format, spec.files.graph).operators
    return any(op.kind in NMS_KINDS for op in operators)


def read_nodes(form: Format, staged: Path) -> list[OperatorNode]:
    """The operators of a program that `stage` laid out, each block's in the order that they run."""
    data, nodes = set[str](), []

    def marked(slots: Slots) -> Slots:
        return {
            slot: tuple(replace(each, is_data=each.name in data) for each in variables)
            for slot, variables in slots.items()
        }

    for node in (pir if form is Format.PIR else program_desc).read_nodes(staged.read_bytes()):
        if node.index is None:  # Inside a loop, its counter would be taken for data.
            nodes.append(node)
            continue
        node = replace(node, inputs=marked(node.inputs))
        reads_data = any(each.is_data for each in node.all_inputs) and node.kind not in SHAPE_ONLY
        if reads_data or node.kind in _READ_ANYTHING:
            data.update(each.name for each in node.all_outputs)
        nodes.append(replace(node, outputs=marked(node.outputs)))
    return nodes


def cut_program(form: Format, staged: Path, cuts: Mapping[int, ProgramCut]) -> None:
    """Changes a program that `stage` laid out. `cuts` go by the indices of their operators."""
    content = (pir if form is Format.PIR else program_desc).with_cuts(staged.read_bytes(), cuts)
    staged.unlink()  # It may be a link to the user's own file.
    staged.write_bytes(content)


def stage(files: ModelFiles, folder: Path, *, retag: bool = True) -> tuple[Path, Path]:
    """The graph and one combined weights file in `folder`, under the suffixes that tools go by.

    `retag` makes a program that Paddle 3.3 saved readable by 3.2 and by the converter.
    """
    graph = folder / ("model.json" if files.format is Format.PIR else "model.pdmodel")
    if files.format is Format.PIR:
        graph.write_bytes(pir.rewritten(files.graph, for_paddle_3_2=retag))
    else:
        graph.symlink_to(files.graph.absolute())
    weights = folder / "model.pdiparams"
    if len(files.weights) == 1:
        weights.symlink_to(files.weights[0].absolute())
    else:
        with weights.open("wb") as joined:
            for path in files.weights:
                with path.open("rb") as part:
                    shutil.copyfileobj(part, joined)
    return graph, weights
