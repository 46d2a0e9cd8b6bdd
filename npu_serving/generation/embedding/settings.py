"""An embedding model's settings, from the files that sentence-transformers saves."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_serving.core.errors import bad_setup, quoted
from npu_serving.generation.checkpoint.files import check_keys, read_document, read_object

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
