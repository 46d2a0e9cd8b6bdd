"""Formats log records, and holds the log settings, which workers inherit in their environment.

Whatever a record holds, it cannot look like two records, nor control a terminal.
"""

import json
import logging
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from npu_serving.core.errors import invalid, quoted
from npu_serving.core.log_handlers import Rotation, SharedFile, StandardError
from npu_serving.core.streams import never_block_worker

# Controls but the tab, Unicode's own line breaks, what reorders text, and lone surrogates.
_UNSAFE = re.compile(r"[\0-\x08\n-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BARE_VALUE = re.compile(r"[\w.:/@+-]+")
_TRACEBACK_MARGIN = "\n  | "
_STANDARD = logging.Formatter()
_VARIABLE = "_NPU_SERVING_LOG"
_TIME_FORMATS = {"default": "%Y-%m-%d %H:%M:%S", "ISO8601": "%Y-%m-%dT%H:%M:%S%z"}
_SWITCH_OF = {logging.INFO: "log_info", logging.WARNING: "log_warning", logging.ERROR: "log_error"}
_logger = logging.getLogger("npu_serving")
LOG_DEFAULTS: Mapping[str, Any] = {
    "log_file": "",
    **dict.fromkeys(_SWITCH_OF.values(), True),
    "log_verbose_level": 0,
    "log_format": "default",
}
"""The names are Triton's."""
_settings = dict(LOG_DEFAULTS)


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


@dataclass
class _Handlers:
    has_stderr: bool = True
    rotation: Rotation = field(default_factory=Rotation)


_handlers = _Handlers()


class LogFormat(logging.Formatter):
    """Formats records as `log_format` says, even after that changes."""

    @property
    def is_json(self) -> bool:
        return bool(_settings["log_format"] == "json")

    def format(self, record: logging.LogRecord) -> str:
        return json_line(record) if self.is_json else plain_line(record, self.head(record))

    def head(self, record: logging.LogRecord) -> str:
        form = _TIME_FORMATS.get(_settings["log_format"], _TIME_FORMATS["default"])
        return f"{time.strftime(form, time.localtime(record.created))} {record.levelname}"


def log_to_stderr(level: int = logging.INFO) -> None:
    """Or, in a server's worker, wherever and however the server logs.

    Only our own logger is touched: the root logger belongs to the application.
    """
    _logger.setLevel(logging.DEBUG if _settings["log_verbose_level"] else level)
    if not _logger.handlers:
        never_block_worker()
        _inherit()
        _open_handlers()


def log_to_file(path: Path | None, rotation: Rotation, keeps_stderr: bool = False) -> None:
    """With no `path`, it only sets the rotation, for other log files."""
    file = str(path.absolute()) if path else ""
    has_changed = (file, rotation) != (_settings["log_file"], _handlers.rotation)
    _handlers.rotation = rotation
    if file and has_changed:
        _settings["log_file"], _handlers.has_stderr = file, keeps_stderr
        _open_handlers()
    _export_settings()


def rotation_of_logs() -> Rotation:
    return _handlers.rotation


def change_log_settings(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Applies the changes, and returns all the settings."""
    for name, value in changes.items():
        if name == "log_file":
            raise invalid("log file location can not be updated through network protocol")
        if name not in _settings:
            raise invalid(f"{quoted(name)} is not one of the log settings {list(_settings)}")
        is_known = name != "log_format" or value in [*_TIME_FORMATS, "json"]
        if type(value) is not type(_settings[name]) or not is_known or _is_out_of_range(value):
            raise invalid(f"{name} cannot be {quoted(value)}; it is now {_settings[name]!r}")
    _settings.update(changes)
    if "log_verbose_level" in changes:
        _logger.setLevel(logging.DEBUG if changes["log_verbose_level"] else logging.INFO)
    if changes:
        _share_handlers_with_asyncio()
        _export_settings()
    return dict(_settings)


def _is_out_of_range(value: object) -> bool:
    return isinstance(value, int) and not 0 <= value < 1 << 32


def _open_handlers() -> None:
    handlers: list[logging.Handler] = [StandardError()] if _handlers.has_stderr else []
    if file := _settings["log_file"]:
        handlers.append(SharedFile(Path(file), _handlers.rotation, falls_back=not handlers))
    for handler in handlers:
        handler.setFormatter(LogFormat())
        handler.addFilter(lambda record: _settings.get(_SWITCH_OF.get(record.levelno, ""), True))
    _logger.handlers[:] = handlers
    _logger.propagate = False
    _share_handlers_with_asyncio()


def _share_handlers_with_asyncio() -> None:
    """Its reports of failed callbacks would otherwise miss the file, or break a JSON stream."""
    if _settings["log_file"] or _settings["log_format"] == "json":
        asyncio_logger = logging.getLogger("asyncio")
        asyncio_logger.handlers, asyncio_logger.propagate = _logger.handlers, False


def _export_settings() -> None:
    exported = [os.getpid(), _settings, _handlers.has_stderr, astuple(_handlers.rotation)]
    if os.environ.get(_VARIABLE) != (text := json.dumps(exported)):
        os.environ[_VARIABLE] = text


def _inherit() -> None:
    with suppress(KeyError, ValueError, TypeError):
        server, settings, has_stderr, rotation = json.loads(os.environ[_VARIABLE])
        if server == os.getppid():  # Not a server that a user's model starts, say.
            _settings.update(settings)
            _handlers.has_stderr, _handlers.rotation = has_stderr, Rotation(*rotation)
            if _settings["log_verbose_level"]:
                _logger.setLevel(logging.DEBUG)
