"""Defines the built-in models: one for each way that an `.om` takes shapes, and two more."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser

from npu_serving.core.pools import Pools
from npu_serving.core.spec import EngineOptions, ModelSpec
from npu_serving.core.tensors import Array, Shape, Shapes
from npu_serving.formats import read_model


def made_up(shape: Sequence[int]) -> Array:
    """Returns values between -0.4 and 0.4 that are the same on every host."""
    # No random generator, whose stream may change: a copied cache must still match.
    values = (np.arange(np.prod(shape)) * 37 % 101 - 50) / 128
    return values.reshape(shape).astype(np.float32)


@dataclass(frozen=True)
class BuiltInModel:
    name: str
    graph: str
    """In ONNX's text form."""
    weights: dict[str, Shape]
    samples: tuple[Shapes, ...]
    """Large before small, so that anything left in a reused buffer would show."""
    options: dict[str, Any] = field(default_factory=dict)

    def save(self, folder: Path, cache_dir: Path) -> ModelSpec:
        model = onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["": 11]> {self.graph}')
        for name, shape in self.weights.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(made_up(shape), name))
        path = folder / f"{model.graph.name}.onnx"
        onnx.save(model, path)
        options = EngineOptions(cache_dir, max_batch_size=1, checks_each_run=False, **self.options)
        return read_model(path, self.name, options)


BUILT_IN = (
    BuiltInModel(
        "fixed shape",
        """dense (float[2, 16] x) => (float[2, 8] y) {
            sums = MatMul(x, w)
            y = Tanh(sums)
        }""",
        weights={"w": (16, 8)},
        samples=({"x": (2, 16)}, {"x": (2, 16)}),
        options={"pools": Pools(pinned=0)},  # So that copies from unpinned memory are tried too.
    ),
    BuiltInModel(
        "batch gears",
        """convolution (float[N, 3, 16, 16] image) => (float[N, 8, 1, 1] features) {
            maps = Conv<kernel_shape = [3, 3]>(image, kernels)
            active = Relu(maps)
            features = GlobalAveragePool(active)
        }""",
        weights={"kernels": (8, 3, 3, 3)},
        samples=tuple({"image": (rows, 3, 16, 16)} for rows in (4, 3, 1)),
        options={"batch_gears": (1, 4)},
    ),
    BuiltInModel(
        "image-size gears",
        """filter (float[1, 3, H, W] image) => (float[1, 2, H, W] maps) {
            maps = Conv<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(image, kernels)
        }""",
        weights={"kernels": (2, 3, 3, 3)},
        samples=({"image": (1, 3, 32, 48)}, {"image": (1, 3, 16, 32)}),
        options={
            "atc_options": ("--input_shape=image:1,3,-1,-1", "--dynamic_image_size=16,32;32,48")
        },
    ),
    BuiltInModel(
        "length gears",
        """embedding (int64[N, L] ids) => (float[N, L, 8] tokens) {
            vectors = Gather(table, ids)
            tokens = MatMul(vectors, w)
        }""",
        weights={"table": (64, 16), "w": (16, 8)},
        samples=tuple({"ids": (1, length)} for length in (32, 20, 5)),
        options={"shape_gears": ({"ids": (-1, 16)}, {"ids": (-1, 32)})},
    ),
    # The mean rules out padding. A chip with no ranges gets gears, which these lengths fit.
    BuiltInModel(
        "any length",
        """centring (float[N, L] x) => (float[N, L] y) {
            mean = ReduceMean<axes = [1]>(x)
            y = Sub(x, mean)
        }""",
        weights={},
        samples=tuple({"x": (1, length)} for length in (64, 128, 32)),
    ),
    BuiltInModel(
        "fp32 product",
        """products (float[1, 16, 16, 16] x)
            => (float[1, 16, 16, 16] product, float[1, 16, 14, 14] convolution) {
            product = MatMul(x, w)
            convolution = Conv<kernel_shape = [3, 3]>(x, kernels)
        }""",
        weights={"w": (16, 16), "kernels": (16, 16, 3, 3)},
        samples=({"x": (1, 16, 16, 16)},),
        options={"precision": "fp32"},
    ),
    # The first two boxes overlap, and the last scores too low. No rounding can change that.
    BuiltInModel(
        "detector",
        """detector (float[1, 4, 8] features) => (float[1, 4, 4] boxes, int64[K, 3] kept) <
            float[4, 4] anchors = {0, 0, 30, 30, 1, 1, 31, 31, 40, 0, 70, 30, 0, 40, 30, 70},
            float[1, 1, 4] priors = {20, 30, 40, 0},
            int64[1] most = {4}, float[1] overlap = {0.4}, float[1] least = {10}
        > {
            offsets = MatMul(features, w)
            boxes = Add(offsets, anchors)
            noise = ReduceMean<axes = [1]>(offsets)
            scores = Add(noise, priors)
            kept = NonMaxSuppression(boxes, scores, most, overlap, least)
        }""",
        weights={"w": (8, 4)},
        samples=({"features": (1, 4, 8)}, {"features": (1, 4, 8)}),
    ),
)
