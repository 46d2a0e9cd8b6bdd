"""Finds each tensor's shape in terms of the inputs' open sizes, node by node."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from math import prod

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper
from onnx.shape_inference import infer_node_outputs

from npu_serving.compiler.onnx_nodes import MOST_VALUES, SHAPE_ONLY, inputs_of, opset_of
from npu_serving.compiler.proofs import axes
from npu_serving.compiler.proofs.tensors import (
    ONE,
    Size,
    Sizes,
    TracedNode,
    TracedTensor,
    as_size,
    product,
)
from npu_serving.compiler.proofs.values import set_values

ROWS = "rows"


def input_shapes(model: ModelProto) -> dict[str, Sizes | None]:
    """An open first axis counts rows. Another open axis has a symbol for its name in the graph."""
    stored = {tensor.name for tensor in model.graph.initializer}
    shapes: dict[str, Sizes | None] = {}
    for feed in (each for each in model.graph.input if each.name not in stored):
        described, sizes = feed.type.tensor_type, []
        for number, axis in enumerate(described.shape.dim):
            symbol = f"axis {axis.dim_param or (feed.name, number)}" if number else ROWS
            sizes.append(Size(axis.dim_value) if axis.dim_value > 0 else Size(1, (symbol,)))
        shapes[feed.name] = tuple(sizes) if described.HasField("shape") else None
    return shapes


class SymbolicShapes:
    """Infers every tensor of a model from its inputs' shapes, and lists the nodes in order."""

    def __init__(self, model: ModelProto, inputs: Mapping[str, Sizes | None]) -> None:
        self._imports = list(model.opset_import)
        self._versions = {each.domain: each.version for each in model.opset_import}
        self._versions[""] = self._opset = opset_of(model)
        kinds = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
        self.tensors = {
            name: TracedTensor(kinds[name], inputs[name], is_data=True) for name in inputs
        }
        self.steps = list(self._follow(model.graph))

    def _follow(self, graph: GraphProto) -> Iterator[TracedNode]:
        for stored in graph.initializer:
            self.tensors.setdefault(stored.name, _stored(stored))
        for node in graph.node:
            step = self._step(node)
            if node.op_type == "Constant" and "value" in step.settings:
                self.tensors[node.output[0]] = _stored(step.settings["value"])
            elif step.kind == "If" and (condition := step.input(0).numbers):
                branch = step.settings["then_branch" if condition[0] else "else_branch"]
                yield from self._follow(branch)
                for name, result in zip(node.output, branch.output, strict=True):
                    identity = helper.make_node("Identity", [result.name], [name])
                    yield self._infer(self._step(identity))
            else:
                yield self._infer(step)

    def _step(self, node: NodeProto) -> TracedNode:
        inputs = [self.tensors.get(name, TracedTensor()) if name else None for name in node.input]
        read = (self.tensors.get(name, TracedTensor()) for name in inputs_of(node))
        is_data = node.op_type not in SHAPE_ONLY and any(each.is_data for each in read)
        outputs = [TracedTensor(is_data=is_data) for _ in node.output]
        return TracedNode(node, self._opset, inputs, outputs)

    def _infer(self, step: TracedNode) -> TracedNode:
        self._ask_onnx(step)
        if all(each.shape is not None for each in step.inputs if each):
            with suppress(LookupError, ValueError, TypeError, ZeroDivisionError):  # A broken node.
                _refine(step)
                set_values(step)
        self.tensors.update(zip(step.node.output, step.outputs, strict=True))
        return step

    def _ask_onnx(self, step: TracedNode) -> None:
        """ONNX knows each operator's shapes, and passes a named size through many of them."""
        node, sizes = step.node, dict[str, Size]()
        given = {name: each for name, each in zip(node.input, step.inputs, strict=True) if each}
        types = {name: _as_type(each, sizes) for name, each in given.items()}
        constants = {
            name: numpy_helper.from_array(each.value, name)
            for name, each in given.items()
            if each.value is not None and each.value.dtype != object
        }
        domain = "" if step.kind == node.op_type else node.domain
        try:
            schema = onnx.defs.get_schema(node.op_type, self._versions[domain], domain)
            found = infer_node_outputs(schema, node, types, constants, None, self._imports)
        except Exception:  # Its errors have no narrower base.
            return
        for name, output in zip(node.output, step.outputs, strict=True):
            described = found.get(name, TypeProto()).tensor_type
            output.kind = described.elem_type
            if described.HasField("shape"):
                output.shape = tuple(
                    Size(axis.dim_value)
                    if axis.HasField("dim_value")
                    else sizes.get(axis.dim_param) or Size.unknown()
                    for axis in described.shape.dim
                )


def _stored(stored: TensorProto) -> TracedTensor:
    tensor = TracedTensor(stored.data_type, tuple(map(Size, stored.dims)))
    if prod(stored.dims) <= MOST_VALUES and stored.data_type != TensorProto.STRING:
        with suppress(Exception):  # Its values are in another file, or were left out.
            if not stored.external_data:
                tensor.set_value(numpy_helper.to_array(stored))
    return tensor


def _as_type(tensor: TracedTensor, sizes: dict[str, Size]) -> TypeProto:
    """Each open size gets a name, which is added to `sizes`."""
    if tensor.shape is None:
        return helper.make_tensor_type_proto(tensor.kind, None)
    names = [str(size) if size.symbols else size.factor for size in tensor.shape]
    sizes |= {str(size): size for size in tensor.shape if size.symbols}
    return helper.make_tensor_type_proto(tensor.kind, names)


def _refine(step: TracedNode) -> None:
    """Sets the sizes that ONNX could not, since they come from a Shape node or a broadcast."""
    if step.kind in _FROM_VALUES:
        step.outputs[0].shape = _FROM_VALUES[step.kind](step)
    if step.kind not in axes.RULES or step.kind in ("Expand", "Tile"):
        return
    maps = axes.RULES[step.kind](step) or []
    for number, output in enumerate(step.outputs):
        kept: dict[int, list[Size]] = {}
        for tensor, own in zip(step.inputs, axes.for_output(step, maps, number), strict=False):
            for size, axis in zip(tensor.shape or () if tensor else (), own, strict=False):
                if axis is not None:
                    kept.setdefault(axis, []).append(size)
        if output.shape is not None and step.kind != "GatherElements":
            output.shape = tuple(
                _broadcast(kept[axis]) if size.symbols and axis in kept else size
                for axis, size in enumerate(output.shape)
            )


def _broadcast(sizes: Iterable[Size]) -> Size:
    """Two open sizes that meet are equal, unless the run fails or one of them is 1."""
    return min(sizes, key=lambda size: (size == ONE, size.number is None))


def _given(step: TracedNode, index: int) -> list[Size] | None:
    values = step.listed("", index)
    return None if values is None else list(map(as_size, values))


def _reshape(step: TracedNode) -> Sizes | None:
    old, sizes = step.input(0).shape or (), _given(step, 1)
    if sizes is None:
        return None
    if not step.settings.get("allowzero"):
        sizes = [old[axis] if size.number == 0 else size for axis, size in enumerate(sizes)]
    total, known = product(old), product(size for size in sizes if size.number != -1)
    if (rest := total.divided_by(known)) is None:
        left = [n for n in total.symbols if total.symbols.count(n) != known.symbols.count(n)]
        over = [name for name in known.symbols if name not in total.symbols]
        rest = Size.unknown(Size(1, (*left, *over), total.hidden | known.hidden))
    return tuple(rest if size.number == -1 else size for size in sizes)


def _flatten(step: TracedNode) -> Sizes:
    shape, axis = step.input(0).shape or (), step.settings.get("axis", 1)
    return product(shape[:axis]), product(shape[axis:])


def _expand(step: TracedNode) -> Sizes | None:
    if (sizes := _given(step, 1)) is None:
        return None
    old = step.input(0).shape or ()
    rank = max(len(old), len(sizes))
    aligned = ([*[ONE] * (rank - len(shape)), *shape] for shape in (old, sizes))
    return tuple(map(_broadcast, zip(*aligned, strict=True)))


def _concat(step: TracedNode) -> Sizes | None:
    axis, shape = step.axis(0), list(step.outputs[0].shape or ())
    parts = [(step.input(index).shape or ())[axis] for index in range(len(step.inputs))]
    if shape and len({each.symbols for each in parts}) == 1:
        shape[axis] = replace(parts[0], factor=sum(each.factor for each in parts))
    return tuple(shape) or None


def _tile(step: TracedNode) -> Sizes | None:
    repeats, old = _given(step, 1), step.input(0).shape or ()
    return None if repeats is None else tuple(a * b for a, b in zip(old, repeats, strict=True))


def _filled(step: TracedNode) -> Sizes | None:
    return None if (sizes := _given(step, 0)) is None else tuple(sizes)


def _range(step: TracedNode) -> Sizes | None:
    values = [step.input(index).value for index in range(3)]
    start, limit, stride = (None if each is None else each.item() for each in values)
    if (start, stride) == (0, 1) and isinstance(limit, Size):
        return (limit,)
    sizes = [each for each in (start, limit, stride) if isinstance(each, Size)]
    return (Size.unknown(*sizes),) if sizes else step.outputs[0].shape


def _slice(step: TracedNode) -> Sizes | None:
    if (spans := axes.slices(step)) is None:
        return None
    shape = list(step.input(0).shape or ())
    for axis, (start, end, stride) in spans.items():
        numbers, size = [each.number for each in (start, end, stride)], shape[axis].number
        if size is not None and None not in numbers:
            shape[axis] = Size(len(range(size)[slice(*numbers)]))
        elif numbers == [0, 1, 1] or (start.number == 0 and stride == ONE and end.symbols):
            shape[axis] = end  # A table that is cut to the length must be long enough.
        else:
            shape[axis] = Size.unknown(start, end, stride, shape[axis])
    return tuple(shape)


def _resize(step: TracedNode) -> Sizes | None:
    is_plain = step.has(3) and not step.settings.keys() & {"axes", "keep_aspect_ratio_policy"}
    if is_plain and (sizes := _given(step, 3)) is not None:
        return tuple(sizes)
    return step.outputs[0].shape or tuple(Size.unknown() for _ in range(step.input(0).rank))


_FROM_VALUES = {
    "Concat": _concat,
    "ConstantOfShape": _filled,
    "Expand": _expand,
    "Flatten": _flatten,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Tile": _tile,
}
