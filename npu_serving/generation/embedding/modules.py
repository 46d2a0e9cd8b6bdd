"""Reads and runs the modules of sentence-transformers that make one vector of token states."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from npu_serving.core.errors import bad_setup, quoted
from npu_serving.core.tensors import Array
from npu_serving.generation.checkpoint.files import check_keys, read_document, read_object
from npu_serving.generation.checkpoint.tensors import TensorReader

_MODEL_FILE = "config_sentence_transformers.json"
_ENCODER_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_ONLY_VALUES: dict[str, tuple[Any, ...]] = {
    "transformer_task": ("feature-extraction",),
    "module_output_name": ("token_embeddings",),
    "modality_config": (
        {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    ),
    "tokenizer_name_or_path": (),
    **dict.fromkeys(["model_args", "tokenizer_args", "config_args"], ({},)),
    **{f"{part}_kwargs": ({},) for part in ("model", "processor", "config", "processing")},
}
"""The encoder's keys that change the result, each with the values that are built beside null."""

Module = tuple[str, Path]
"""Its class's name, and its folder."""


VectorStep = Callable[[Array], Array]

_POOLS: dict[str, Callable[[Array, int], Array]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(axis=0),
    "mean": lambda states, _: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(axis=0) / math.sqrt(len(states)),
    "weightedmean": lambda states, first: np.average(states, 0, np.arange(len(states)) + first + 1),
    "lasttoken": lambda states, _: states[-1],
}
"""Each takes the states that count, and the position of the first of them."""
_SWITCHES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens")
_MODE_OF = {
    f"pooling_mode_{name}": mode
    for name, mode in zip([*_SWITCHES, "weightedmean_tokens", "lasttoken"], _POOLS, strict=True)
}
"""Older releases have a key for each mode, and join the vectors in this order."""
_ACTIVATIONS: dict[str, VectorStep] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
}
_ON_THE_VECTOR = dict.fromkeys(["module_input_name", "module_output_name"], ("sentence_embedding",))
_NO_TENSOR = re.compile("(?!)")


@dataclass(frozen=True)
class EmbeddingSettings:
    modules: list[Module]
    """Those that follow the encoder."""
    cuts_texts: bool
    max_seq_length: int | None
    do_lower_case: bool
    prompts: Mapping[str, str]
    default_prompt_name: str | None
    truncate_dim: int | None


def read_settings(folder: Path) -> EmbeddingSettings:
    model = read_object(folder, _MODEL_FILE)
    check_keys(folder / _MODEL_FILE, model, {"model_type": ("SentenceTransformer",)})
    name = next((each for each in _ENCODER_FILES if read_object(folder, each)), _ENCODER_FILES[0])
    encoder = read_object(folder, name)
    check_keys(folder / name, encoder, _ONLY_VALUES)
    prompts, default = model.get("prompts") or {}, model.get("default_prompt_name")
    if type(prompts) is not dict or not all(type(each or "") is str for each in prompts.values()):
        raise bad_setup(f"{folder / _MODEL_FILE} needs correcting: prompts is {quoted(prompts)}")
    prompts = {"query": "", "document": ""} | {key: text or "" for key, text in prompts.items()}
    if default not in (None, *prompts):
        raise bad_setup(
            f"{folder / _MODEL_FILE} has the default_prompt_name {quoted(default)}, but no such "
            "prompt"
        )
    listed = read_document(folder, "modules.json", None)
    return EmbeddingSettings(
        modules=_usual_modules(folder) if listed is None else _listed_modules(folder, listed),
        cuts_texts=listed is not None or bool(encoder),
        max_seq_length=_count(folder / name, encoder, "max_seq_length"),
        do_lower_case=bool(encoder.get("do_lower_case")),
        prompts=prompts,
        default_prompt_name=default,
        truncate_dim=_count(folder / _MODEL_FILE, model, "truncate_dim"),
    )


def _count(file: Path, config: Mapping[str, Any], key: str) -> int | None:
    value: int | None = config.get(key)
    if value is not None and (type(value) is not int or value < 1):
        raise bad_setup(f"{file} needs correcting: {key} is {quoted(value)}")
    return value


def _usual_modules(folder: Path) -> list[Module]:
    """With no `modules.json`, folders such as `1_Pooling` count, and vectors have length 1."""
    found = [(each.name[2:], each) for each in sorted(folder.glob("[1-9]_[A-Z]*/"))]
    return [*found, ("Normalize", folder / "Normalize")]


def _listed_modules(folder: Path, listed: Any) -> list[Module]:
    file = folder / "modules.json"
    try:
        modules = [(_class_of(each["type"]), Path(each["path"])) for each in listed]
    except (TypeError, KeyError, AttributeError):
        raise bad_setup(f"{file} must list modules, each with a type and a path") from None
    if any(path.is_absolute() or ".." in path.parts for _, path in modules):
        raise bad_setup(f"{file} has a path that leaves the model's folder")
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or modules[0][1].parts:
        raise bad_setup(
            f"{file} has the modules {kinds}, but only a Transformer in the model's own folder, "
            "followed by Pooling, is built"
        )
    return [(kind, folder / path) for kind, path in modules[1:]]


def _class_of(name: str) -> str:
    """Releases keep a class in different modules. Another package's class keeps its whole name."""
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name


class EmbeddingModules:
    """Runs all the modules that follow one encoder."""

    def __init__(self, settings: EmbeddingSettings, are_in_graph: bool) -> None:
        """`are_in_graph` is for an export that gives `sentence_embedding` itself."""
        modules, self._size = list(settings.modules), settings.truncate_dim
        self._modes, self._includes_prompt = ["mean"], True
        if modules[0][0] == "Pooling" and (modules[0][1].exists() or not are_in_graph):
            self._modes, self._includes_prompt = _pooling(modules.pop(0)[1])
        if are_in_graph:
            if not self._includes_prompt and any(settings.prompts.values()):
                raise bad_setup("include_prompt is false, but the graph pools over the prompt too")
            modules = [each for each in modules[-1:] if each[0] == "Normalize"]
        self._steps = [_step(*each) for each in modules]

    def vector(self, states: Array, prompt_length: int) -> Array:
        """`states` has a row for each token, or is the one vector of a graph that pools."""
        vector = states.astype(np.float32)
        if states.ndim > 1:
            first = 0 if self._includes_prompt else min(prompt_length, len(states) - 1)
            vector = np.concatenate([_POOLS[mode](vector[first:], first) for mode in self._modes])
        for step in self._steps:
            vector = step(vector)
        return np.ascontiguousarray(vector[: self._size], np.float32)


def _config(folder: Path) -> dict[str, Any]:
    if not (config := read_object(folder, "config.json")):
        raise bad_setup(f"{folder / 'config.json'} is missing; copy or download the model again")
    return config


def _pooling(folder: Path) -> tuple[list[str], bool]:
    config = _config(folder)
    switched = [mode for key, mode in _MODE_OF.items() if config.get(key)]
    named = config.get("pooling_mode") or switched or "mean"
    modes = [str(each) for each in (named if isinstance(named, list) else [named])]
    others = [key for key in config if key.startswith("pooling_mode_") and key not in _MODE_OF]
    if unknown := [each for each in modes if each not in _POOLS] + list(filter(config.get, others)):
        raise bad_setup(f"{folder} pools by {quoted(unknown[0])}; those built are {list(_POOLS)}")
    return modes, bool(config.get("include_prompt", True))


def _step(kind: str, folder: Path) -> VectorStep:
    check_keys(folder / "config.json", read_object(folder, "config.json"), _ON_THE_VECTOR)
    match kind:
        case "Normalize":
            return lambda x: x / max(float(np.linalg.norm(x)), 1e-12)
        case "Dropout":
            return lambda x: x
        case "Dense":
            return _dense(folder)
        case "LayerNorm":
            scale, shift = _weights(folder, ["norm.weight", "norm.bias"]).values()
            return lambda x: (x - x.mean()) / np.sqrt(x.var() + 1e-5) * scale + shift
    raise bad_setup(
        f"the module {quoted(kind)} is not built; those that may follow Pooling are Dense, "
        "LayerNorm, Dropout and Normalize. An ONNX export that gives sentence_embedding can have it"
    )


def _dense(folder: Path) -> VectorStep:
    config = _config(folder)
    name = str(config.get("activation_function", "torch.nn.Tanh"))
    if not name.startswith("torch.") or not (activate := _ACTIVATIONS.get(name.split(".")[-1])):
        raise bad_setup(
            f"{folder} has the activation_function {quoted(name)}; those built are torch's "
            f"{', '.join(_ACTIVATIONS)}"
        )
    adds_input = bool(config.get("use_residual"))
    used = {
        "linear.weight": True,
        "linear.bias": config.get("bias", True),
        "residual.weight": adds_input and config.get("in_features") != config.get("out_features"),
    }
    weights = _weights(folder, [name for name in used if used[name]])

    def dense(x: Array) -> Array:
        result = activate(weights["linear.weight"] @ x + weights.get("linear.bias", 0))
        residual = weights["residual.weight"] @ x if used["residual.weight"] else x
        return result + residual if adds_input else result

    return dense


def _weights(folder: Path, names: list[str]) -> dict[str, Array]:
    if not (file := folder / "model.safetensors").is_file():
        raise bad_setup(
            f"{file} is missing, and pickled weights are not read; save the model again with "
            "sentence-transformers"
        )
    tensors = TensorReader([file])
    tensors.check_all_used(names, _NO_TENSOR)
    return {name: tensors.read(name) for name in names}
