"""Imitates Paddle Serving's `Server` and its op makers, which gather the flags of `serve`."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from npu_serving.core.errors import bad_setup
from npu_serving.formats.prototxt import SERVER_CONFIG, read_config
from npu_serving.pipeline import launch
from npu_serving.settings.chain import serve_models
from npu_serving.settings.config_file import parse_settings
from npu_serving.settings.ignored_flags import ALL_FLAGS
from npu_serving.settings.stock_ops import WITH_A_MODEL, check_is_built_in

_FLAG_OF_SETTER = {
    "num_threads": "thread",
    "gpuid": "gpu_ids",
    "ir_optimize": "ir_optim",
    "max_concurrency": "max_queue_size",
    "trt": "use_trt",
    "lite": "use_lite",
    "xpu": "use_xpu",
    "ascend_cl": "use_ascend_cl",
    "enable_dist_model": "use_dist_model",
    "dist_worker_serving_endpoint": "dist_worker_serving_endpoints",
}
_IGNORED_SETTERS = ("reload_interval", "trt_dynamic_shape_info")


class _Node(NamedTuple):
    name: str
    kind: str
    inputs: tuple[str, ...]


class OpMaker:
    def __init__(self) -> None:
        self._numbers: dict[str, itertools.count[int]] = defaultdict(itertools.count)

    def create(
        self,
        node_type: str,
        engine_name: str | None = None,
        inputs: Sequence[_Node] = (),
        outputs: object = (),
        addresses: object = (),
    ) -> _Node:
        check_is_built_in(node_type)
        name = engine_name or f"{node_type}_{next(self._numbers[node_type])}"
        return _Node(name, node_type, tuple(node.name for node in inputs))


class OpSeqMaker:
    def __init__(self) -> None:
        self._nodes: list[_Node] = []

    def add_op(self, node_str: _Node) -> None:
        if node_str.inputs not in ((), tuple(node.name for node in self._nodes[-1:])):
            raise bad_setup(
                f"op {node_str.name} must follow the op before it, and no other: a Server's ops "
                "form a chain here. For a graph that branches, use a pipeline"
            )
        self._nodes.append(node_str)

    def get_op_sequence(self) -> list[_Node]:
        return self._nodes


class OpGraphMaker(OpSeqMaker):
    get_op_graph = OpSeqMaker.get_op_sequence


class Server:
    def __init__(self) -> None:
        self._flags: dict[str, Any] = {"port": 9292}
        self._nodes: list[_Node] = []

    def __getattr__(self, name: str) -> Callable[..., None]:
        """`set_X(value)` sets the flag X. With no value, it turns a switch on."""
        setting = name.removeprefix("set_")
        flag = _FLAG_OF_SETTER.get(setting, setting)
        if setting in _IGNORED_SETTERS:
            return lambda value: launch.warn_of_ignored("Server", {name: value})
        if setting == name or flag not in ALL_FLAGS:
            raise AttributeError(f"npu_serving does not provide Server.{name}")

        def set_flag(*values: object, **named: object) -> None:
            value = next(itertools.chain(values, named.values()), True)
            # To the stock server, a concurrency of 0 is no limit.
            self._flags[flag] = value or None if flag == "max_queue_size" else value

        return set_flag

    def set_op_sequence(self, op_seq: list[_Node]) -> None:
        self._nodes = [node for node in op_seq if node.kind in WITH_A_MODEL]

    set_op_graph = set_op_sequence

    def set_memory_optimize(self, flag: bool = False) -> None:
        self._flags["mem_optim_off"] = not flag

    def use_mkl(self, flag: bool) -> None:
        self._flags["use_mkl"] = flag

    def load_model_config(self, model_config_paths_args: Any) -> None:
        given = model_config_paths_args
        if isinstance(given, Mapping):
            given = [given[node] for node in self._nodes]
        paths = [given] if isinstance(given, str | Path) else given
        self._flags["model"] = list(map(str, paths))

    def get_fetch_list(self) -> list[str]:
        config = read_config(Path(self._flags["model"][-1], SERVER_CONFIG))
        return [spec.public_name for spec in config.outputs]

    def prepare_server(
        self,
        workdir: object = None,
        port: int = 9292,
        device: str | None = None,
        use_encryption_model: bool = False,
        cube_conf: object = None,
    ) -> None:
        self._flags |= {"port": port, "use_encryption_model": use_encryption_model}
        device = device or self._flags.get("device")
        self._flags["device"] = None
        if device == "gpu":
            self._flags.setdefault("gpu_ids", 0)
        launch.warn_of_ignored("Server", {"cube_conf": cube_conf})

    def run_server(self) -> None:
        """Returns after SIGTERM or SIGINT."""
        if not self._flags.get("model"):
            raise bad_setup("call load_model_config() before run_server()")
        given = parse_settings(self._flags, "Server") | launch.CURRENT.flags
        if any(node.kind != "GeneralInferOp" for node in self._nodes):
            given["op"] = [node.kind for node in self._nodes]
        serve_models(given)
        if given.get("dry_run"):
            raise SystemExit(0)
