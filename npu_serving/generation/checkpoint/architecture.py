"""A decoder's sizes and habits, from its `config.json`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from npu_serving.core.errors import bad_setup, quoted
from npu_serving.core.tensors import Array
from npu_serving.generation.checkpoint.files import ENCODERS, read_object

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "glm", "glm4", "chatglm")
_CHATGLM_KEYS = {
    "num_layers": "num_hidden_layers",
    "kv_channels": "head_dim",
    "ffn_hidden_size": "intermediate_size",
    "padded_vocab_size": "vocab_size",
    "seq_length": "max_position_embeddings",
    "layernorm_epsilon": "rms_norm_eps",
}


@dataclass(frozen=True)
class Architecture:
    family: str
    width: int
    heads: int
    kv_heads: int
    head_size: int
    inner: int
    vocabulary: int
    context: int
    epsilon: float
    frequencies: tuple[float, ...]
    """Of each pair of a head's values that rotates."""
    pairs_neighbours: bool
    windows: tuple[int | None, ...]
    """For each layer, how many tokens one sees, itself included."""
    is_tied: bool

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def head_order(self) -> Array:
        """Puts a head's values so that the ith rotates with the one half a head later."""
        count, half = len(self.frequencies), self.head_size // 2
        turning, still = np.arange(2 * count), np.arange(2 * count, 2 * half).reshape(2, -1)
        pairs = turning.reshape(-1, 2).T if self.pairs_neighbours else turning.reshape(2, -1)
        return np.concatenate([pairs, still], axis=1).reshape(-1)


def read_architecture(folder: Path) -> Architecture:
    config = read_object(folder, "config.json")
    if not config:
        raise bad_setup(f"{folder} has no config.json; for an adapter, give --lora NAME={folder}")
    family = config.get("model_type")
    if family not in FAMILIES or (family == "chatglm" and "kv_channels" not in config):
        named = quoted((config.get("architectures") or [family])[0])
        raise bad_setup(
            f"the architecture {named} ({family}) is not supported; those that are: "
            f"{', '.join(FAMILIES)} (ChatGLM2 and later), and for embeddings {', '.join(ENCODERS)}"
        )
    if config.get("quantization_config") or config.get("quantization_bit"):
        raise bad_setup(
            f"{folder} is already quantised; give the plain weights, and --precision int8"
        )
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise bad_setup(f"{folder} has the activation {quoted(activation)}; only silu is built")
    try:
        return _architecture(family, _from_chatglm(config) if family == "chatglm" else config)
    except KeyError as error:
        raise bad_setup(f"{folder}/config.json lacks {error}") from None
    except (TypeError, ValueError, ZeroDivisionError, AttributeError) as error:
        raise bad_setup(f"{folder}/config.json needs correcting: {error}") from None


def _from_chatglm(config: dict[str, Any]) -> dict[str, Any]:
    usual = {_CHATGLM_KEYS[key]: value for key, value in config.items() if key in _CHATGLM_KEYS}
    if config.get("multi_query_attention"):
        usual["num_key_value_heads"] = config["multi_query_group_num"]
    if config.get("apply_residual_connection_post_layernorm") or not config.get("rmsnorm", True):
        raise ValueError("only RMSNorm, before each sublayer, is built")
    ratio = config.get("rope_ratio", 1)
    # Only its name tells ChatGLM2, whose ratio divides the positions, from ChatGLM3.
    if "chatglm2" in str(config.get("_name_or_path")).lower():
        return {**config, **usual, "rope_scaling": {"rope_type": "linear", "factor": ratio}}
    return {**config, **usual, "rope_theta": 10000 * ratio}


def _architecture(family: str, config: dict[str, Any]) -> Architecture:
    width, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    config = {"head_dim": width // heads, "num_key_value_heads": heads} | {
        key: value for key, value in config.items() if value is not None
    }
    head_size, kv_heads = _size(config, "head_dim"), _size(config, "num_key_value_heads")
    if heads % kv_heads or head_size % 2:
        raise ValueError("the KV heads must divide the heads, and a head's size must be even")
    return Architecture(
        family,
        width,
        heads,
        kv_heads,
        head_size,
        inner=_size(config, "intermediate_size"),
        vocabulary=_size(config, "vocab_size"),
        context=int(config.get("max_position_embeddings", 2048)),
        epsilon=float(config.get("rms_norm_eps", 1e-6)),
        frequencies=tuple(_frequencies(family, config, head_size).tolist()),
        pairs_neighbours="glm" in family,
        windows=_windows(family, config, _size(config, "num_hidden_layers")),
        is_tied=bool(config.get("tie_word_embeddings")),
    )


def _size(config: dict[str, Any], key: str) -> int:
    if type(config[key]) is not int or not 0 < config[key] < 1 << 24:
        raise ValueError(f"{key} is {quoted(config[key])}")
    return int(config[key])


def _windows(family: str, config: dict[str, Any], layers: int) -> tuple[int | None, ...]:
    window = config.get("sliding_window")
    if family == "mistral":
        return (window,) * layers
    if not (family.startswith("qwen") and config.get("use_sliding_window")):
        return (None,) * layers
    if kinds := config.get("layer_types"):
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    return tuple(
        window if at >= config.get("max_window_layers", 28) else None for at in range(layers)
    )


def _frequencies(family: str, config: dict[str, Any], head_size: int) -> Array:
    rope = {**config, **config.get("rope_parameters", {}), **config.get("rope_scaling", {})}
    turning = (
        int(head_size * rope.get("partial_rotary_factor", 0.5)) if "glm" in family else head_size
    )
    powers = np.arange(0, turning, 2, dtype=np.float32) / turning
    if not 0 < (theta := np.float32(rope.get("rope_theta", 10000))) < np.inf:
        raise ValueError(f"rope_theta must be a positive number, but is {theta}")
    plain: Array = 1 / theta**powers
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return plain
    if kind not in ("linear", "llama3"):
        raise ValueError(f"the RoPE scaling {quoted(kind)} is not built; linear and llama3 are")
    kept: Any = 0
    if kind == "llama3":
        turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray((1 - kept) * plain / rope["factor"] + kept * plain, np.float32)
