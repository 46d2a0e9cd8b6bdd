"""Gives a Python model the server's logs and metrics, and lets it load other models."""

import logging
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any

from npu_serving.backends.python.errors import TritonModelException, as_text
from npu_serving.backends.python.server_proxy import SERVER
from npu_serving.core.errors import ServingError


def _ask(verb: str, *arguments: object) -> Any:
    if isinstance(answer := SERVER.ask(verb, *arguments), ServingError):
        raise TritonModelException(answer.message)
    return answer


def get_model_dir() -> str:
    return SERVER.model_folder


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    _ask("load", as_text(model_name), as_text(config), dict(files or {}))


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    _ask("unload", as_text(model_name), unload_dependents)


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return bool(_ask("is_ready", as_text(model_name), as_text(model_version)))


class LogLevel(IntEnum):
    VERBOSE = logging.DEBUG
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR


class Logger:
    VERBOSE, INFO, WARNING, ERROR = LogLevel

    @staticmethod
    def log(message: str, level: LogLevel = LogLevel.INFO) -> None:
        SERVER.tell("log", int(level), as_text(message))

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, LogLevel.VERBOSE)

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message, LogLevel.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, LogLevel.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, LogLevel.ERROR)


class Metric:
    def __init__(self, family: str, kind: str, labels: Mapping[str, str], buckets: Any) -> None:
        self._kind = kind
        self._key = (family, tuple(sorted((str(k), str(v)) for k, v in labels.items())))
        _ask("add_metric", *self._key, None if buckets is None else list(map(float, buckets)))

    def increment(self, value: float) -> None:
        is_allowed = self._kind == "gauge" or (self._kind == "counter" and value >= 0)
        self._change("increment", value, is_allowed)

    def set(self, value: float) -> None:
        self._change("set", value, self._kind == "gauge")

    def observe(self, value: float) -> None:
        self._change("observe", value, self._kind == "histogram")

    def value(self) -> float:
        return float(_ask("read_metric", *self._key))

    def _change(self, how: str, value: float, is_allowed: bool) -> None:
        if not is_allowed:
            raise TritonModelException(f"a {self._kind} does not take {how}({value})")
        SERVER.tell("change_metric", *self._key, how, float(value))


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"

    def __init__(self, name: str, description: str, kind: str) -> None:
        self._name, self._kind = name, kind
        _ask("add_metric_family", name, description, kind)

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Iterable[float] | None = None
    ) -> Metric:
        return Metric(self._name, self._kind, labels or {}, buckets)


class PreferredMemory:
    """Accepted, for models that ask: tensors are always in the host's memory."""

    def __init__(self, preferred_memory_type: int = 0, preferred_device_id: int = 0) -> None:
        self.preferred_memory_type = preferred_memory_type
        self.preferred_device_id = preferred_device_id


TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1
