"""Infers the types, shapes and constant values of a graph's tensors before it runs."""

from contextlib import suppress
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper
from onnx.shape_inference import infer_shapes

from npu_serving.compiler.onnx_nodes import (
    MOST_VALUES,
    all_graphs,
    all_nodes,
    attributes_of,
    evaluate_node,
    opset_of,
)
from npu_serving.compiler.proofs.shapes import SymbolicShapes, input_shapes
from npu_serving.compiler.proofs.tensors import TracedTensor
from npu_serving.core.tensors import OPEN, Array, Shape


class CannotRewrite(Exception):
    """Says that no form of a node suits `atc`. The message ends a sentence about the node."""


class GraphFacts:
    """Gives the types, shapes and small constants of a model whose weights are inputs."""

    def __init__(self, model: ModelProto) -> None:
        self._model, self.opset = model, opset_of(model)
        inferred = infer_shapes(model, data_prop=True).graph
        self.types: dict[str, TypeProto] = {}
        self._stored: dict[str, TensorProto] = {}
        for graph in all_graphs(inferred):
            self.types |= {v.name: v.type for v in (*graph.input, *graph.value_info, *graph.output)}
            for tensor in graph.initializer:
                self._stored[tensor.name] = tensor
                described = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
                self.types[tensor.name] = described
        self._producers = {name: node for node in all_nodes(inferred) for name in node.output}
        self._values: dict[str, Array | None] = {}

    def element_type(self, name: str) -> int:
        """0 for what is no tensor, or is not known."""
        return int(self.types.get(name, TypeProto()).tensor_type.elem_type)

    def dtype(self, name: str) -> np.dtype[Any]:
        if not self.element_type(name):
            raise CannotRewrite(f"reads {name!r}, whose type is not known")
        return np.dtype(helper.tensor_dtype_to_np_dtype(self.element_type(name)))

    def shape(self, name: str) -> Shape | None:
        tensor = self.types.get(name, TypeProto()).tensor_type
        if not tensor.HasField("shape"):
            return None
        return tuple(
            axis.dim_value if axis.HasField("dim_value") else OPEN for axis in tensor.shape.dim
        )

    def rank(self, name: str) -> int:
        if (shape := self.shape(name)) is None:
            raise CannotRewrite(f"reads {name!r}, whose number of axes is not known")
        return len(shape)

    def size(self, name: str, axis: int) -> int:
        shape = self.shape(name)
        return shape[axis] if shape else OPEN

    def has_same_size(self, first: str, second: str, axis: int) -> bool:
        """Whether two tensors agree in one axis for every request."""
        if OPEN != self.size(first, axis) == self.size(second, axis):
            return True
        tensors = self._symbolic.tensors
        shapes = [tensors.get(name, TracedTensor()).shape for name in (first, second)]
        return bool(shapes[0] and shapes[1] and shapes[0][axis] == shapes[1][axis])

    @cached_property
    def _symbolic(self) -> SymbolicShapes:
        return SymbolicShapes(self._model, input_shapes(self._model))

    def value(self, name: str) -> Array | None:
        """None unless it is small, and the same for every input."""
        if name not in self._values:
            self._values[name] = None
            with suppress(Exception):  # It is an input, or its values were left out.
                self._values[name] = self._evaluate(name)
        return self._values[name]

    def _evaluate(self, name: str) -> Array | None:
        if prod(self.shape(name) or ()) > MOST_VALUES:
            return None
        if name in self._stored:
            return numpy_helper.to_array(self._stored[name])
        node = self._producers[name]
        if node.op_type in ("Shape", "Size"):
            return self._measure(node)
        inputs = {each: known for each in node.input if (known := self.value(each)) is not None}
        if len(inputs) < len(set(filter(None, node.input))):
            return None
        results = evaluate_node(node, self.opset, inputs)
        return results[list(node.output).index(name)] if results else None

    def _measure(self, node: NodeProto) -> Array | None:
        shape, part = self.shape(node.input[0]), attributes_of(node)
        if shape is None or OPEN in (sizes := shape[part.get("start") : part.get("end")]):
            return None
        return np.array(sizes if node.op_type == "Shape" else prod(sizes), np.int64)
