"""Reading a config as text or JSON, and saying where in it a mistake lies."""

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

Place: TypeAlias = tuple[str | int, ...]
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
    """In a field of a config, whose file the finder need not know."""

    def __init__(self, place: Place, message: str) -> None:
        super().__init__(Cause.BAD_SETUP, message)
        self.place = place


@dataclass(frozen=True)
class ConfigSource:
    """Where a config came from."""

    name: str
    text: str = ""

    def explain(self, error: ConfigError) -> ServingError:
        lines = {place: line for line, place in reversed(_fields(self.text))}
        nearest = (error.place[:end] for end in range(len(error.place), 0, -1))
        line = next((lines[place] for place in nearest if place in lines), None)
        where = f"{self.name}:{line}" if line else self.name
        return bad_setup(f"{where}: {format_field(error.place)}: {error.message}")


def read_config(path: Path) -> tuple[Config, ConfigSource]:
    source = ConfigSource(str(path), read_text(path))
    try:
        return text_format.Parse(source.text, new_config()), source
    except text_format.ParseError as error:
        line = error.GetLine() or source.text.count("\n") + 1
        before = [place for at, place in _fields(source.text) if at <= line]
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


def format_field(place: Place) -> str:
    return "".join(f"[{each}]" if isinstance(each, int) else f".{each}" for each in place)[1:]


def _fields(text: str) -> list[tuple[int, Place]]:
    """The line and place of each field. The parser keeps no such record."""
    found: list[tuple[int, Place]] = []
    seen: Counter[Place] = Counter()
    outer: list[tuple[Place, str]] = []
    place: Place = ()
    field, wants_value, in_list = "", False, [False]
    for number, line in enumerate(text.split("\n"), start=1):
        for token in _TOKEN.findall(line):
            if token in "{<":
                outer.append((place, field))
                place = (*place, field)
                if field in _REPEATED:
                    seen[place] += 1
                    place = (*place, seen[place] - 1)
                    found.append((number, place))
                in_list.append(False)
                wants_value = False
            elif token in "}>" and outer:
                place, field = outer.pop()
                in_list.pop()
            elif token in "[]":
                in_list[-1], wants_value = token == "[", False
            elif token == ":":
                wants_value = True
            elif token.isidentifier() and not (wants_value or in_list[-1]):
                field = token
                found.append((number, (*place, field)))
            elif not token.startswith("#"):
                wants_value = False
    return found
