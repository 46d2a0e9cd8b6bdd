"""The settings of a language model."""

from dataclasses import dataclass
from pathlib import Path

from npu_serving.core import values
from npu_serving.core.values import whole
from npu_serving.generation.options import LanguageOptions
from npu_serving.settings.flag import repeated, setting


@dataclass(frozen=True)
class LanguageSettings:
    tokenizer_name_or_path: str | None = setting(
        None, str, "a folder or hub name, in place of the model's"
    )
    tensor_model_parallel_size: int = setting(
        LanguageOptions.tensor_model_parallel_size, whole(1, 1024), "devices that share each layer"
    )
    pipeline_model_parallel_size: int = setting(
        LanguageOptions.pipeline_model_parallel_size,
        whole(1, 1024),
        "stages that the layers are cut into",
    )
    lora: tuple[tuple[str, str], ...] = repeated(values.named, "NAME=FOLDER: a LoRA adapter")
    max_context: int | None = setting(
        None, whole(2), "tokens in a prompt and its answer (default: up to 8192; on a card, 2048)"
    )
    max_streams: int = setting(
        LanguageOptions.max_streams, whole(1, 1024), "requests that generate at once"
    )
    chat_template: Path | None = setting(None, values.path, "a Jinja file, in place of the model's")
    system_template: str | None = setting(
        None, values.escaped, "text to begin a chat with; may hold {system}"
    )
    dialogue_template: str | None = setting(
        None, values.escaped, "one turn, with {user}, {assistant} and perhaps {round}"
    )
