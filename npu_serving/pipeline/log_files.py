"""Writes ops' log lines to the files where Paddle Serving's users look for them."""

import logging
import os
from pathlib import Path

from npu_serving.core.log_handlers import SharedFile
from npu_serving.core.logs import LogFormat, rotation_of_logs
from npu_serving.pipeline.worker.job import CURRENT_JOB


def log_folder() -> Path:
    return Path(os.environ.get("SERVING_LOG_PATH", ""), "PipelineServingLogs").absolute()


class _StockFormat(LogFormat):
    def format(self, record: logging.LogRecord) -> str:
        job = CURRENT_JOB.get()
        if job and not hasattr(record, "request_id"):
            record.request_id = job.request_id
        if job and self.is_json:
            own = getattr(record, "fields", None)
            ids = {"log_id": job.log_id, "data_id": job.data_id}
            record.fields = ids | (own if isinstance(own, dict) else {})
        return super().format(record)

    def head(self, record: logging.LogRecord) -> str:
        job = CURRENT_JOB.get()
        ids = f" (log_id={job.log_id} data_id={job.data_id})" if job else ""
        where = f"{record.filename}:{record.lineno}"
        return f"{record.levelname} {self.formatTime(record)} [{where}]{ids}"


def log_file(name: str, level: int = logging.INFO, falls_back: bool = True) -> logging.Handler:
    """It makes its folder at the first line."""
    handler = SharedFile(log_folder() / name, rotation_of_logs(), falls_back)
    handler.setLevel(level)
    handler.setFormatter(_StockFormat())
    return handler


def log_users_lines_to_files() -> None:
    """Unless the script has set up logging for itself."""
    root = logging.getLogger()
    if not root.handlers:
        root.addHandler(log_file("pipeline.log"))
        root.addHandler(log_file("pipeline.log.wf", logging.WARNING, falls_back=False))
        root.setLevel(min(root.level, logging.INFO))
