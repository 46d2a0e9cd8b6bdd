"""Builds an ONNX file from a BERT-type checkpoint, which then serves as any other does."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from npu_serving.cann.toolkit import find_toolkit
from npu_serving.compiler import cache
from npu_serving.core.errors import bad_setup
from npu_serving.core.progress import working
from npu_serving.generation.checkpoint.adapters import check_has_no_adapter
from npu_serving.generation.checkpoint.files import EMBEDDING, check_keys, other_task, read_object
from npu_serving.generation.checkpoint.tensors import TensorReader, weight_files
from npu_serving.generation.graph.builder import GraphBuilder

_RECIPE = 2
_AXES = ("rows", "tokens")
_MASKED = -30000
_ONLY_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("gelu",),
    "position_embedding_type": ("absolute",),
    **dict.fromkeys(["is_decoder", "is_causal", "add_cross_attention"], (False,)),
    **dict.fromkeys(["per_layer_config", "pruned_heads"], ({},)),
    "quantization_config": (),
}
"""The keys that change the result, each with the values that are built beside null."""
_IGNORED = re.compile(r"^(cls|lm_head)\.|^(\w+\.)?pooler\.|embeddings\.(position|token_type)_ids$")
"""The heads that train an encoder, and tensors that only count."""
_MODULE = re.compile(
    r"(?:bert\.|roberta\.)?(?:embeddings\.(?:(?:word|position|token_type)_embeddings|LayerNorm)|"
    r"encoder\.layer\.(\d+)\.(?:attention\.self\.(?:query|key|value)|intermediate\.dense|"
    r"(?:attention\.)?output\.(?:dense|LayerNorm)))\.(?:weight|bias|gamma|beta)"
)


def encoder_graph(name: str, folder: Path, cache_dir: Path) -> Path:
    config, tensors = read_object(folder, "config.json"), TensorReader(weight_files(folder))
    _check(folder, config, tensors)

    def make(entry: Path) -> None:
        with working(f"building the graph of {name}"), (entry / "model.data").open("wb") as data:
            builder = GraphBuilder(data, 13)
            build_encoder(builder, folder, tensors)
        builder.save(entry / "model.onnx")
        tensors.check_unchanged()

    key = {"recipe": _RECIPE, "model": tensors.digest, "config": config}
    earlier = cache.find(cache_dir, "encoder", key | {"recipe": 1})
    if earlier and not cache.find(cache_dir, "encoder", key):
        toolkit = find_toolkit()
        if toolkit and not toolkit.atc:  # The cache's .om files are of that graph alone.
            return earlier / "model.onnx"
    return cache.cached(cache_dir, "encoder", key, make) / "model.onnx"


def _check(folder: Path, config: dict[str, Any], tensors: TensorReader) -> None:
    if made_for := other_task(config, EMBEDDING):
        raise bad_setup(
            f"{folder} is a {made_for}, which gives no embeddings; classifiers and rerankers are "
            "not served from safetensors, so export it to ONNX"
        )
    check_keys(folder / "config.json", config, _ONLY_VALUES)
    check_has_no_adapter(folder)
    layers = config.get("num_hidden_layers")
    if type(layers) is int:  # `build_encoder` reports another type.
        found = filter(None, map(_MODULE.fullmatch, tensors.names))
        tensors.check_all_used({each[0] for each in found if int(each[1] or -1) < layers}, _IGNORED)


def build_encoder(builder: GraphBuilder, folder: Path, tensors: TensorReader) -> None:
    config = read_object(folder, "config.json")
    _check(folder, config, tensors)
    try:
        _Encoder(builder, config, tensors).build()
    except KeyError as error:
        raise bad_setup(f"{folder}/config.json lacks {error}") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise bad_setup(f"{folder}/config.json needs correcting: {error}") from None


class _Encoder:
    def __init__(
        self, builder: GraphBuilder, config: dict[str, Any], tensors: TensorReader
    ) -> None:
        self._builder, self._op, self._config, self._tensors = builder, builder.op, config, tensors
        words = "embeddings.word_embeddings.weight"
        self._prefix = next((each for each in ("bert.", "roberta.") if each + words in tensors), "")

    def build(self) -> None:
        builder, op = self._builder, self._op
        ids = builder.input("input_ids", np.int64, _AXES)
        mask = builder.input("attention_mask", np.int64, _AXES)
        hidden = op("Gather", self._weight("embeddings.word_embeddings.weight"), ids)
        first_type = self._weight("embeddings.token_type_embeddings.weight", slice(1))
        hidden = op("Add", hidden, first_type)
        hidden = op("Add", hidden, self._positions(ids))
        hidden = self._norm(hidden, "embeddings")
        hidden_places = op("Sub", self._number(1), builder.cast(mask, np.float32))
        masked = op("Mul", hidden_places, self._number(_MASKED))
        bias = op("Unsqueeze", masked, builder.constant([1, 2]))
        for layer in range(self._config["num_hidden_layers"]):
            hidden = self._layer(hidden, bias, f"encoder.layer.{layer}")
        axes = (*_AXES, self._config["hidden_size"])
        builder.output(hidden, "last_hidden_state", np.float32, axes)

    def _positions(self, ids: str) -> str:
        builder, op = self._builder, self._op
        table = self._weight("embeddings.position_embeddings.weight")
        if self._config["model_type"] == "bert":
            tokens = op("Gather", op("Shape", ids), builder.constant([1]))
            return op("Slice", table, builder.constant([0]), tokens)
        # RoBERTa counts on from its padding token's number, and skips that token in a text too.
        padding = builder.constant(self._config.get("pad_token_id", 1), np.int32)
        is_padding = op("Equal", builder.cast(ids, np.int32), padding)
        counts = builder.cast(op("Not", is_padding), np.int32)
        counted = op("Mul", op("CumSum", counts, builder.constant(1, np.int32)), counts)
        return op("Gather", table, op("Add", counted, padding))

    def _layer(self, hidden: str, bias: str, at: str) -> str:
        builder, op, heads = self._builder, self._op, self._config["num_attention_heads"]
        size, own = self._config["hidden_size"] // heads, f"{at}.attention.self"

        def by_head(value: str, *order: int) -> str:
            return builder.transpose(builder.reshape(value, 0, 0, heads, size), *order)

        # What all keys share moves a row's scores alike, which softmax undoes. A card would round
        # such large scores to float16, so the keys lose their bias and the first token's part.
        first = op("Slice", hidden, *(builder.constant([each]) for each in (0, 1, 1)))
        keys = by_head(self._product(op("Sub", hidden, first), f"{own}.key"), 0, 2, 3, 1)
        queries, values = (
            by_head(self._dense(hidden, f"{own}.{role}"), 0, 2, 1, 3) for role in ("query", "value")
        )
        scores = op("MatMul", op("Mul", queries, self._number(size**-0.5)), keys)
        mixed = op("MatMul", op("Softmax", op("Add", scores, bias), axis=-1), values)
        mixed = builder.reshape(builder.transpose(mixed, 0, 2, 1, 3), 0, 0, heads * size)
        hidden = self._add_and_norm(hidden, mixed, f"{at}.attention.output")
        inner = self._dense(hidden, f"{at}.intermediate.dense")
        share = op("Add", op("Erf", op("Div", inner, self._number(math.sqrt(2)))), self._number(1))
        gelu = op("Mul", op("Mul", inner, share), self._number(0.5))
        return self._add_and_norm(hidden, gelu, f"{at}.output")

    def _add_and_norm(self, hidden: str, value: str, at: str) -> str:
        return self._norm(self._op("Add", self._dense(value, f"{at}.dense"), hidden), at)

    def _dense(self, value: str, at: str) -> str:
        return self._op("Add", self._product(value, at), self._weight(f"{at}.bias"))

    def _product(self, value: str, at: str) -> str:
        matrix = self._tensors.read(f"{self._prefix}{at}.weight").T
        return self._op("MatMul", value, self._builder.weight(matrix, np.float32))

    def _norm(self, value: str, at: str) -> str:
        op, reduce = self._op, self._builder.reduce
        is_old = f"{self._prefix}{at}.LayerNorm.gamma" in self._tensors
        names = ("gamma", "beta") if is_old else ("weight", "bias")
        scale, shift = (self._weight(f"{at}.LayerNorm.{name}") for name in names)
        centred = op("Sub", value, reduce("ReduceMean", value))
        variance = reduce("ReduceMean", op("Pow", centred, self._number(2)))
        epsilon = self._number(self._config.get("layer_norm_eps", 1e-12))
        spread = op("Sqrt", op("Add", variance, epsilon))
        return op("Add", op("Mul", op("Div", centred, spread), scale), shift)

    def _weight(self, name: str, rows: slice = slice(None)) -> str:
        return self._builder.weight(self._tensors.read(self._prefix + name)[rows], np.float32)

    def _number(self, value: float) -> str:
        return self._builder.constant(value, np.float32)
