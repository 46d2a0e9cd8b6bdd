"""Writes a `config.pbtxt` to start from. It has no `name`, so it loads in any folder."""

import json

from npu_serving.core.spec import Signature
from npu_serving.formats.triton.schema import Config, enum_name, new_config
from npu_serving.models.kinds.completion import can_batch, complete_tensors
from npu_serving.tools.inspect.description import Batching
from npu_serving.tools.inspect.subject import InspectedModel

_USUAL_BATCH = 32
# Writing dynamic_batching would declare batching safe, even where the server finds no proof.
_LEFT_TO_THE_PROOF = "# The server adds dynamic_batching once it has proved the rows independent."


def for_tensors(
    inspected: InspectedModel, backend: str, signature: Signature, batching: Batching
) -> str:
    config = new_config()
    if batching.is_safe and can_batch(config, signature):
        config.max_batch_size = _USUAL_BATCH
    complete_tensors(config, signature)
    lines = [*_head(inspected, backend), f"max_batch_size: {config.max_batch_size}"]
    if config.max_batch_size:
        lines.append(_LEFT_TO_THE_PROOF)
    lines += [_tensor("input", each) for each in config.input]
    lines += [_tensor("output", each) for each in config.output]
    return "\n".join(lines) + "\n"


def for_compiled(inspected: InspectedModel) -> str:
    lines = [*_head(inspected, "ascend"), "# The card reads the tensors and gears from the file."]
    return "\n".join(lines) + "\n"


def for_language(inspected: InspectedModel) -> str:
    parameters = {"max_streams": "8"}
    if model := inspected.hub_name or inspected.file_name:
        parameters["model"] = model
    lines = [
        f'parameters {{ key: "{key}" value {{ string_value: {_quoted(value)} }} }}'
        for key, value in parameters.items()
    ]
    return "\n".join(['backend: "llm"', *lines]) + "\n"


def _head(inspected: InspectedModel, backend: str) -> list[str]:
    lines = [f'backend: "{backend}"']
    if inspected.file_name:
        lines.append(f"default_model_filename: {_quoted(inspected.file_name)}")
    return lines


def _tensor(side: str, tensor: Config) -> str:
    reshape = " reshape { shape: [] }" if tensor.HasField("reshape") else ""
    kind = f"data_type: {enum_name(tensor, 'data_type')} dims: {list(tensor.dims)}{reshape}"
    return f"{side} {{ name: {_quoted(tensor.name)} {kind} }}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
