"""Builds a whole decoder as one graph whose KV cache grows, in the layout of optimum's exports."""

from functools import cache

import numpy as np

from npu_serving.generation.checkpoint.weights import Checkpoint, WeightShard
from npu_serving.generation.graph.arithmetic import Arithmetic
from npu_serving.generation.graph.builder import GraphBuilder

_BATCH, _NEW = "batch_size", "sequence_length"
_PAST, _ALL = "past_sequence_length", "total_sequence_length"
_MASKED = -1e30
_ROWS_AT_ONCE = 4096


class GrowingDecoder:
    def __init__(self, builder: GraphBuilder, checkpoint: Checkpoint, precision: str) -> None:
        self._builder, self._op, self._checkpoint = builder, builder.op, checkpoint
        self._shape, self._shard = checkpoint.shape, WeightShard(checkpoint, 0, 1)
        self._is_int8 = precision == "int8"
        self._math = Arithmetic(builder, precision == "fp16", self._is_int8, self._shape.epsilon)
        self._tokens = builder.input("input_ids", np.int64, (_BATCH, _NEW))
        self._seen = builder.input("attention_mask", np.int64, (_BATCH, _ALL))
        positions = builder.input("position_ids", np.int64, (_BATCH, _NEW))
        self._cos, self._sin = self._rotations(positions)
        self._mask_for = cache(self._mask)
        self._presents: dict[str, str] = {}

    def build(self) -> None:
        builder, op, math, shape = self._builder, self._op, self._math, self._shape
        table = self._embedding()
        hidden = math.widen(op("Gather", table, self._tokens))
        for layer in range(shape.layers):
            for kind, sublayer in (("attention", self._attention), ("mlp", self._mlp)):
                normed = math.narrow(math.norm(hidden, self._shard.norm(f"{kind}_norm", layer)))
                after = self._shard.norm(f"after_{kind}", layer)
                hidden = op("Add", hidden, math.norm(math.widen(sublayer(normed, layer)), after))
        normed = math.narrow(math.norm(hidden, self._shard.norm("last_norm")))
        if shape.is_tied:
            logits = op("MatMul", normed, builder.transpose(table, 1, 0))
        else:
            logits = math.project(normed, self._shard.projection(["head"]))
        builder.output(math.widen(logits), "logits", np.float32, (_BATCH, _NEW, shape.vocabulary))
        for name, value in self._presents.items():
            builder.output(value, name, math.dtype, (_BATCH, shape.kv_heads, _ALL, shape.head_size))

    def _embedding(self) -> str:
        tensors, rows = self._checkpoint.tensors, self._shape.vocabulary
        name = f"{self._checkpoint.naming.module('embedding')}.weight"
        tensors.check(name, (rows, self._shape.width))
        parts = (
            tensors.read(name, slice(start, min(start + _ROWS_AT_ONCE, rows)))
            for start in range(0, rows, _ROWS_AT_ONCE)
        )
        return self._builder.large_weight((rows, self._shape.width), self._math.dtype, parts)

    def _mlp(self, normed: str, layer: int) -> str:
        op, project, shard = self._op, self._math.project, self._shard
        gate, up = (project(normed, shard.projection([role], layer)) for role in ("gate", "up"))
        inner = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
        return project(inner, shard.projection(["down"], layer))

    def _attention(self, normed: str, layer: int) -> str:
        builder, op, math, shape = self._builder, self._op, self._math, self._shape
        size = shape.head_size
        queries, keys, values = (self._by_head(normed, role, layer) for role in "qkv")
        keys = self._with_past(math.narrow(self._rotated(keys)), layer, "key")
        values = self._with_past(math.narrow(values), layer, "value")
        queries = op("Mul", self._rotated(queries), builder.constant(size**-0.5, np.float32))
        # The heads that share keys become further queries of one head, so no key is repeated.
        queries = builder.reshape(queries, 0, shape.kv_heads, -1, size)
        scores = op("MatMul", queries, builder.transpose(math.widen(keys), 0, 1, 3, 2))
        weights = op("Softmax", op("Add", scores, self._mask_for(shape.windows[layer])), axis=-1)
        weighted = op("MatMul", math.narrow(weights), values)
        mixed = builder.reshape(weighted, 0, shape.heads, -1, size)
        by_token = builder.reshape(builder.transpose(mixed, 0, 2, 1, 3), 0, 0, -1)
        return math.project(by_token, self._shard.projection(["o"], layer))

    def _by_head(self, normed: str, role: str, layer: int) -> str:
        builder, math = self._builder, self._math
        projected = math.project_wide(normed, self._shard.projection([role], layer))
        heads = builder.reshape(projected, 0, 0, -1, self._shape.head_size)
        weight = None if role == "v" else self._shard.norm(f"{role}_norm", layer)
        return builder.transpose(math.norm(heads, weight), 0, 2, 1, 3)

    def _with_past(self, fresh: str, layer: int, kind: str) -> str:
        axes = (_BATCH, self._shape.kv_heads, _PAST, self._shape.head_size)
        past = self._builder.input(f"past_key_values.{layer}.{kind}", self._math.dtype, axes)
        whole = self._presents[f"present.{layer}.{kind}"] = self._op("Concat", past, fresh, axis=2)
        return whole

    def _rotated(self, heads: str) -> str:
        op, half = self._op, self._shape.head_size // 2
        swapped = op("Concat", *self._builder.split(heads, 3, half, half)[::-1], axis=3)
        return op("Add", op("Mul", heads, self._cos), op("Mul", swapped, self._sin))

    def _rotations(self, positions: str) -> tuple[str, str]:
        builder, op = self._builder, self._op
        frequencies = np.zeros(self._shape.head_size // 2, np.float32)
        frequencies[: len(self._shape.frequencies)] = self._shape.frequencies
        column = op("Unsqueeze", builder.cast(positions, np.float32), builder.constant([1, 3]))
        # Negative angles in the first half give the sine its sign, and leave the cosine as it is.
        angles = op("Mul", column, builder.constant([*-frequencies, *frequencies], np.float32))
        return op("Cos", angles), op("Sin", angles)

    def _mask(self, window: int | None) -> str:
        """To add to the scores: [batch, 1, queries of a KV head, keys]."""
        builder, op, constant = self._builder, self._op, self._builder.constant
        new, total = (op("Gather", op("Shape", e), constant(1)) for e in (self._tokens, self._seen))
        own = op("Unsqueeze", op("Range", op("Sub", total, new), total, constant(1)), constant([1]))
        behind = op("Sub", own, op("Range", constant(0), total, constant(1)))
        is_seen = op("Greater", behind, constant(-1))
        if window:
            is_seen = op("And", is_seen, op("Less", behind, constant(window)))
        is_real = op("Unsqueeze", builder.cast(self._seen, np.bool_), constant([1, 2]))
        choices = (constant(0, np.float32), constant(_MASKED, np.float32))
        mask = op("Where", op("And", is_seen, is_real), *choices)
        return op("Concat", *[mask] * (self._shape.heads // self._shape.kv_heads), axis=2)
