"""Proves that no input can make a graph crash, hang, or take much more memory than its own."""

from onnx import ModelProto, TensorProto, helper

from npu_serving.compiler.onnx_nodes import FLOATS, REDUCTIONS, is_sized_by_data
from npu_serving.compiler.proofs.axes import ELEMENTWISE
from npu_serving.compiler.proofs.shapes import ROWS, SymbolicShapes, input_shapes
from npu_serving.compiler.proofs.tensors import TracedNode, TracedTensor, product

_PLAIN = """
    ArgMax ArgMin AveragePool BatchNormalization Concat Constant Conv Flatten Gather Gemm
    GlobalAveragePool GlobalMaxPool LayerNormalization LogSoftmax MatMul MaxPool Reshape Shape Slice
    Softmax Split Squeeze Transpose Unsqueeze ai.onnx.ml::LinearRegressor ai.onnx.ml::Normalizer
    ai.onnx.ml::Scaler
"""
_TOTAL = ELEMENTWISE | {*REDUCTIONS, *_PLAIN.split()}
"""Each gives an answer or an error for all values, in a time that the shapes decide."""
_MOST_FIXED_BYTES = 8 << 20
"""Of the tensors that do not grow with the rows."""


def bytes_for_a_row(model: ModelProto) -> int | None:
    """The most that a run computes for each row. None if the graph does not prove a bound.

    Only the first axis may be open: two open axes can multiply, and an empty one hides the other.
    """
    shapes = SymbolicShapes(model, input_shapes(model))
    if not all(map(_is_bounded, shapes.tensors.values())) or not all(map(_is_total, shapes.steps)):
        return None
    made = [output for step in shapes.steps for output in step.outputs]
    for_a_row = sum(_bytes(each) for each in made if any(size.symbols for size in each.shape or ()))
    return for_a_row if sum(map(_bytes, made)) - for_a_row <= _MOST_FIXED_BYTES else None


def _is_bounded(tensor: TracedTensor) -> bool:
    symbols = [name for size in tensor.shape or () for name in size.symbols]
    is_numeric = tensor.kind not in (TensorProto.UNDEFINED, TensorProto.STRING)
    return is_numeric and tensor.shape is not None and symbols in ([], [ROWS])


def _is_total(step: TracedNode) -> bool:
    if is_sized_by_data(step.node, [bool(each and each.is_data) for each in step.inputs]):
        return False
    if step.kind in ("Div", "Mod") and step.input(0).kind not in FLOATS:
        # The processor traps on a division by 0, and on that of the least integer by -1.
        return all(divisor > 0 for divisor in step.input(1).numbers or [0])
    return step.kind in _TOTAL


def _bytes(tensor: TracedTensor) -> int:
    itemsize: int = helper.tensor_dtype_to_np_dtype(tensor.kind).itemsize
    return itemsize * product(tensor.shape or ()).factor
