"""Reads PEFT's LoRA adapters."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from npu_serving.core.errors import bad_setup, quoted
from npu_serving.core.tensors import Array
from npu_serving.generation.checkpoint.files import read_object
from npu_serving.generation.checkpoint.tensors import TensorReader, weight_files

_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_VARIANT = re.compile(r"use_\w+|\w+_config|fan_in_fan_out|alora_\w+s|layer_replication")
"""The keys that turn on a variant of LoRA. PEFT often adds one, so they are known by their form."""
_PLAIN = ("use_rslora", "eva_config", "megatron_config", "runtime_config", "velora_config")
_USED_ONLY_TO_START = ("astra_config", "corda_config", "loftq_config", "lora_ga_config")
_CHANGES_THE_BASE = re.compile(r"pissa|olora|corda|astra|loftq|lora_ga", re.IGNORECASE)


class Adapter:
    """Checks one LoRA adapter, and reads its low-rank factors."""

    def __init__(self, folder: Path, modules: Collection[str], cache_dir: Path | None) -> None:
        """`modules` are those of the base model that may be adapted."""
        self.config = config = read_object(folder, "adapter_config.json")
        if config.get("peft_type") != "LORA":
            raise bad_setup(f"{folder} is not a LoRA adapter, with an adapter_config.json")
        if key := next((key for key in config if _is_not_built(key, config[key])), None):
            raise bad_setup(
                f"the adapter {folder} has {key}: {quoted(config[key])}, which is not built; "
                "merge it into its base model"
            )
        self.tensors = TensorReader(weight_files(folder, "adapter_model"), cache_dir)
        self._names: dict[tuple[str, str], str] = {}
        for name in self.tensors.names:
            if not (match := _NAME.fullmatch(name)) or match[1] not in modules:
                raise bad_setup(
                    f"the adapter {folder} changes {name}, which is no projection in this model's "
                    "layers; merge it into its own base model"
                )
            if key := self._left_out_by(match[1]):
                raise bad_setup(f"the adapter {folder} has {name}, but its {key} leaves that out")
            self._names[match[1], match[2]] = name

    def factors(self, module: str, shape: tuple[int, int]) -> tuple[Array, Array] | None:
        """[rank, inputs] and [outputs, rank], with the adapter's scale in the second."""
        if not any((module, side) in self._names for side in "AB"):
            return None
        down, up = (self._names.get((module, side), f"{module}.lora_{side}") for side in "AB")
        rank = self._own(module, "rank_pattern", self.config.get("r", self.tensors.shape(down)[0]))
        self.tensors.check(down, (rank, shape[1]))
        self.tensors.check(up, (shape[0], rank))
        alpha = self._own(module, "alpha_pattern", self.config.get("lora_alpha", 8))
        scale = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        return self.tensors.read(down), self.tensors.read(up) * scale

    def _own(self, module: str, setting: str, usual: Any) -> Any:
        patterns = self.config.get(setting) or {}
        own = (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(own, usual)

    def _left_out_by(self, module: str) -> str | None:
        """Returns the key for which PEFT would not adapt this module."""
        targets, layers = map(self.config.get, ("target_modules", "layers_to_transform"))
        if _is_among(module, self.config.get("exclude_modules") or []):
            return "exclude_modules"
        if targets not in (None, "all-linear") and not _is_among(module, targets):
            return "target_modules"
        listed = [layers] if isinstance(layers, int) else layers
        if listed and not any(f".{layer}." in module for layer in listed):
            return "layers_to_transform"
        return None


def check_has_no_adapter(folder: Path) -> None:
    """Refuses a model with an adapter among its own files, which transformers would apply."""
    if (folder / "adapter_config.json").exists() and any(folder.glob("adapter_model.*")):
        raise bad_setup(
            f"{folder} has an adapter_config.json beside the model's weights; merge that adapter, "
            "or move its files to another folder and give that with --lora"
        )


def _is_not_built(key: str, value: Any) -> bool:
    if key == "task_type":
        return value not in (None, "CAUSAL_LM")
    if key == "init_lora_weights":
        return bool(_CHANGES_THE_BASE.match(str(value)))
    return bool(value and _VARIANT.fullmatch(key)) and key not in _PLAIN + _USED_ONLY_TO_START


def _is_among(module: str, names: Any) -> bool:
    """`names` is a regular expression, or a list of the ends of names."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)
