"""From settings to the log."""

import os
from pathlib import Path

from npu_serving.core.log_handlers import Rotation
from npu_serving.core.logs import change_log_settings, log_to_file
from npu_serving.core.redaction import start_logging_bodies
from npu_serving.settings.flags import Settings


def apply_log_settings(settings: Settings) -> None:
    if settings.log_bodies:
        start_logging_bodies()
    rotation = Rotation(settings.log_max_size, settings.log_backups)
    if not settings.log_file and (folder := os.environ.get("SERVING_LOG_PATH")):
        log_to_file(Path(folder, "log", "serving.log"), rotation, keeps_stderr=True)
    else:
        log_to_file(settings.log_file, rotation)
    changes = {name: getattr(settings, name) for name in ("log_info", "log_warning", "log_error")}
    changes["log_format"] = settings.log_format.replace("iso", "ISO")
    if settings.log_verbose:
        changes["log_verbose_level"] = settings.log_verbose
    change_log_settings(changes)
