"""Computes attention scores with float32's precision, from matrix products in float16.

A card's matrix unit takes float16, sums in float32, and may round the sum to float16 again. A score
near 15,000 then moves in steps of 8, though softmax needs its distance from the row's highest
score to within about 0.01. So a first product finds the highest score, and a second one subtracts
it inside the sum, where nothing is rounded yet.

Queries and keys that have a bias can be far larger than the differences between them. Each is
therefore split into two float16 parts.
"""

from collections.abc import Sequence

import numpy as np

from npu_serving.generation.graph.arithmetic import Arithmetic
from npu_serving.generation.graph.builder import GraphBuilder

_SCALE = 64
"""The first product is divided by this, so that a score beyond float16's range fits."""
_COLUMNS = 16
"""The matrix unit works on blocks of this width."""
_LARGEST = 60000
_SPARE_BITS = 2.0**13
"""Float32 has 13 more bits than float16."""


class AttentionScores:
    """The part of a graph that multiplies queries by keys."""

    def __init__(
        self, builder: GraphBuilder, arithmetic: Arithmetic, size: int, has_bias: bool
    ) -> None:
        self._builder, self._op, self._math, self._size = builder, builder.op, arithmetic, size
        self._splits = has_bias and arithmetic.rounds_products
        self.key_parts = 2 if has_bias and arithmetic.is_half else 1
        """How many tensors the cache holds for a head's keys."""

    def for_cache(self, keys: str) -> list[str]:
        """Returns float32 keys as the cache holds them."""
        return self._split(keys) if self.key_parts == 2 else [self._math.narrow(keys)]

    def masked(self, queries: str, keys: Sequence[Sequence[str]], mask: str) -> str:
        """Returns what softmax takes. `keys` lists runs of positions, as the cache holds them."""
        op, whole = self._op, self._math.narrow(queries)
        if not self._splits:
            return op("Add", self._main(whole, [run[0] for run in keys], mask), mask)
        high, low = self._split(queries)
        highs, lows = zip(*(run if run[1:] else self._split(run[0]) for run in keys), strict=True)
        small = op("Add", self._product(low, highs), self._product(whole, lows))
        return op("Add", op("Add", self._main(high, highs, mask), small), mask)

    def _main(self, queries: str, keys: Sequence[str], mask: str) -> str:
        """Returns the scores, less a number that is the same throughout a row."""
        builder, op, math = self._builder, self._op, self._math
        if not math.rounds_products:
            return self._product(queries, keys)
        coarse = self._product(op("Mul", queries, builder.constant(1 / _SCALE, math.dtype)), keys)
        highest = math.narrow(builder.reduce("ReduceMax", op("Add", coarse, mask)))
        columns = min(_COLUMNS, self._size)
        offset = op("Mul", highest, builder.constant([-1, *[0] * (columns - 1)], math.dtype))
        scores = self._product(
            op("Concat", queries, offset, axis=3), [self._extended(run, columns) for run in keys]
        )
        # A masked score may have overflowed, and no mask hides infinity.
        return op("Min", scores, builder.constant(_LARGEST, np.float32))

    def _extended(self, keys: str, columns: int) -> str:
        """Returns the keys with further columns that hold `_SCALE`."""
        op, constant, dtype = self._op, self._builder.constant, self._math.dtype
        some = op("Slice", keys, constant([0]), constant([columns]), constant([3]))
        filled = op("Add", op("Mul", some, constant(0, dtype)), constant(_SCALE, dtype))
        return op("Concat", keys, filled, axis=3)

    def _product(self, queries: str, keys: Sequence[str]) -> str:
        op, transpose = self._op, self._builder.transpose
        runs = [op("MatMul", queries, transpose(run, 0, 1, 3, 2)) for run in keys]
        return self._math.widen(op("Concat", *runs, axis=3))

    def _split(self, value: str) -> list[str]:
        """Returns a float32's first 11 bits and the rest, by Veltkamp's method.

        A cast to float16 and back would not do, since atc removes such a pair. Nothing here is
        larger than the value, so it cannot overflow if `--atc_options` forces float16.
        """
        op, constant = self._op, self._builder.constant
        small = op("Mul", value, constant(1 / _SPARE_BITS, np.float32))
        both = op("Add", value, small)
        high = op("Mul", op("Sub", both, op("Sub", both, small)), constant(_SPARE_BITS, np.float32))
        return [self._math.narrow(each) for each in (high, op("Sub", value, high))]
