"""Adds norms and projections to a graph, in the precision that was asked for."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from npu_serving.core.tensors import Array
from npu_serving.generation.checkpoint.weights import Projection
from npu_serving.generation.graph.builder import GraphBuilder

ROWS, TOKENS = "rows", "tokens"
_ELEMENTS_AT_ONCE = 4 << 20
_INT8_BLOCK = 32


class Arithmetic:
    """Adds the nodes whose form depends on the precision."""

    def __init__(
        self,
        builder: GraphBuilder,
        is_half: bool,
        is_int8: bool,
        epsilon: float,
        is_exact: bool = True,
    ) -> None:
        """`is_exact` says that the device multiplies float32 matrices without rounding them."""
        self.is_half, self.rounds_products = is_half, is_half or not is_exact
        self.dtype: Any = np.float16 if is_half else np.float32
        """Of matrices and the cache. Norms, softmax and the residual stay in float32."""
        self._builder = builder
        self._is_int8, self._epsilon = is_int8, epsilon

    def narrow(self, value: str) -> str:
        return self._builder.cast(value, np.float16) if self.is_half else value

    def widen(self, value: str) -> str:
        return self._builder.cast(value, np.float32) if self.is_half else value

    def norm(self, value: str, weight: Array | None) -> str:
        """RMSNorm, from float32 to float32. With no weight there is none."""
        if weight is None:
            return value
        op = self._builder.op
        rms = self._half_rms(value) if self.is_half else self._rms(value)
        return op("Mul", op("Div", value, rms), self._builder.weight(weight, np.float32))

    def project(self, value: str, projection: Projection) -> str:
        builder, op = self._builder, self._builder.op
        result = op("MatMul", value, self._matrix(projection))
        if projection.bias is not None:
            result = op("Add", result, builder.weight(projection.bias, self.dtype))
        if factors := projection.low_rank:
            down, up, owners = (builder.weight(each, self.dtype) for each in factors)
            chosen = builder.input("adapters", self.dtype, (ROWS, 1, len(factors.owners)))
            own = op("Mul", op("MatMul", value, down), op("MatMul", chosen, owners))
            result = op("Add", result, op("MatMul", own, up))
        return result

    def project_wide(self, value: str, projection: Projection) -> str:
        """Gives float32, in which it adds the bias: in float16 a large one would hide the rest."""
        result = self.widen(self.project(value, projection._replace(bias=None)))
        if projection.bias is None:
            return result
        return self._builder.op("Add", result, self._builder.weight(projection.bias, np.float32))

    def _rms(self, value: str) -> str:
        """In the form that ONNX Runtime fuses."""
        op, number = self._builder.op, self._number
        mean = self._builder.reduce("ReduceMean", op("Pow", value, number(2)))
        return op("Sqrt", op("Add", mean, number(self._epsilon)))

    def _half_rms(self, value: str) -> str:
        """A card may do this in float16 too, where a value past 256 cannot be squared."""
        op, number = self._builder.op, self._number
        most = op("Max", self._builder.reduce("ReduceMax", op("Abs", value)), number(1e-3))
        small, floor = op("Div", value, most), op("Div", number(math.sqrt(self._epsilon)), most)
        mean = self._builder.reduce("ReduceMean", op("Mul", small, small))
        return op("Mul", most, op("Sqrt", op("Add", mean, op("Mul", floor, floor))))

    def _number(self, value: float) -> str:
        return self._builder.constant(value, np.float32)

    def _matrix(self, projection: Projection) -> str:
        builder, shape = self._builder, (projection.inputs, projection.outputs)
        if not self._is_int8:
            return builder.large_weight(shape, self.dtype, _parts(projection))
        block, scales = math.gcd(projection.inputs, _INT8_BLOCK), list[Array]()
        whole = builder.large_weight(
            shape, np.int8, (_quantised(p, block, scales) for p in _parts(projection))
        )
        if not builder.weights_are_inputs:
            scale = builder.weight(np.concatenate(scales)[:, 0], self.dtype)
            return builder.op("DequantizeLinear", whole, scale, axis=0, block_size=block)
        blocks = builder.reshape(builder.cast(whole, self.dtype), -1, block, projection.outputs)
        scale = builder.weight(np.concatenate(scales), self.dtype)
        return builder.reshape(builder.op("Mul", blocks, scale), *shape)


def _parts(projection: Projection) -> Iterator[Array]:
    step = max(_ELEMENTS_AT_ONCE // projection.outputs // _INT8_BLOCK, 1) * _INT8_BLOCK
    for start in range(0, projection.inputs, step):
        yield projection.read(start, min(start + step, projection.inputs))


def _quantised(part: Array, block: int, scales: list[Array]) -> Array:
    """Each run of `block` inputs to one output has a scale of its own, added to `scales`."""
    blocks = part.reshape(-1, block, part.shape[1])
    scales.append(np.abs(blocks).max(axis=1, keepdims=True) / 127)
    return np.asarray(np.rint(blocks / np.where(scales[-1], scales[-1], 1)))
