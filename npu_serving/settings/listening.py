"""From settings to a server's own options."""

from npu_serving.compiler.cache_limit import CacheLimit
from npu_serving.core.errors import bad_setup
from npu_serving.core.spec import default_cache_dir
from npu_serving.runtime.memory import RUN_LIMITS
from npu_serving.server.server import ServerOptions
from npu_serving.settings.flags import PADDLES_PORT, Settings
from npu_serving.settings.guards import (
    house_rules,
    is_tls_for_grpc_alone,
    set_process_limits,
    take_access_rules,
    tls_files,
)

_TRITONS_PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}
_TRITONS_EXIT_SECONDS = 30


def server_options(settings: Settings) -> ServerOptions:
    """Also readies this process to serve under them."""
    ports, hosts = _ports(settings)
    metrics_port, metrics_host = ports.pop("--metrics-port", None), hosts.pop("--metrics-port", "")
    if metrics_port is None and settings.enable_prometheus:
        metrics_port, metrics_host = settings.prometheus_port, "127.0.0.1"
    exit_timeout = settings.exit_timeout_secs
    if exit_timeout is None and settings.model_repository:
        exit_timeout = _TRITONS_EXIT_SECONDS
    set_process_limits(settings)
    if settings.run_memory_mb:
        RUN_LIMITS.memory = settings.run_memory_mb << 20
    return settings.group(
        ServerOptions,
        ports=ports,
        metrics_port=metrics_port,
        metrics_host=metrics_host,
        rules=house_rules(settings, take_access_rules(settings)),
        tls=tls_files(settings),
        plain_ports=_plain_ports(settings, ports),
        hosts=hosts,
        exit_timeout=exit_timeout,
        server_id=settings.id,
        cache_limit=CacheLimit(
            (settings.cache_dir or default_cache_dir()).absolute(), settings.cache_max_size
        ),
        allows_shared_memory=settings.allow_client_shm,
        extra_metrics=frozenset(
            each.lower().removesuffix("=true") for each in settings.metrics_config
        ),
    )


def _ports(settings: Settings) -> tuple[dict[str, int], dict[str, str]]:
    """Each port, and the address of those that have their own, by the flag that names it."""
    ports, hosts = {}, {}
    are_tritons = settings.model_repository and settings.port is None
    for kind, usual in _TRITONS_PORTS.items():
        port = getattr(settings, f"{kind}_port")
        if getattr(settings, f"allow_{kind}") and (port is not None or are_tritons):
            address = getattr(settings, f"{kind}_address") or (
                kind == "metrics" and settings.http_address
            )
            ports[f"--{kind}-port"] = usual if port is None else port
            hosts[f"--{kind}-port"] = address or settings.host
    if settings.port is not None or not (are_tritons or ports.keys() - {"--metrics-port"}):
        ports = {"--port": PADDLES_PORT if settings.port is None else settings.port, **ports}
    if settings.use_encryption_model and settings.encryption_rpc_port:
        ports["--encryption_rpc_port"] = settings.encryption_rpc_port
    if not ports.keys() - {"--metrics-port"}:
        raise bad_setup("--allow-http and --allow-grpc are both false, so nothing could be served")
    return ports, hosts


def _plain_ports(settings: Settings, ports: dict[str, int]) -> frozenset[str]:
    if not is_tls_for_grpc_alone(settings):
        return frozenset()
    if "--grpc-port" not in ports:
        raise bad_setup("--grpc-use-ssl needs --grpc-port; for every port, use --tls_cert")
    return frozenset(ports.keys() - {"--grpc-port"})
