"""Gives a Python model the server's logs and metrics, and lets it load other models."""

import logging
from collections.abc import Mapping
from enum import Enum, IntEnum
from typing import Any

from npu_serving.backends.python import arguments
from npu_serving.backends.python.errors import TritonModelException
from npu_serving.backends.python.server_proxy import SERVER
from npu_serving.core.errors import ServingError


def _ask(verb: str, *given: object) -> Any:
    if isinstance(answer := SERVER.ask(verb, *given), ServingError):
        raise TritonModelException(answer.message)
    return answer


def get_model_dir() -> str:
    return SERVER.model_folder


def load_model(model_name: str, config: str = "", files: dict[str, bytes] | None = None) -> None:
    name, config = arguments.text("model_name", model_name), arguments.text("config", config)
    if not (files is None or isinstance(files, dict)):
        raise TritonModelException(f"failed to load model {name!r}: files must be a dict")
    contents = {
        arguments.text("a file's path", path): bytes(arguments.instance("a file", content, bytes))
        for path, content in (files or {}).items()
    }
    _ask("load", name, config, contents)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    with_dependents = arguments.flag("unload_dependents", unload_dependents)
    _ask("unload", arguments.text("model_name", model_name), with_dependents)


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    name = arguments.text("model_name", model_name)
    version = arguments.text("model_version", model_version)
    if version and not version.isdecimal():
        raise TritonModelException(f"a model's version is a whole number, not {version!r}")
    return bool(_ask("is_ready", name, version))


class LogLevel(IntEnum):
    VERBOSE = logging.DEBUG
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR


class Logger:
    VERBOSE, INFO, WARNING, ERROR = LogLevel

    @staticmethod
    def log(message: str, level: LogLevel = LogLevel.INFO) -> None:
        number = int(arguments.instance("level", level, LogLevel))
        SERVER.tell("log", number, arguments.text("a log's message", message))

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
        is_text = isinstance(labels, dict) and all(isinstance(v, str) for v in labels.values())
        if not is_text:
            raise TritonModelException(f"metric {family!r}: labels must be a dict of str values")
        if buckets is not None:
            if kind != "histogram" or not isinstance(buckets, list):
                raise TritonModelException(
                    f"metric {family!r}: only a histogram takes buckets, in a list"
                )
            buckets = [arguments.real("a bucket", each) for each in buckets]
        pairs = sorted((str(k), arguments.text("a label", v)) for k, v in labels.items())
        self._kind, self._key = kind, (family, tuple(pairs))
        _ask("add_metric", *self._key, buckets)

    def increment(self, value: float) -> None:
        value = arguments.real("value", value)
        is_allowed = self._kind == "gauge" or (self._kind == "counter" and value >= 0)
        self._change("increment", value, is_allowed)

    def set(self, value: float) -> None:
        self._change("set", arguments.real("value", value), self._kind == "gauge")

    def observe(self, value: float) -> None:
        self._change("observe", arguments.real("value", value), self._kind == "histogram")

    def value(self) -> float:
        if self._kind == "histogram":
            raise TritonModelException("a histogram has no single value")
        return float(_ask("read_metric", *self._key))

    def _change(self, how: str, value: float, is_allowed: bool) -> None:
        if not is_allowed:
            raise TritonModelException(f"a {self._kind} does not take {how}({value})")
        SERVER.tell("change_metric", *self._key, how, value)


class _MetricKind(Enum):
    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = _MetricKind

    def __init__(self, name: str, description: str, kind: _MetricKind) -> None:
        self._name = arguments.text("name", name)
        self._kind = arguments.instance("kind", kind, _MetricKind).value
        _ask(
            "add_metric_family", self._name, arguments.text("description", description), self._kind
        )

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: list[float] | None = None
    ) -> Metric:
        return Metric(self._name, self._kind, {} if labels is None else labels, buckets)


class PreferredMemory:
    """Accepted, for models that ask: tensors are always in the host's memory."""

    def __init__(self, preferred_memory_type: int = 0, preferred_device_id: int = 0) -> None:
        self.preferred_memory_type = arguments.integer("the type", preferred_memory_type, 0, 2)
        self.preferred_device_id = arguments.integer("the id", preferred_device_id, -1, 2**63)


TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1
