"""Lets a Python model's code read and complete its config."""

import json
from typing import Any

_TENSOR_KEYS = {"name", "data_type", "dims"}


def get_input_config_by_name(model_config: dict[str, Any], name: str) -> dict[str, Any] | None:
    return _named(model_config.get("input", []), name)


def get_output_config_by_name(model_config: dict[str, Any], name: str) -> dict[str, Any] | None:
    return _named(model_config.get("output", []), name)


def using_decoupled_model_transaction_policy(model_config: dict[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def _named(tensors: list[dict[str, Any]], name: str) -> dict[str, Any] | None:
    return next((each for each in tensors if each["name"] == name), None)


class ModelConfig:
    """Is given to `auto_complete_config`, which may add to `config.pbtxt` but not contradict it."""

    def __init__(self, model_config: str) -> None:
        self._model_config: dict[str, Any] = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._model_config)

    def as_dict(self) -> dict[str, Any]:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (given := self._model_config["max_batch_size"]) > max_batch_size:
            raise ValueError(
                f"the config has max_batch_size {given}, but the model {max_batch_size}"
            )
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for other in ("sequence_batching", "ensemble_scheduling"):
            if other in self._model_config:
                raise ValueError(f"the config has {other}, so dynamic_batching cannot be set")
        self._model_config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, Any]) -> None:
        if set(transaction_policy_dict) - {"decoupled"}:
            raise ValueError("a transaction policy has only the key 'decoupled'")
        given = self._model_config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if given.setdefault(key, value) != value:
                raise ValueError(f"the config has the transaction policy {given}")

    def add_input(self, input: dict[str, Any]) -> None:
        self._add("input", input, {"optional"})

    def add_output(self, output: dict[str, Any]) -> None:
        self._add("output", output, set())

    def _add(self, side: str, tensor: dict[str, Any], may_have: set[str]) -> None:
        if not _TENSOR_KEYS <= set(tensor) <= _TENSOR_KEYS | may_have:
            keys = sorted(_TENSOR_KEYS | may_have)
            raise ValueError(f"an {side} has the keys {keys}, but got {sorted(tensor)}")
        tensor = {**tensor, "dims": [int(size) for size in tensor["dims"]]}
        listed = _named(self._model_config[side], tensor["name"])
        if listed is None:
            self._model_config[side].append(tensor)
            return
        for key in sorted(tensor.keys() & listed.keys()):
            if listed[key] not in ("TYPE_INVALID", [], tensor[key]):
                raise ValueError(
                    f"the config gives {side} {tensor['name']!r} the {key} {listed[key]}, but the "
                    f"model gives {tensor[key]}"
                )
        listed.update(tensor)
