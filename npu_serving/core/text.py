"""Reads text files as editors really save them."""

import logging
import re
import unicodedata
from pathlib import Path

from npu_serving.core.errors import bad_setup
from npu_serving.core.shortages import cannot_read

log = logging.getLogger(__name__)

# Each further encoding would make chardet misread more short Chinese and Western files.
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_ENCODINGS = (*_UNICODE, "gb18030", "cp1252")
# Windows makes CR CR LF of a CR LF that is written in text mode.
_LINE_END = re.compile(r"\r{1,3}\n|\r")
_STRING_OR_COMMENT = re.compile(r""""[^"]*"|'[^']*'|#.*""")
_LOOK_ALIKE = re.compile(
    "[\u2010-\u2015\u2018\u2019\u201c\u201d\u2212\u3001\u3002\u3010\u3011\uff01-\uff5e]"
)


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16, GB18030 or Windows-1252, with LF for each line end."""
    import chardet

    try:
        data = path.read_bytes()
        found = chardet.detect(
            data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False
        )
        # chardet names no encoding for text that starts as a binary format does, such as "OTTO".
        text = data.decode(encoding := found["encoding"] or "utf-8")
    except OSError as error:
        raise cannot_read(path, error) from None
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        raise bad_setup(f"{path} is not text; save it as UTF-8")
    if encoding not in _UNICODE:
        log.info("%s is read as %s; if its text comes out wrong, save it as UTF-8", path, encoding)
    return _LINE_END.sub("\n", text.lstrip("\ufeff"))


def read_lines(path: Path) -> list[str]:
    """The lines of a file. `str.splitlines` would also split at characters such as U+2028."""
    return read_text(path).removesuffix("\n").split("\n")


def retype_hint(text: str) -> str:
    """The end of a message about `text`, if it has a character that only looks like ASCII."""
    found = _LOOK_ALIKE.search(text)
    return f"; retype the {unicodedata.name(found[0]).lower()} in ASCII" if found else ""


def retype_hint_at(text: str, line: int) -> str:
    """`retype_hint` for one line of a config, counted from 1, without its strings and comment."""
    return retype_hint(_STRING_OR_COMMENT.sub("", "".join(text.split("\n")[line - 1 : line])))
