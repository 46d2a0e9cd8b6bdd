"""Builds the server's graph of a checkpoint, by the server's own code but with no weights.

Building it also checks every tensor's name and shape against the model's config.
"""

from collections.abc import Iterable
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from npu_serving.core.tensors import Array, Shape
from npu_serving.generation.checkpoint.tensors import ALL, TensorReader, weight_files
from npu_serving.generation.checkpoint.weights import Checkpoint, WeightShard
from npu_serving.generation.graph.arithmetic import Arithmetic
from npu_serving.generation.graph.builder import GraphBuilder
from npu_serving.generation.graph.encoder import build_encoder
from npu_serving.generation.graph.segment import DecoderSegment, Sublayer

_OPSET = 13


class _WeightlessReader(TensorReader):
    def read(self, name: str, *parts: slice) -> Array:
        return np.broadcast_to(np.float32(0), self.shape(name))[parts or ALL]


class _WeightlessBuilder(GraphBuilder):
    def __init__(self) -> None:
        super().__init__(BytesIO(), _OPSET)

    def large_weight(self, shape: Shape, dtype: Any, parts: Iterable[Array]) -> str:
        return self._new_name("weight")

    def outline(self) -> ModelProto:
        return helper.make_model(self._graph, opset_imports=[helper.make_opsetid("", self.opset)])


def decoder(folder: Path) -> ModelProto:
    checkpoint, builder = Checkpoint(folder, []), _WeightlessBuilder()
    checkpoint.tensors = _WeightlessReader(checkpoint.files)
    shape = checkpoint.shape
    body = [Sublayer(kind, layer) for layer in range(shape.layers) for kind in ("attention", "mlp")]
    arithmetic = Arithmetic(builder, False, False, shape.epsilon)
    shard = WeightShard(checkpoint, 0, 1)
    DecoderSegment(builder, arithmetic, shard, [*body, Sublayer("head", shape.layers)]).build()
    return builder.outline()


def encoder(folder: Path) -> ModelProto:
    builder = _WeightlessBuilder()
    build_encoder(builder, folder, _WeightlessReader(weight_files(folder)))
    return builder.outline()
