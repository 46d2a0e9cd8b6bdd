"""The graph that the server builds from a checkpoint, drawn by its own code but with no weights.

Drawing it also holds every tensor's name and shape to the model's config.
"""

from collections.abc import Iterable
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from npu_serving.core.tensors import Array, Shape
from npu_serving.generation.checkpoint.tensors import ALL, Tensors, weight_files
from npu_serving.generation.checkpoint.weights import Checkpoint, WeightShard
from npu_serving.generation.graph.arithmetic import Arithmetic
from npu_serving.generation.graph.builder import GraphBuilder
from npu_serving.generation.graph.encoder import draw_encoder
from npu_serving.generation.graph.segment import DecoderSegment, Sublayer

_OPSET = 13


class _HollowTensors(Tensors):
    def read(self, name: str, *parts: slice) -> Array:
        return np.broadcast_to(np.float32(0), self.shape(name))[parts or ALL]


class _HollowSketch(GraphBuilder):
    def __init__(self) -> None:
        super().__init__(BytesIO(), _OPSET)

    def large_weight(self, shape: Shape, dtype: Any, parts: Iterable[Array]) -> str:
        return self._new_name("weight")

    def outline(self) -> ModelProto:
        return helper.make_model(self._graph, opset_imports=[helper.make_opsetid("", self.opset)])


def decoder(folder: Path) -> ModelProto:
    checkpoint, builder = Checkpoint(folder, []), _HollowSketch()
    checkpoint.tensors = _HollowTensors(checkpoint.files)
    shape = checkpoint.shape
    body = [Sublayer(kind, layer) for layer in range(shape.layers) for kind in ("attention", "mlp")]
    arithmetic, share = (
        Arithmetic(builder, False, False, shape.epsilon),
        WeightShard(checkpoint, 0, 1),
    )
    DecoderSegment(builder, arithmetic, share, [*body, Sublayer("head", shape.layers)]).draw()
    return builder.outline()


def encoder(folder: Path) -> ModelProto:
    builder = _HollowSketch()
    draw_encoder(builder, folder, _HollowTensors(weight_files(folder)))
    return builder.outline()
