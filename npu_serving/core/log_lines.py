"""A record as text. Whatever it holds, it cannot pass for two, nor steer a terminal."""

import json
import logging
import re
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

# Controls but the tab, Unicode's own line breaks, what reorders text, and lone surrogates.
_UNSAFE = re.compile(r"[\0-\x08\n-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BARE_VALUE = re.compile(r"[\w.:/@+-]+")
_TRACEBACK_MARGIN = "\n  | "
_STANDARD = logging.Formatter()


def plain_line(record: logging.LogRecord, head: str) -> str:
    """Only a traceback takes further lines, each behind a margin that no record starts with."""
    pairs = [f"{name}={_plain_value(value)}" for name, value in _fields(record).items()]
    lines = [" ".join([head, record.getMessage(), *pairs])]
    if traceback := _traceback(record):
        lines += traceback.split("\n")
    return _TRACEBACK_MARGIN.join(_UNSAFE.sub(_python_escape, line) for line in lines)


def json_line(record: logging.LogRecord) -> str:
    created = datetime.fromtimestamp(record.created, timezone.utc)
    document: dict[str, Any] = {
        "time": created.isoformat(timespec="milliseconds"),
        "level": record.levelname,
        "logger": record.name,
        "pid": record.process,
        "message": record.getMessage(),
    }
    if traceback := _traceback(record):
        document["traceback"] = traceback
    own = {name: value for name, value in _fields(record).items() if name not in document}
    pairs = [f"{_as_json(name)}:{_as_json(value)}" for name, value in (document | own).items()]
    return _UNSAFE.sub(_json_escape, "{" + ",".join(pairs) + "}")


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    request_id, further = getattr(record, "request_id", None), getattr(record, "fields", None)
    fields = {"request_id": request_id} if request_id else {}
    if isinstance(further, Mapping):
        fields |= {str(name): value for name, value in further.items()}
    return fields


def _traceback(record: logging.LogRecord) -> str:
    """The extra `traceback` is for one that came as text, from another process."""
    parts = [
        record.exc_info and _STANDARD.formatException(record.exc_info),
        record.stack_info,
        getattr(record, "traceback", None),
    ]
    return "\n".join(str(part) for part in parts if part)


def _plain_value(value: object) -> str:
    return value if isinstance(value, str) and _BARE_VALUE.fullmatch(value) else _as_json(value)


def _as_json(value: object) -> str:
    try:
        return json.dumps(
            value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=str
        )
    except (TypeError, ValueError):
        return _as_json(str(value))


def _python_escape(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def _json_escape(match: re.Match[str]) -> str:
    is_surrogate = "\ud800" <= match[0] <= "\udfff"  # Strict parsers refuse one, even escaped.
    return "\ufffd" if is_surrogate else f"\\u{ord(match[0]):04x}"
