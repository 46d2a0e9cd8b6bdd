"""What can be known of a graph's tensors before it runs: types, shapes and constant values."""

from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper
from onnx.shape_inference import infer_shapes

from npu_serving.convert.onnx_nodes import all_graphs, all_nodes, attributes_of, opset_of
from npu_serving.core.tensors import OPEN, Array, Shape

MOST_VALUES = 64
"""A tensor with more values is a weight. Rewriting needs its shape, and never its values."""


class CannotRewrite(Exception):
    """A node has no form that `atc` reads rightly. The message ends a sentence about the node."""


class Facts:
    """The types, shapes and small constants of a model whose weights are listed as inputs."""

    def __init__(self, model: ModelProto) -> None:
        self.opset = opset_of(model)
        inferred = infer_shapes(model, data_prop=True).graph
        self.types: dict[str, TypeProto] = {}
        self._stored: dict[str, TensorProto] = {}
        for graph in all_graphs(inferred):
            self.types |= {v.name: v.type for v in (*graph.input, *graph.value_info, *graph.output)}
            for tensor in graph.initializer:
                self._stored[tensor.name] = tensor
                self.types[tensor.name] = helper.make_tensor_type_proto(
                    tensor.data_type, tensor.dims
                )
        self._makers = {name: node for node in all_nodes(inferred) for name in node.output}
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

    def value(self, name: str) -> Array | None:
        """None unless it is small, and the same for every input."""
        if name not in self._values:
            self._values[name] = None
            with suppress(Exception):  # The evaluator's errors have no narrower base.
                self._values[name] = self._evaluate(name)
        return self._values[name]

    def _evaluate(self, name: str) -> Array | None:
        from onnx.reference import ReferenceEvaluator

        if prod(self.shape(name) or ()) > MOST_VALUES:
            return None
        if name in self._stored:
            return numpy_helper.to_array(self._stored[name])
        node = self._makers[name]
        if node.op_type in ("Shape", "Size"):
            return self._measure(node)
        inputs = {each: self.value(each) for each in node.input if each}
        if any(each is None for each in inputs.values()):
            return None
        results: Any = ReferenceEvaluator(node, opsets={"": self.opset}).run([name], inputs)
        return np.asarray(results[0])

    def _measure(self, node: NodeProto) -> Array | None:
        shape, part = self.shape(node.input[0]), attributes_of(node)
        if shape is None or OPEN in (sizes := shape[part.get("start") : part.get("end")]):
            return None
        return np.array(sizes if node.op_type == "Shape" else prod(sizes), np.int64)
