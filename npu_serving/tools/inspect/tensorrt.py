"""Judges whether TensorRT takes a model: by its own parser if it is installed, or by a table.

The table lists what is marked as supported in docs/operators.md of github.com/onnx/onnx-tensorrt,
at 96e7811.
"""

import json
from dataclasses import replace
from importlib import util
from pathlib import Path

from onnx import ModelProto

from npu_serving.compiler.onnx_nodes import operator_of
from npu_serving.compiler.to_onnx import to_onnx
from npu_serving.core.children import python_module, run_child
from npu_serving.core.errors import bad_setup, one_line
from npu_serving.core.spec import Format
from npu_serving.generation.checkpoint.files import Kind
from npu_serving.generation.tensor_models import read_tensor_model
from npu_serving.tools.inspect import onnx_facts
from npu_serving.tools.inspect.subject import InspectedModel
from npu_serving.tools.inspect.verdict import (
    CONVERTER,
    Obstacle,
    TargetVerdict,
    converted,
    remedy_for,
)

_TABLE = "the table in onnx-tensorrt's docs/operators.md (release 10.1)"
_OPSETS = range(9, 21)
_OPERATORS = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast
    CastLike Ceil Celu Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum
    DeformConv DepthToSpace DequantizeLinear Div Dropout Einsum Elu Equal Erf Exp Expand EyeLike
    Flatten Floor GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool
    GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization HardSigmoid HardSwish Hardmax
    Identity If ImageScaler InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu
    Less LessOrEqual Log LogSoftmax Loop LpNormalization LpPool MatMul Max MaxPool Mean
    MeanVarianceNormalization Min Mish Mod Mul Neg NonMaxSuppression NonZero Not OneHot Or PRelu Pad
    ParametricSoftplus Pow QuantizeLinear RNN RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence
    RoiAlign Round ScaledTanh Scan Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign
    Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh
    ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample Where Xor
"""


_TARGET = "TensorRT"
_TIMEOUT_SECONDS = 600
_STILL_SERVES = "under --use_trt such nodes run on CUDA or the CPU, so the model still serves"
_UNTRIED = "this use of TensorRT's parser has never been tried with a real TensorRT"
_NAMES_ONLY = "a table knows names only; the compiler may still refuse a type, shape or attribute"


def judge(inspected: InspectedModel) -> TargetVerdict:
    model: ModelProto | list[Obstacle]
    if inspected.is_checkpoint or inspected.spec.files.format is Format.ONNX:
        model, spec = inspected.outline, None
    elif inspected.spec.files.format is Format.OM:
        raise bad_setup(f"{inspected.path} runs only on an Ascend card; give its source")
    else:
        spec = inspected.spec
        model = converted(spec)
    if isinstance(model, list):
        return TargetVerdict(_TARGET, CONVERTER, model)
    if inspected.kind is Kind.DECODER:
        verdict = _by_table(model, "the parser is not run on a decoder's safetensors")
    elif not util.find_spec("tensorrt"):
        verdict = _by_table(model, "the tensorrt package is not installed")
    else:
        verdict = _by_parser(model, to_onnx(spec).path if spec else _onnx_file(inspected))
    return replace(verdict, notes=[_STILL_SERVES] * bool(verdict.obstacles) + verdict.notes)


def _onnx_file(inspected: InspectedModel) -> Path:
    return read_tensor_model(inspected.path, inspected.name, inspected.options).files.graph


def _by_table(model: ModelProto, why: str) -> TargetVerdict:
    # The parser opens up a model's own functions, so it is their nodes that count.
    functions = {f"{each.domain}::{each.name}" for each in model.functions}
    known = {*_OPERATORS.split(), *functions}
    obstacles = [
        Obstacle("the table lacks it", remedy_for(operator), operator, nodes)
        for operator, nodes in onnx_facts.nodes_by_operator(model).items()
        if operator not in known
    ]
    notes, first, last = [_NAMES_ONLY, why], _OPSETS[0], _OPSETS[-1]
    if (opset := onnx_facts.opsets(model).get(onnx_facts.STANDARD, first)) not in _OPSETS:
        notes.insert(0, f"the table covers opsets {first} to {last}, and the model has {opset}")
    return TargetVerdict(_TARGET, _TABLE, obstacles, notes)


def _by_parser(model: ModelProto, path: Path) -> TargetVerdict:
    command = python_module("npu_serving.tools.inspect.tensorrt_child", str(path))
    child = run_child(command, timeout=_TIMEOUT_SECONDS)
    if child.status:
        error_line = one_line((child.stderr.strip().splitlines() or [child.ending])[-1], 200)
        return _by_table(model, f"TensorRT is installed, but its parser failed: {error_line}")
    answer = json.loads(child.stdout.splitlines()[-1])
    refused: dict[tuple[str | None, str], list[str]] = {}
    for index, text in answer["errors"]:
        node = model.graph.node[index] if 0 <= index < len(model.graph.node) else None
        nodes = refused.setdefault((node and operator_of(node), one_line(text)), [])
        nodes += [onnx_facts.label_of(node)] if node else []
    obstacles = [
        Obstacle(reason, remedy_for(operator or ""), operator, nodes)
        for (operator, reason), nodes in refused.items()
    ]
    source = f"the parser of TensorRT {answer['version']}"
    return TargetVerdict(_TARGET, source, obstacles, [_UNTRIED])
