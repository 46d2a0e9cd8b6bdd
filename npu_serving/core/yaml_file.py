"""Reads a YAML file of settings."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from npu_serving.core.errors import bad_setup, one_line
from npu_serving.core.text import read_text, retype_hint, retype_hint_at

# What a web page or a Chinese keyboard puts where YAML needs a plain space, colon or quote.
_LOOK_ALIKE = re.compile(
    r"^ *(?:(?:- +)?(?:[\w-]+:[\xa0\u3000]|[\w-]+: +[\u2018\u201c](?=[ -~]*[\u2019\u201d]))"
    r"|- +[\xa0\u3000](?=.)|-?[\xa0\u3000]|[\w-]+\uff1a)",
    re.M | re.A,
)


def read_mapping(path: Path) -> dict[Any, Any]:
    import yaml

    from npu_serving.core.yaml_loader import load

    if found := _look_alike_in(text := read_text(path)):
        number, mark = text.count("\n", 0, found.end()) + 1, unicodedata.name(found[0][-1]).lower()
        raise bad_setup(f"{path}, line {number}: retype the {mark} in ASCII")
    try:
        document = load(text, str(path))
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line + 1 if error.problem_mark else 0
        where = f"{path}, line {number}" if number else path
        # An open bracket is noticed only on a later line.
        opened = error.context_mark.line + 1 if error.context_mark else 0
        hint = retype_hint_at(text, number) or retype_hint_at(text, opened)
        if "'\\t'" in str(error.problem):
            hint = "; YAML takes spaces here, and no tabs"
        raise bad_setup(f"{where}: not YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise bad_setup(f"{path}: not YAML: {one_line(error)}") from None
    if document is not None and not isinstance(document, dict):
        raise bad_setup(f"{path}: expected lines of the form `name: value`")
    return document or {}


def _look_alike_in(text: str) -> re.Match[str] | None:
    """In a quoted or block string, they are the user's text."""
    import yaml

    if not (found := list(_LOOK_ALIKE.finditer(text))):
        return None
    is_text = bytearray(len(text))
    with suppress(yaml.YAMLError, ValueError, OverflowError):
        for token in yaml.scan(text):
            if isinstance(token, yaml.ScalarToken) and not token.plain:
                start, end = token.start_mark.index, token.end_mark.index
                is_text[start:end] = b"\1" * (end - start)
    return next((each for each in found if not is_text[each.end() - 1]), None)


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name; empty if no known one is near."""
    nearest = get_close_matches(str(name).lower(), list(known), 1)
    return retype_hint(str(name)) or (f"; did you mean {nearest[0]!r}?" if nearest else "")
