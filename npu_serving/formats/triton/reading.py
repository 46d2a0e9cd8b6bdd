"""Reads a config as text or JSON, and says on which line an error is."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from google.protobuf import json_format, text_format

from npu_serving.core.errors import Cause, ServingError, bad_setup, one_line
from npu_serving.core.text import read_text, retype_hint_at
from npu_serving.formats.triton.schema import SCHEMA, Config, new_config

CONFIG_FILE = "config.pbtxt"

FieldPath: TypeAlias = tuple[str | int, ...]
"""A field's path. A repeated message is followed by its index."""

_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[\w.+-]+|\S""")
_REPEATED = frozenset(
    name
    for members in SCHEMA.values()
    if not isinstance(members, dict)
    for _, kind, name in members
    if kind.endswith("[]")
)


class ConfigError(ServingError):
    """Reports an error in one field of a config. `ConfigSource` adds the file and line."""

    def __init__(self, field_path: FieldPath, message: str) -> None:
        super().__init__(Cause.BAD_SETUP, message)
        self.field_path = field_path


@dataclass(frozen=True)
class ConfigSource:
    """Holds a config's name and text, to find the line of an error."""

    name: str
    text: str = ""

    def explain(self, error: ConfigError) -> ServingError:
        lines = {field_path: line for line, field_path in reversed(_fields(self.text))}
        nearest = (error.field_path[:end] for end in range(len(error.field_path), 0, -1))
        line = next((lines[field_path] for field_path in nearest if field_path in lines), None)
        where = f"{self.name}:{line}" if line else self.name
        return bad_setup(f"{where}: {format_field(error.field_path)}: {error.message}")


def read_config(path: Path) -> tuple[Config, ConfigSource]:
    source = ConfigSource(str(path), read_text(path))
    try:
        return text_format.Parse(source.text, new_config()), source
    except text_format.ParseError as error:
        line = error.GetLine() or source.text.count("\n") + 1
        before = [field_path for at, field_path in _fields(source.text) if at <= line]
        why = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error)).replace('"inference.', '"')
        field = f" {format_field(before[-1])}:" if before else ""
        why = one_line(why, 200).removesuffix(".") + retype_hint_at(source.text, line)
        raise bad_setup(f"{path}:{line}:{field} {why}") from None
    except ValueError as error:  # An enum given as a number past 32 bits.
        raise bad_setup(f"{path}: {one_line(error, 200)}") from None


def config_from_json(text: str, name: str) -> tuple[Config, ConfigSource]:
    try:
        return json_format.Parse(text, new_config()), ConfigSource(name)
    except (json_format.ParseError, RecursionError) as error:
        why = one_line(error, 200).encode(errors="replace").decode()  # Half a surrogate pair.
        raise bad_setup(f"{name} cannot be read: {why}") from None


def format_field(field_path: FieldPath) -> str:
    return "".join(f"[{each}]" if isinstance(each, int) else f".{each}" for each in field_path)[1:]


def _fields(text: str) -> list[tuple[int, FieldPath]]:
    """The line and path of each field. The parser keeps no such record."""
    found: list[tuple[int, FieldPath]] = []
    seen: Counter[FieldPath] = Counter()
    outer: list[tuple[FieldPath, str]] = []
    field_path: FieldPath = ()
    field, wants_value, in_list = "", False, [False]
    for number, line in enumerate(text.split("\n"), start=1):
        for token in _TOKEN.findall(line):
            if token in "{<":
                outer.append((field_path, field))
                field_path = (*field_path, field)
                if field in _REPEATED:
                    seen[field_path] += 1
                    field_path = (*field_path, seen[field_path] - 1)
                    found.append((number, field_path))
                in_list.append(False)
                wants_value = False
            elif token in "}>" and outer:
                field_path, field = outer.pop()
                in_list.pop()
            elif token in "[]":
                in_list[-1], wants_value = token == "[", False
            elif token == ":":
                wants_value = True
            elif token.isidentifier() and not (wants_value or in_list[-1]):
                field = token
                found.append((number, (*field_path, field)))
            elif not token.startswith("#"):
                wants_value = False
    return found
