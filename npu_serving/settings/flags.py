"""Every setting that acts, with its default, reader and help. Triton's are in `triton_flags`."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from npu_serving.core import values
from npu_serving.core.spec import DEFAULT_THREADS, EngineOptions
from npu_serving.core.tensors import Shapes
from npu_serving.core.values import one_of, whole
from npu_serving.deployment.plan import QueueConfig
from npu_serving.generation.options import LanguageOptions
from npu_serving.settings.flag import Flag, setting, stock
from npu_serving.settings.guard_flags import GuardSettings
from npu_serving.settings.language_flags import LanguageSettings
from npu_serving.settings.triton_flags import TritonSettings

PADDLES_PORT = 9393
BACKENDS = ("ascend", "onnxruntime", "paddle")
_Group = TypeVar("_Group")


@dataclass(frozen=True)
class Settings(TritonSettings, LanguageSettings, GuardSettings):
    """A setting whose default is `()` takes several values. Most of those take one a model."""

    model: tuple[Path, ...] = stock((), values.path, "model folders or files; several chain")
    model_name: tuple[str, ...] = setting((), str, "each model's name, in place of its folder's")
    host: str = setting("0.0.0.0", str, "the address to listen on")
    port: int | None = stock(
        None,
        values.port,
        f"the one port for brpc, HTTP and gRPC; 0 takes any (default: {PADDLES_PORT})",
    )
    workers: int = setting(
        1, whole(1, 64), "processes that read and write the clients' sockets; all share the models"
    )
    dry_run: bool = setting(
        False, None, "load everything, say where it would run, and open no port"
    )

    use_ascend_cl: bool = stock(False, None, "run on an Ascend card")
    use_lite: bool = stock(False, None, "on a card, take the .om route alone")
    npu_ids: tuple[str, ...] = setting(
        (), str, "cards, by the N of /dev/davinciN: 4,6 4-7 all auto"
    )
    gpu_ids: tuple[tuple[int, ...], ...] = stock(
        (), values.device_ids, "GPUs, or with --use_ascend_cl cards, in the runtime's numbering"
    )
    no_fallback: bool = setting(False, None, "fail, rather than run on another kind of device")
    backend: str | None = setting(None, one_of(*BACKENDS), f"the engine: {', '.join(BACKENDS)}")
    precision: str | None = stock(
        None,
        one_of("fp32", "fp16", "bf16", "int8"),
        "fp32, fp16, bf16 or int8 (default: fp16 on a card, else fp32)",
    )

    thread: int = stock(
        DEFAULT_THREADS, whole(1, 1024), "the most CPU threads for one model's arithmetic"
    )
    runtime_thread_num: tuple[int, ...] = stock(
        (), whole(0, 64), "instances on each device (default: 2 on a card, else 1)"
    )
    batch_infer_size: tuple[int, ...] = stock(
        (),
        whole(1, 2048),
        f"the most rows in a batch (default: {EngineOptions.max_batch_size}); 1 turns batching off",
    )
    max_queue_size: int = setting(
        QueueConfig.max_queue_size, whole(1), "requests that may wait for one model"
    )
    request_timeout: float = setting(
        QueueConfig.request_timeout, values.seconds, "seconds that a request may wait"
    )
    run_timeout: float = setting(
        QueueConfig.run_timeout, values.seconds, "seconds before a worker counts as hung"
    )
    run_memory_mb: int | None = setting(
        None, whole(16, 1 << 27), "MiB that one run may take (default: half of the memory)"
    )
    request_cache_size: int = stock(0, whole(0), "bytes of replies to remember; 0 is none")

    cache_dir: Path | None = setting(
        None, values.path, "for converted and compiled models (default: ~/.cache/npu_serving)"
    )
    cache_max_size: int = setting(
        50 << 30, whole(1), "bytes of cache to keep; what went unused for longest is removed"
    )
    batch_gears: tuple[int, ...] | None = setting(
        None, values.sizes, "batch sizes to compile for a card, such as 1,4,16"
    )
    shape_gears: tuple[Shapes, ...] = setting(
        (), values.shapes, "input shapes to compile for a card, such as x:-1,3,48,320"
    )
    atc_options: str = setting("", str, "further options for atc: --atc_options='--a=b --c=d'")
    aipp_config: Path | None = setting(None, values.path, "an AIPP file, for the first model")
    npu_memory_mb: tuple[int, ...] = setting(
        (), whole(1), "the most memory a model holds on a card"
    )
    keep_fp32: tuple[str, ...] = setting(
        (), str, "nodes to keep in fp32 on a card, as `compare --fix` finds them"
    )
    accuracy_guard: str = setting(
        EngineOptions.accuracy_guard,
        one_of("enforce", "warn", "off"),
        "what to do about a compiled model whose answers are off, or a conversion that could not "
        "be compared with Paddle: enforce, warn or off",
    )
    accuracy_tolerance: float | None = setting(
        None, values.share, "the error that it allows, as a share of an output's largest value"
    )
    accuracy_inputs: Path | None = setting(
        None, values.path, "an .npz of real inputs for it, for the first model"
    )

    use_trt: bool = stock(False, None, "on a GPU, use TensorRT")
    trt_workspace_size: int | None = stock(None, whole(1), "TensorRT's workspace, in bytes")
    min_subgraph_size: tuple[int, ...] = stock((), whole(1), "TensorRT's smallest subgraph")
    ir_optim: bool = stock(False, None, "Paddle's graph passes; other engines always run theirs")
    mem_optim_off: bool = stock(False, None, "do not reuse memory between operators")

    model_key_file: Path | None = setting(None, values.path, "the key of encrypted models")
    private_dir: Path | None = setting(
        None, values.path, "a tmpfs to decrypt in (default: /dev/shm)"
    )
    use_encryption_model: bool = stock(
        False, None, "the model is encrypted; a client sends its key"
    )
    encryption_rpc_port: int | None = stock(None, values.port, "a further port, for such clients")

    enable_prometheus: bool = stock(False, None, "serve /metrics on a loopback port too")
    prometheus_port: int = stock(19393, values.port, "that port")
    trace_file: Path | None = setting(None, values.path, "a pipeline's trace, to open in Perfetto")

    def group(self, kind: type[_Group], **given: Any) -> _Group:
        """Builds a group of options. A field that is not `given` takes the flag of its name."""
        names = (each.name for each in fields(kind))  # type: ignore[arg-type]
        return kind(**{name: getattr(self, name) for name in names if name in FLAGS} | given)

    @property
    def queue(self) -> QueueConfig:
        return self.group(QueueConfig)

    @property
    def language(self) -> LanguageOptions:
        return self.group(LanguageOptions, lora=dict(self.lora))


FLAGS: dict[str, Flag] = {each.name: each.metadata["flag"] for each in fields(Settings)}
