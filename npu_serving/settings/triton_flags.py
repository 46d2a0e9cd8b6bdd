"""The settings that Triton's users know, and ours for a model repository."""

from dataclasses import dataclass
from pathlib import Path

from npu_serving.core import values
from npu_serving.core.values import one_of, truth, whole
from npu_serving.repository.options import RepositoryOptions
from npu_serving.settings.flag import repeated, setting
from npu_serving.settings.log_flags import LogSettings

MODES = ("none", "explicit", "poll", "on_demand")


@dataclass(frozen=True)
class TritonSettings(LogSettings):
    model_repository: tuple[Path, ...] = repeated(values.path, "a folder of models, as Triton's")
    model_control_mode: str = setting(
        RepositoryOptions.model_control_mode,
        one_of(*MODES),
        f"when models load: {', '.join(MODES)}",
    )
    load_model: tuple[str, ...] = repeated(
        str, "under explicit or on_demand, to load at start; * is all"
    )
    repository_poll_secs: float = setting(
        RepositoryOptions.repository_poll_secs, values.seconds, "under poll, seconds between looks"
    )
    strict_model_config: bool = setting(False, truth, "do not complete configs from their models")
    model_config_name: str = setting(
        RepositoryOptions.model_config_name, str, "prefer configs/NAME.pbtxt to config.pbtxt"
    )
    model_load_thread_count: int = setting(
        RepositoryOptions.model_load_thread_count,
        whole(1, 256),
        "models that load at once at start",
    )
    exit_on_error: bool = setting(
        RepositoryOptions.exit_on_error, truth, "end if a model fails to load at start"
    )
    strict_readiness: bool = setting(
        RepositoryOptions.strict_readiness, truth, "be ready only while every model is"
    )
    default_model: str | None = setting(
        None, str, "answers a Paddle client when several models could"
    )
    backend_directory: Path | None = setting(None, values.path, "third parties' backends")
    backend_config: tuple[str, ...] = repeated(str, "BACKEND,KEY=VALUE, or KEY=VALUE for all")
    repoagent_directory: Path | None = setting(
        None, values.path, "third parties' repository agents"
    )
    cache_config: tuple[str, ...] = repeated(str, "local,size=BYTES: the response cache")
    response_cache_byte_size: int = setting(0, whole(0), "the same, as Triton used to spell it")
    allow_model_upload: bool = setting(
        RepositoryOptions.allow_model_upload, truth, "let a load call bring files, and so code"
    )

    http_port: int | None = setting(None, values.port, "with a repository and no --port, 8000")
    grpc_port: int | None = setting(None, values.port, "likewise 8001; it answers HTTP too")
    metrics_port: int | None = setting(None, values.port, "likewise 8002, for /metrics and health")
    http_address: str | None = setting(None, str, "in place of --host, for that port")
    grpc_address: str | None = setting(None, str, "in place of --host, for that port")
    metrics_address: str | None = setting(None, str, "in place of --http-address, for that port")
    allow_http: bool = setting(True, truth, "open --http-port")
    allow_grpc: bool = setting(True, truth, "open --grpc-port")
    allow_metrics: bool = setting(True, truth, "open --metrics-port")
    grpc_use_ssl: bool = setting(False, truth, "TLS on --grpc-port alone")
    grpc_use_ssl_mutual: bool = setting(False, truth, "the same, with clients' certificates")
    grpc_server_cert: Path | None = setting(None, values.path, "as --tls_cert, for those two")
    grpc_server_key: Path | None = setting(None, values.path, "as --tls_key")
    grpc_root_cert: Path | None = setting(None, values.path, "as --tls_client_ca")
    allow_client_shm: bool = setting(False, truth, "let clients register system shared memory")
    http_max_input_size: int | None = setting(None, whole(1), "bytes in a request, inflated or not")
    id: str = setting("triton", str, "the server's name in its metadata")
    exit_timeout_secs: int | None = setting(
        None, whole(0), "seconds to finish requests at a stop (default: 30 with a repository)"
    )
    metrics_config: tuple[str, ...] = repeated(
        str, "summary_latencies=true, histogram_latencies=true"
    )
    pinned_memory_pool_byte_size: int | None = setting(
        None, whole(0, 1 << 47), "the most pinned host memory, over all models"
    )
    cuda_memory_pool_byte_size: tuple[tuple[int, int], ...] = repeated(
        values.device_bytes, "DEVICE:BYTES: the most memory for tensors on that card or GPU"
    )
