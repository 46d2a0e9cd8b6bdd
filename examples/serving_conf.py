"""Writes the four configuration files of a model, as Paddle Serving's `save_model` does.

The field names and numbers are those of Paddle Serving's general_model_config.proto.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

TYPE_NUMBERS = {
    "int64": 0,
    "float32": 1,
    "int32": 2,
    "float64": 3,
    "int16": 4,
    "float16": 5,
    "uint8": 7,
    "int8": 8,
    "bool": 9,
    "complex64": 10,
    "complex128": 11,
    "object": 20,  # Text.
}


@dataclass(frozen=True)
class Variable:
    name: str
    alias: str
    dtype: str
    shape: Sequence[int]
    lod: bool = False


def write_confs(
    server: Path, client: Path, feeds: Sequence[Variable], fetches: Sequence[Variable]
) -> None:
    config = config_class()(
        feed_var=[_entry(variable, "feed_type") for variable in feeds],
        fetch_var=[_entry(variable, "fetch_type") for variable in fetches],
    )
    write_conf(config, server, "server")
    write_conf(config, client, "client")


def write_conf(config: Any, folder: Path, side: str) -> None:
    folder.mkdir(exist_ok=True)
    (folder / f"serving_{side}_conf.prototxt").write_text(str(config))
    (folder / f"serving_{side}_conf.stream.prototxt").write_bytes(config.SerializeToString())


def config_class() -> Any:
    """The protobuf message that each of the files holds."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto")
    config = file.message_type.add(name="Config")
    for number, role in enumerate(["feed", "fetch"], 1):
        config.field.add(name=f"{role}_var", number=number, type_name=role, label="LABEL_REPEATED")
        fields = file.message_type.add(name=role).field
        fields.add(name="name", number=1, type="TYPE_STRING")
        fields.add(name="alias_name", number=2, type="TYPE_STRING")
        fields.add(name="is_lod_tensor", number=3, type="TYPE_BOOL")
        fields.add(name=f"{role}_type", number=4, type="TYPE_INT32")
        fields.add(name="shape", number=5, type="TYPE_INT32", label="LABEL_REPEATED")
    return message_factory.GetMessages([file])["Config"]


def _entry(variable: Variable, type_field: str) -> dict[str, object]:
    return {
        "name": variable.name,
        "alias_name": variable.alias,
        "is_lod_tensor": variable.lod,
        type_field: TYPE_NUMBERS[variable.dtype],
        "shape": [-1] if variable.lod else [size for size in variable.shape if size >= 0],
    }
