"""The log's settings. Triton has most of them too."""

from dataclasses import dataclass
from pathlib import Path

from npu_serving.core import values
from npu_serving.core.log_handlers import Rotation
from npu_serving.core.values import one_of, truth
from npu_serving.settings.flag import setting


@dataclass(frozen=True)
class LogSettings:
    log_verbose: int = setting(0, values.verbosity, "1 or more logs details")
    log_bodies: bool = setting(False, None, "for debugging: log messages that may quote a request")
    log_info: bool = setting(True, truth, "log what happens")
    log_warning: bool = setting(True, truth, "log warnings")
    log_error: bool = setting(True, truth, "log errors")
    log_format: str = setting(
        "default", one_of("default", "iso8601", "json"), "default, ISO8601 (of times) or json"
    )
    log_file: Path | None = setting(None, values.path, "in place of standard error")
    log_max_size: int = setting(
        Rotation.max_size, values.whole(1024), "bytes at which a log file is rotated"
    )
    log_backups: int = setting(Rotation.backups, values.whole(1, 1000), "rotated files to keep")
