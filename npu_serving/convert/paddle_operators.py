"""Puts our own ONNX form of each operator that was cut out of a Paddle program into its graph."""

from collections.abc import Sequence

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from npu_serving.convert.onnx_nodes import NodeBuilder, opset_of, sort_nodes
from npu_serving.convert.paddle_nms import nms_nodes
from npu_serving.convert.preparation.deformable import rewrite_deformable_convolution
from npu_serving.convert.preparation.facts import CannotRewrite, Facts
from npu_serving.formats.program import CUT_PREFIX, NMS_KINDS, CutOut


def put_back(model: ModelProto, cuts: Sequence[CutOut]) -> None:
    graph, opset = model.graph, opset_of(model)
    facts = Facts(
        helper.make_model(GraphProto(input=graph.output), opset_imports=model.opset_import)
    )
    for cut in cuts:
        if cut.kind in NMS_KINDS:
            _check_nms(cut, facts)
            graph.node.extend(nms_nodes(cut, opset))
        else:
            graph.node.extend(_deformable_convolution(cut, facts))
    for ends in (graph.input, graph.output):
        for value in [each for each in ends if each.name.startswith(CUT_PREFIX)]:
            ends.remove(value)
    for value in graph.output:
        for rows in value.type.tensor_type.shape.dim[:1]:
            rows.Clear()  # Paddle 2 saved a fixed number for the results of matrix_nms.
    del graph.value_info[:]
    sort_nodes(graph)


def _check_nms(cut: CutOut, facts: Facts) -> None:
    if cut.attributes.get("nms_eta", 1) < 1:
        raise CannotRewrite(f"its {cut.kind} has an nms_eta below 1")
    for name in cut.inputs:
        if facts.element_type(name) != TensorProto.FLOAT or facts.rank(name) != 3:
            raise CannotRewrite(f"the inputs of its {cut.kind} are not float32 with three axes")


def _deformable_convolution(cut: CutOut, facts: Facts) -> list[NodeProto]:
    """ONNX has DeformConv from opset 19, and the converter stops at 18."""
    settings, (image, weights, offsets, mask) = cut.attributes, cut.inputs
    node = helper.make_node(
        "DeformConv",
        [image, weights, offsets, "", mask],
        cut.outputs,
        strides=list(settings["strides"]),
        dilations=list(settings["dilations"]),
        pads=list(settings["paddings"]) * 2,
        group=settings["groups"],
        offset_group=settings["deformable_groups"],
    )
    graph = NodeBuilder(cut.name, facts.opset)
    return graph.deliver(rewrite_deformable_convolution(node, facts, graph), cut.outputs)
