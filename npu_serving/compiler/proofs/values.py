"""Works out the small tensors that do not depend on a request's values: constants and shapes."""

from typing import Any

import numpy as np
from onnx import NodeProto, helper

from npu_serving.compiler.onnx_nodes import MOST_VALUES, evaluate_node, subgraphs
from npu_serving.compiler.proofs.axes import ELEMENTWISE
from npu_serving.compiler.proofs.tensors import ONE, Size, Term, TracedNode, as_size, product
from npu_serving.core.tensors import Array

MOVES = frozenset({"Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
"""These only move the elements of their first input."""
_PICKS = MOVES | {"Concat", "Gather", "Slice", "Split", "Tile"}


def evaluate(step: TracedNode, inputs: list[Any]) -> list[Array] | None:
    """The node's outputs, by ONNX's reference implementation. None if that fails."""
    names = [f"input_{n}" if each else "" for n, each in enumerate(step.inputs)]
    node = NodeProto(op_type=step.kind, input=names, output=step.node.output)
    node.attribute.extend(step.node.attribute)
    feeds = {name: values for name, values in zip(names, inputs, strict=True) if name}
    return evaluate_node(node, step.opset, feeds)


def set_values(step: TracedNode) -> None:
    for output, value in zip(step.outputs, _values(step) or (), strict=False):
        if value.size <= MOST_VALUES:
            output.set_value(_simplest(value, output.kind))
            output.shape = tuple(map(Size, value.shape))
    source, result = step.input(0), step.outputs[0]
    if step.kind in MOVES | {"Slice", "Tile"} and source.uniform is not None:
        result.uniform = source.uniform
    elif step.kind == "ConstantOfShape":
        filled = evaluate(step, [np.zeros(0, np.int64)])
        result.uniform = filled[0] if filled else None
    result.indices = _indices(step)
    if step.kind == "Concat":
        columns = zip(step.node.input, result.indices, strict=False)
        result.other_columns = tuple(name for name, terms in columns if not terms)


def _values(step: TracedNode) -> list[Array] | None:
    shape = step.input(0).shape
    if step.kind in ("Shape", "Size") and shape is not None:
        part = shape[step.settings.get("start") : step.settings.get("end")]
        return [np.array(part if step.kind == "Shape" else product(shape), object)]
    if subgraphs(step.node):  # They may read more than its inputs.
        return None
    given = [each for each in step.inputs if each]
    sizes = (size.number or 1 for output in step.outputs for size in output.shape or ())
    if any(each.value is None for each in given) or product(map(Size, sizes)).factor > MOST_VALUES:
        return None
    if "Random" in step.kind or step.kind in ("Bernoulli", "Dropout", "Multinomial"):
        return None
    values = [each and each.value for each in step.inputs]
    if all(each.numbers is not None for each in given):
        return evaluate(step, values)
    if step.kind in _PICKS:
        return _picked(step, values)
    if step.kind in ELEMENTWISE:
        present = [each for each in values if each is not None]
        each_element = np.frompyfunc(lambda *own: _element(step, own), len(present), 1)
        return [np.array(each_element(*present), object)]
    if step.kind == "ReduceProd" and step.input(0).rank == 1:
        whole = product(map(as_size, values[0]))  # type: ignore[arg-type]
        return [np.array([whole] if step.settings.get("keepdims", 1) else whole, object)]
    return None


def _picked(step: TracedNode, values: list[Any]) -> list[Array] | None:
    """The node is run on the elements' numbers, which then say which element went where."""
    elements: list[Any] = []
    count = len(values) if step.kind == "Concat" else 1
    if any(each and each.numbers is None for each in step.inputs[count:]):
        return None
    for index, own in enumerate(values[:count]):
        values[index] = np.arange(len(elements), len(elements) + own.size).reshape(own.shape)
        elements += own.ravel().tolist()
    table = np.array(elements, object)
    return [np.array(table[each], object) for each in evaluate(step, values) or ()] or None


def _element(step: TracedNode, own: tuple[Any, ...]) -> Any:
    """One element of an elementwise result, where some of the operands may be sizes."""
    sizes = [each for each in own if isinstance(each, Size)]
    kinds = [helper.tensor_dtype_to_np_dtype(each.kind) for each in step.inputs if each]
    if step.kind == "Where" and not isinstance(own[0], Size):
        return own[1] if own[0] else own[2]
    if not sizes:
        given = iter(np.array(each, kind) for each, kind in zip(own, kinds, strict=True))
        results = evaluate(step, [each and next(given) for each in step.inputs])
        return results[0].item() if results else Size.unknown()
    is_whole = all(isinstance(each, Size) or float(each).is_integer() for each in own)
    result: Any = None
    if step.kind == "Identity" or (step.kind == "Cast" and _holds_sizes(step.outputs[0].kind)):
        result = own[0]
    elif is_whole and len(own) == 2:
        result = _arithmetic(step.kind, *map(as_size, own))
    return Size.unknown(*sizes) if result is None else result


def _holds_sizes(kind: int) -> bool:
    return bool(helper.tensor_dtype_to_np_dtype(kind).itemsize >= 4)


def _arithmetic(kind: str, first: Size, second: Size) -> Size | bool | None:
    if kind == "Mul":
        return first * second
    if kind == "Div":
        return first.divided_by(second)
    if kind in ("Add", "Sub") and second.number == 0:
        return first
    if kind == "Add" and first.number == 0:
        return second
    if kind == "Max" and ONE in (first, second) and first.factor * second.factor > 0:
        return first * second  # An empty tensor is never batched or padded.
    if kind == "Equal" and first == second:
        return True
    # Exporters ask whether a size is -1, which no real size is.
    if kind == "Equal" and -1 in (first.number, second.number):
        return False if first.factor * second.factor < 0 else None
    return None


def _simplest(value: Array, kind: int) -> Array:
    """With numbers in place of the sizes that are fixed."""
    if value.dtype != object:
        return value
    plain = [
        each.factor if isinstance(each, Size) and not each.symbols else each for each in value.flat
    ]
    is_fixed = kind and not any(isinstance(each, Size) for each in plain)
    dtype = helper.tensor_dtype_to_np_dtype(kind) if is_fixed else object
    return np.array(plain, dtype).reshape(value.shape)


def _indices(step: TracedNode) -> tuple[tuple[Term, ...], ...]:
    """Follows the indices with which `mask[rows, columns]` is exported, back to their Ranges."""
    first, second = step.input(0), step.input(1)
    if step.kind == "Range" and first.numbers == [0] and step.input(2).numbers == [1]:
        return ((Term(as_size(second.value.item()), ONE),),) if second.value is not None else ()
    if step.kind == "Concat" and step.axis(0) == first.rank - 1:
        columns = [step.input(index) for index in range(len(step.inputs))]
        is_plain = all(len(c.indices) <= 1 and (c.shape or ())[-1:] == (ONE,) for c in columns)
        if not (is_plain and any(each.indices for each in columns)):
            return ()
        return tuple(each.indices[0] if each.indices else () for each in columns)
    if step.kind == "Add" and len(first.indices) == len(second.indices) == 1:
        return (first.indices[0] + second.indices[0],)
    if len(first.indices) != 1:
        return ()
    if step.kind == "Mul" and second.value is not None and second.value.size == 1:
        by = second.value.item()
        if isinstance(by, Size | int):
            terms = tuple(Term(each.limit, each.stride * as_size(by)) for each in first.indices[0])
            return (terms,)
    return first.indices if step.kind in MOVES else ()
