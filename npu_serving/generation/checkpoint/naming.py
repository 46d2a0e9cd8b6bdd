"""Where each family keeps each of a decoder's weights."""

from typing import NamedTuple

from npu_serving.generation.checkpoint.architecture import Architecture
from npu_serving.generation.checkpoint.tensors import Tensors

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


class WeightRows(NamedTuple):
    """Some rows of a module's [outputs, inputs] weight, which may fuse several."""

    module: str
    start: int
    length: int
    whole: tuple[int, int]


class Naming:
    def __init__(self, shape: Architecture, tensors: Tensors) -> None:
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
        return WeightRows(
            self.module(role, layer), sum(rows[: fused.index(role)]), count, (sum(rows), inputs)
        )
