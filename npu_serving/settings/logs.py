"""From settings to the log."""

from npu_serving.core.logs import change_log_settings, log_to_file
from npu_serving.settings.flags import Settings


def apply_log_settings(settings: Settings) -> None:
    if settings.log_file:
        log_to_file(settings.log_file)
    changes = {name: getattr(settings, name) for name in ("log_info", "log_warning", "log_error")}
    changes["log_format"] = settings.log_format.replace("iso", "ISO")
    if settings.log_verbose:
        changes["log_verbose_level"] = settings.log_verbose
    change_log_settings(changes)
