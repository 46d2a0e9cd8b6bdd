"""Reads a pipeline's `config.yml`. The keys and defaults are those of Paddle Serving 0.9.0."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from numbers import Real
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from npu_serving.core.errors import ServingError, bad_setup, quoted
from npu_serving.core.text import retype_hint
from npu_serving.core.yaml_file import did_you_mean
from npu_serving.pipeline.launch import IGNORED_KEYS
from npu_serving.settings.flags import FLAGS

log = logging.getLogger(__name__)

_Section = TypeVar("_Section")
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "lines of the form `name: value`",
}
_BOUNDS = {
    **dict.fromkeys(["rpc_port", "http_port", "prometheus_port"], (0, 65535)),
    **dict.fromkeys(["concurrency", "batch_size", "thread_num"], (1, 1024)),
    **dict.fromkeys(["worker_num", "retry"], (1, 65535)),
    "device_type": (-1, 6),
}
_LONGEST_TIME = 10**12
_NOT_FLAGS_HERE = {"model", "port", "dry_run", "enable_prometheus", "prometheus_port"}


@dataclass
class TopConfig:
    rpc_port: int | None = None
    http_port: int | None = None
    worker_num: int = 1
    build_dag_each_worker: bool = False
    dag: dict[Any, Any] = field(default_factory=dict)
    op: dict[Any, Any] = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict, init=False)
    """Most flags of `serve` may be keys too."""


@dataclass
class DagConfig:
    is_thread_op: bool = True
    retry: int = 1
    use_profile: bool = False
    tracer: dict[Any, Any] = field(default_factory=dict)
    enable_prometheus: bool = False
    prometheus_port: int | None = None
    client_type: str = "brpc"


@dataclass
class TracerConfig:
    interval_s: float = -1


@dataclass
class OpConfig:
    concurrency: int = 1
    batch_size: int = 1
    auto_batching_timeout: float = -1
    timeout: float = -1
    retry: int = 1
    server_endpoints: list[str] | None = None
    client_type: str = "brpc"
    client_config: str | None = None
    fetch_list: list[str] | None = None
    use_encryption_model: bool = False
    encryption_key: str = ""
    local_service_conf: dict[Any, Any] = field(default_factory=dict)


@dataclass
class LocalConfig:
    model_config: str | None = None
    client_type: str = "local_predictor"
    fetch_list: list[str] | None = None
    device_type: int = -1
    devices: str = ""
    thread_num: int = 2
    mem_optim: bool = True
    flags: dict[str, Any] = field(default_factory=dict, init=False)


_PLACES: dict[type, str] = {
    TopConfig: "at the top level",
    DagConfig: "under dag",
    TracerConfig: "under dag.tracer",
    OpConfig: "under op.NAME",
    LocalConfig: "under op.NAME.local_service_conf",
}


def _keys_of(kind: type) -> list[str]:
    names = [each.name for each in fields(kind)]
    flags = sorted(set(FLAGS) - _NOT_FLAGS_HERE) if "flags" in names else []
    return [name for name in names if name != "flags"] + flags


@dataclass
class ConfigReader:
    """Reads the sections of a config, and names the key in each error."""

    source: str
    ignored: dict[str, Any] = field(default_factory=dict)
    """The keys met so far that have no effect, by their whole paths."""

    def read(self, kind: type[_Section], document: Mapping[Any, Any], path: str = "") -> _Section:
        """A null takes the default, and an unknown key gets a warning."""
        types = {each.name: each.type for each in fields(kind) if each.init}  # type: ignore[arg-type]
        section = kind()
        flags = getattr(section, "flags", None)
        known = [*_keys_of(kind), *IGNORED_KEYS]
        for key, value in document.items():
            if key not in known:
                places = " or ".join(at for each, at in _PLACES.items() if key in _keys_of(each))
                hint = f"; it belongs {places}" if places else did_you_mean(key, known)
                log.warning("%s: %s%s is unknown, and is ignored%s", self.source, path, key, hint)
            elif value is None:
                continue
            elif key in types:
                setattr(section, key, self._value(f"{path}{key}", types[key], value))
            elif key in IGNORED_KEYS:
                self.ignored[f"{path}{key}"] = value
            elif flags is not None:
                flags[key] = value
        return section

    def read_op(self, document: Mapping[Any, Any], path: str) -> tuple[OpConfig, LocalConfig]:
        """A key of `local_service_conf` that is one level too high counts, unless it is set there.

        Paddle Serving ignores it, and the op then runs on another device, or has no model.
        """
        inner = f"{path}local_service_conf"
        only_local = set(_keys_of(LocalConfig)) - set(_keys_of(OpConfig))
        misplaced = {key: value for key, value in document.items() if key in only_local}
        op = self.read(OpConfig, {k: v for k, v in document.items() if k not in misplaced}, path)
        for key in misplaced:
            fate = "ignored" if key in op.local_service_conf else "read as if it were there"
            log.warning("%s: %s%s belongs under %s, and is %s", self.source, path, key, inner, fate)
        return op, self.read(LocalConfig, misplaced | op.local_service_conf, f"{inner}.")

    def _value(self, path: str, declared: Any, value: Any) -> Any:
        declared = get_args(declared)[0] if isinstance(declared, UnionType) else declared
        kind, key = get_origin(declared) or declared, path.rpartition(".")[2]
        if key == "devices" and isinstance(value, int | list):
            return ",".join(map(str, value)) if isinstance(value, list) else str(value)
        if kind is list and isinstance(value, str | tuple):
            return [value] if isinstance(value, str) else list(value)
        if kind in (int, float) and isinstance(value, str):
            # A template quotes its numbers, and YAML takes 1e3 for text.
            with suppress(ValueError):
                value = kind(value)
        if kind is bool and isinstance(value, str):
            value = {"true": True, "false": False}.get(value.lower(), value)
        is_kind = isinstance(value, Real if kind is float else kind)
        if not is_kind or (kind is not bool and isinstance(value, bool)):
            hint = retype_hint(str(value))
            raise self.wrong(path, f"expected {_KINDS[kind]}, but got {quoted(value)}{hint}")
        if kind is float and not abs(value) < _LONGEST_TIME:
            raise self.wrong(path, f"expected a number under {_LONGEST_TIME}, but got {value}")
        if key in _BOUNDS and not _BOUNDS[key][0] <= value <= _BOUNDS[key][1]:
            lowest, highest = _BOUNDS[key]
            raise self.wrong(path, f"expected a number from {lowest} to {highest}, but got {value}")
        return value

    def wrong(self, path: str, problem: str) -> ServingError:
        return bad_setup(f"{self.source}: {path}: {problem}")


def device_flags(local: LocalConfig) -> dict[str, Any]:
    """`device_type` and `devices`, as flags of `serve`."""
    ids = {"gpu_ids": local.devices} if local.devices.strip() else {}
    on_gpu = {"gpu_ids": "0", **ids}
    by_type: dict[int, dict[str, Any]] = {
        -1: ids,
        1: on_gpu,
        2: {**on_gpu, "use_trt": True},
        4: {"use_xpu": True},
        5: {**ids, "use_ascend_cl": True, "use_lite": True},
        6: {**ids, "use_ascend_cl": True},
    }
    return by_type.get(local.device_type, {})
