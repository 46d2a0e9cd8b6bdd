"""Lists the operators and opsets that `atc` parses, and moves or expands a node to fit them.

The list has the standard and quantising operators that CANN's ONNX plug-ins register, in
github.com/hicann: ops-nn e5c3fa932, ops-math c41933244 and ops-cv 6ae87653. Constant is built into
the parser (ge ffdcbc9f7).
"""

from typing import Any

import onnx
from onnx import NodeProto, TensorProto, TypeProto, helper
from onnx.inliner import inline_local_functions

from npu_serving.cann.releases import NEW_OPSETS
from npu_serving.compiler.onnx_nodes import (
    BECAME_INPUT,
    STANDARD_DOMAINS,
    all_graphs,
    all_nodes,
    attributes_of,
    rename_tensors,
)
from npu_serving.compiler.preparation.facts import CannotRewrite, GraphFacts

OLDEST_OPSET, NEWEST_OPSET = 11, 18
LAST_OPSETS = {"ReduceL1": 17, "ReduceL2": 17, "Scatter": 11, "Upsample": 16}
"""For the operators that stop short of the newest opset."""

_NEWEST_OPSET_AT_FIRST = 13
_OPERATORS = """
    Abs Acos Acosh Add AffineGrid And ArgMax ArgMin AscendAntiQuant AscendDequant AscendDequantS16
    AscendQuant AscendRequant AscendRequantS16 Asin Asinh Atan Atanh AveragePool BatchNormalization
    Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil Celu Clip
    Col2Im Compress Concat ConcatFromSequence Constant ConstantOfShape Conv ConvTranspose Cos Cosh
    CumSum DepthToSpace Det Div Dropout Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU
    Gather GatherElements GatherND Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater
    GreaterOrEqual GridSample HardSigmoid HardSwish Hardmax Identity If InstanceNormalization IsInf
    IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization
    LpPool MatMul Max MaxPool MaxRoiPool MaxUnpool Mean MeanVarianceNormalization Min Mish Mod Mul
    Multinomial Neg NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow RandomNormal
    RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape
    Resize ReverseSequence RoiAlign Round Scatter ScatterElements ScatterND Selu SequenceAt
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength Shape Shrink Sigmoid
    Sign Sin Sinh Size Slice Softmax SoftmaxCrossEntropyLoss Softplus Softsign SpaceToDepth Split
    SplitToSequence Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu Unique
    Unsqueeze Upsample Where Xor
"""
OPERATORS = frozenset(_OPERATORS.split())


_WITHOUT_EFFECT = {"allowzero", "num_outputs", "round_mode", "saturate"}
"""These matter only to empty tensors, uneven splits and 8-bit floats, which `atc` never gets."""
_OLD_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}


def newest_opset(toolkit_version: str) -> int:
    return _NEWEST_OPSET_AT_FIRST if NEW_OPSETS.is_missing_from(toolkit_version) else NEWEST_OPSET


def is_parsed(node: NodeProto, opset: int) -> bool:
    kind = node.op_type
    if node.domain not in STANDARD_DOMAINS or kind not in OPERATORS:
        return False
    is_standard = onnx.defs.has(kind)
    return opset <= LAST_OPSETS.get(kind, opset) and (onnx.defs.has(kind, opset) or not is_standard)


def expand(node: NodeProto, facts: GraphFacts) -> list[NodeProto]:
    """The body of the function by which ONNX defines the node's operator."""
    if node.domain not in STANDARD_DOMAINS or not onnx.defs.has(node.op_type, facts.opset):
        raise CannotRewrite("has no parser in atc")
    schema: Any = onnx.defs.get_schema(node.op_type, facts.opset)
    call = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
    call.attribute.extend(node.attribute)
    defaults = (each.default_value for each in schema.attributes.values())
    call.attribute.extend(d for d in defaults if d.name and d.name not in attributes_of(node))
    function = _definition(schema, call, facts)
    call.domain = function.domain = "definition"
    opsets = [*function.opset_import, helper.make_opsetid(call.domain, 1)]
    caller = helper.make_graph([call], "", [], [])
    model = helper.make_model(caller, opset_imports=opsets, functions=[function])
    graph = inline_local_functions(model).graph
    made = {name for each in all_nodes(graph) for name in each.output}
    made.update(value.name for each in all_graphs(graph) for value in each.input)
    rename_tensors(graph, {name: f"{node.name}/{name}" for name in made - {"", *node.output}})
    for number, each in enumerate(all_nodes(graph)):
        each.name = f"{node.name}/{each.op_type}_{number}"
    return list(graph.node)


def _definition(schema: Any, node: NodeProto, facts: GraphFacts) -> onnx.FunctionProto:
    body = b""
    if versions := [v for v in schema.function_opset_versions if v <= facts.opset]:
        body = schema.get_function_with_opset_version(max(versions))
    elif versions := [
        v for v in schema.context_dependent_function_opset_versions if v <= facts.opset
    ]:
        types = [facts.types.get(name, TypeProto()).SerializeToString() for name in node.input]
        body = schema.get_context_dependent_function_with_opset_version(
            max(versions), node.SerializeToString(), types
        )
    if not body:
        raise CannotRewrite("has no parser in atc")
    return onnx.FunctionProto.FromString(body)


def lower(node: NodeProto, facts: GraphFacts, opset: int) -> None:
    """Changes a node of an operator that `opset` has, so that it means the same there."""
    if opset >= facts.opset or not onnx.defs.has(node.op_type):
        return
    new, old = (onnx.defs.get_schema(node.op_type, each) for each in (facts.opset, opset))
    settings = attributes_of(node)
    moved, since = BECAME_INPUT.get(node.op_type, ("", 0))
    if opset < since <= facts.opset and node.input[1:]:
        if node.input[1] and (axes := facts.value(node.input[1])) is None:
            raise CannotRewrite(f"has computed axes, which opset {opset} lacks")
        if node.input.pop() and axes is not None and axes.size:
            node.attribute.append(helper.make_attribute(moved, axes.ravel().tolist()))
    if any(node.input[old.max_input :]) or settings.get("mode") == "wrap":
        raise CannotRewrite(f"has an input or a mode that opset {opset} lacks")
    del node.input[old.max_input :]
    for name, formal in zip(node.input, old.inputs, strict=False):
        kind = TensorProto.DataType.Name(facts.element_type(name)).lower()
        if facts.element_type(name) and f"tensor({kind})" not in formal.types:
            raise CannotRewrite(f"reads {kind}, which it cannot in opset {opset}")
    for attribute in list(node.attribute):
        name = attribute.name
        if node.op_type == "GridSample" and settings.get(name) in _OLD_GRID_MODES:
            attribute.s = _OLD_GRID_MODES[settings[name]].encode()
        elif name not in old.attributes:
            if not (name in _WITHOUT_EFFECT or _is_default(new, name, settings[name])):
                raise CannotRewrite(f"has {name}={settings[name]}, which opset {opset} lacks")
            node.attribute.remove(attribute)


def _is_default(schema: Any, name: str, value: Any) -> bool:
    if name == "dilations":
        return set(value) == {1}
    default = NodeProto(attribute=[schema.attributes[name].default_value])
    return bool(attributes_of(default).get(name) == value)
