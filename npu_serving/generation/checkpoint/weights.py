"""Reads one card's shard of a decoder's weights, in the forms that the graph multiplies by."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from npu_serving.core.tensors import Array
from npu_serving.generation.checkpoint.adapters import Adapter, check_has_no_adapter
from npu_serving.generation.checkpoint.architecture import Architecture, read_architecture
from npu_serving.generation.checkpoint.tensors import ALL, TensorReader, weight_files

_USUAL = {
    "embedding": "model.embed_tokens",
    "last_norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "model.layers.{}.input_layernorm",
    "mlp_norm": "model.layers.{}.post_attention_layernorm",
    **{role: f"model.layers.{{}}.self_attn.{role}_proj" for role in "qkvo"},
    **{role: f"model.layers.{{}}.mlp.{role}_proj" for role in ("gate", "up", "down")},
}
_GLM = _USUAL | dict.fromkeys(["gate", "up"], "model.layers.{}.mlp.gate_up_proj")
_GLM4 = _GLM | {
    "after_attention": "model.layers.{}.post_self_attn_layernorm",
    "after_mlp": "model.layers.{}.post_mlp_layernorm",
}
_QWEN3 = _USUAL | {role: f"model.layers.{{}}.self_attn.{role}" for role in ("q_norm", "k_norm")}
_LAYER = "transformer.encoder.layers.{}"
_CHATGLM = _USUAL | {
    "embedding": "transformer.embedding.word_embeddings",
    "last_norm": "transformer.encoder.final_layernorm",
    "head": "transformer.output_layer",
    "attention_norm": f"{_LAYER}.input_layernorm",
    "mlp_norm": f"{_LAYER}.post_attention_layernorm",
    **dict.fromkeys("qkv", f"{_LAYER}.self_attention.query_key_value"),
    "o": f"{_LAYER}.self_attention.dense",
    **dict.fromkeys(["gate", "up"], f"{_LAYER}.mlp.dense_h_to_4h"),
    "down": f"{_LAYER}.mlp.dense_4h_to_h",
}
_OF_FAMILY = {"qwen3": _QWEN3, "glm": _GLM, "glm4": _GLM4, "chatglm": _CHATGLM}


_ADAPTABLE = ("q", "k", "v", "o", "gate", "up", "down")
_SPLIT_BY_INPUT = ("o", "down")
_IGNORED = re.compile(r"rotary\w*\.(inv_freq|cos_cached|sin_cached)$|^v_head\.")
"""Tensors that follow from the config, and the value head that only training reads."""


class WeightRows(NamedTuple):
    """Some rows of a module's [outputs, inputs] weight, which may fuse several."""

    module: str
    start: int
    length: int
    whole: tuple[int, int]


class WeightNames:
    """Gives the name under which the model's family keeps each weight."""

    def __init__(self, shape: Architecture, tensors: TensorReader) -> None:
        self._shape, self._names = shape, _OF_FAMILY.get(shape.family, _USUAL)
        if "embed_tokens.weight" in tensors:  # Saved from the model without its head.
            self._names = {role: name.removeprefix("model.") for role, name in self._names.items()}
        self.tables = [f"{self._names[role]}.weight" for role in ("embedding", "head")]
        """The two tensors that `tie_word_embeddings` makes one."""
        if shape.is_tied:
            is_head = self.tables[0] not in tensors and self.tables[1] in tensors
            stored = self._names["head" if is_head else "embedding"]
            self._names = self._names | {"embedding": stored, "head": stored}
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        self._sizes = {
            "q": (queries, shape.width),
            "k": (keys, shape.width),
            "v": (keys, shape.width),
            **dict.fromkeys(["gate", "up"], (shape.inner, shape.width)),
            "o": (shape.width, queries),
            "down": (shape.width, shape.inner),
            "head": (shape.vocabulary, shape.width),
        }

    def __contains__(self, role: str) -> bool:
        return role in self._names

    def tensor_names(self) -> set[str]:
        """Returns every name that a model with this config has a place for."""
        layers, biased = range(self._shape.layers), self._shape.biased
        weights = {f"{self.module(role, at)}.weight" for role in self._names for at in layers}
        biases = {f"{self.module(role, at)}.bias" for role in biased for at in layers}
        return {*self.tables, *weights, *biases}

    def module(self, role: str, layer: int = 0) -> str:
        return self._names[role].format(layer)

    def part(self, role: str, layer: int = 0) -> WeightRows:
        fused = [each for each in self._sizes if self._names[each] == self._names[role]]
        rows = [self._sizes[each][0] for each in fused]
        count, inputs = self._sizes[role]
        start = sum(rows[: fused.index(role)])
        return WeightRows(self.module(role, layer), start, count, (sum(rows), inputs))


class Checkpoint:
    """Opens a decoder's config, weights and adapters, and checks that they fit together."""

    def __init__(
        self, folder: Path, adapters: Sequence[Path], cache_dir: Path | None = None
    ) -> None:
        """With a `cache_dir`, it reads snapshots of the weights, which are kept there."""
        self.shape: Architecture = read_architecture(folder)
        self.files = weight_files(folder)
        self.tensors = TensorReader(self.files, cache_dir)
        self.naming = WeightNames(self.shape, self.tensors)
        tables = self.naming.tables
        has_both = self.shape.is_tied and all(name in self.tensors for name in tables)
        if has_both and not self.tensors.are_equal(*tables):  # transformers unties them too.
            self.shape = replace(self.shape, is_tied=False)
            self.naming = WeightNames(self.shape, self.tensors)
        self.tensors.check_all_used(self.naming.tensor_names(), _IGNORED)
        if folder not in adapters:
            check_has_no_adapter(folder)
        layers = range(self.shape.layers)
        modules = {self.naming.module(role, layer) for role in _ADAPTABLE for layer in layers}
        self.adapters = [Adapter(each, modules, cache_dir) for each in adapters]

    def check_unchanged(self) -> None:
        for tensors in (self.tensors, *(each.tensors for each in self.adapters)):
            tensors.check_unchanged()


class LowRank(NamedTuple):
    """Every adapter's factors side by side. `owners` is [adapters, ranks], 1 where one's own."""

    down: Array
    up: Array
    owners: Array


class Projection(NamedTuple):
    """Describes one linear layer: its matrix, bias and LoRA factors."""

    inputs: int
    outputs: int
    read: Callable[[int, int], Array]
    """Those rows of the [inputs, outputs] matrix, which is never in memory whole."""
    bias: Array | None
    low_rank: LowRank | None


@dataclass(frozen=True)
class _WeightSlice:
    part: WeightRows
    rows: slice
    order: Array | slice
    padding: int

    def of(self, own_rows: Array) -> Array:
        ordered = own_rows[self.order]
        if self.padding:
            return np.pad(ordered, [(0, self.padding), *[(0, 0)] * (ordered.ndim - 1)])
        return ordered


class WeightShard:
    """Reads the part of each weight that one tensor-parallel rank holds."""

    def __init__(self, checkpoint: Checkpoint, rank: int, ranks: int) -> None:
        self.shape = checkpoint.shape
        self.heads, self.kv_heads = self.shape.heads // ranks, self.shape.kv_heads // ranks
        self.adapters = len(checkpoint.adapters)
        self._checkpoint, self._tensors = checkpoint, checkpoint.tensors
        self._rank, self._ranks = rank, ranks

    def norm(self, role: str, layer: int = 0) -> Array | None:
        """Returns the norm's weight, or None if the family has no such norm."""
        if role not in self._checkpoint.naming:
            return None
        name = f"{self._checkpoint.naming.module(role, layer)}.weight"
        is_of_head = role in ("q_norm", "k_norm")
        self._tensors.check(name, (self.shape.head_size if is_of_head else self.shape.width,))
        return self._tensors.read(name)[self.shape.head_order if is_of_head else ALL]

    def projection(self, roles: Sequence[str], layer: int = 0) -> Projection:
        """Several roles with the same input become one matrix."""
        cuts = [self._cut(role, layer) for role in roles]
        whole = cuts[0].part.whole[1]
        inputs = whole // self._ranks if roles[0] in _SPLIT_BY_INPUT else whole
        first = inputs * self._rank if inputs < whole else 0

        def read(start: int, end: int) -> Array:
            columns = slice(first + start, first + end)
            parts = [
                cut.of(self._tensors.read(f"{cut.part.module}.weight", cut.rows, columns))
                for cut in cuts
            ]
            return np.concatenate(parts).T

        widths = [cut.rows.stop - cut.rows.start + cut.padding for cut in cuts]
        bias = self._bias(cuts, widths)
        if bias is not None and first:  # The cards' results are summed, so only one may add it.
            bias = np.zeros_like(bias)
        low_rank = self._low_rank(cuts, widths, slice(first, first + inputs))
        return Projection(inputs, sum(widths), read, bias, low_rank)

    def _cut(self, role: str, layer: int) -> _WeightSlice:
        part = self._checkpoint.naming.part(role, layer)
        self._tensors.check(f"{part.module}.weight", part.whole)
        if f"{part.module}.bias" in self._tensors:
            self._tensors.check(f"{part.module}.bias", part.whole[:1])
        count = part.length if role in _SPLIT_BY_INPUT else -(-part.length // self._ranks)
        start = 0 if role in _SPLIT_BY_INPUT else count * self._rank
        end = min(start + count, part.length)  # A vocabulary need not divide.
        order: Array | slice = ALL
        if role in ("q", "k"):
            heads = np.arange(0, count, self.shape.head_size)
            order = (heads[:, None] + self.shape.head_order).ravel()
        rows = slice(part.start + start, part.start + end)
        return _WeightSlice(part, rows, order, start + count - end)

    def _bias(self, cuts: list[_WeightSlice], widths: list[int]) -> Array | None:
        names = [f"{cut.part.module}.bias" for cut in cuts]
        if not any(name in self._tensors for name in names):
            return None
        parts = [
            cut.of(self._tensors.read(name, cut.rows)) if name in self._tensors else np.zeros(width)
            for cut, name, width in zip(cuts, names, widths, strict=True)
        ]
        return np.concatenate(parts)

    def _low_rank(
        self, cuts: list[_WeightSlice], widths: list[int], columns: slice
    ) -> LowRank | None:
        downs, ups, owners = [], [], []
        for index, adapter in enumerate(self._checkpoint.adapters):
            for at, cut in enumerate(cuts):
                if factors := adapter.factors(cut.part.module, cut.part.whole):
                    downs.append(factors[0][:, columns])
                    around = [(sum(widths[:at]), sum(widths[at + 1 :])), (0, 0)]
                    ups.append(np.pad(cut.of(factors[1][cut.rows]), around))
                    owners += [index] * len(factors[0])
        if not owners:
            return None
        return LowRank(
            np.concatenate(downs).T, np.concatenate(ups, axis=1).T, np.eye(self.adapters)[:, owners]
        )
