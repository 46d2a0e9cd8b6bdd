"""How each peer is set up: one worker, no access log, loopback alone."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import yaml

from benchmarks import payloads
from benchmarks.job import NAME
from benchmarks.payloads import Codec
from benchmarks.peers.environments import environment
from benchmarks.running import Contender, Launch, ServerSetup
from tests.support.real_triton import RealTriton
from tests.support.stock import stock_server_environment
from tests.support.triton import Repository

_SCRIPTS = Path(__file__).with_name("scripts")
_HOST = "127.0.0.1"
_QUIET = {"ORT_DISABLE_TELEMETRY": "1", "OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1"}


@dataclass(frozen=True)
class Batching:
    rows: int
    wait_ms: float = 0

    @property
    def is_on(self) -> bool:
        return self.rows > 1

    def __str__(self) -> str:
        return f"batches of {self.rows}, {self.wait_ms:g} ms" if self.is_on else "unbatched"


OFF = Batching(1)


def triton(codec: Codec, *settings: Batching) -> list[Contender]:
    prepare = partial(_triton, codec is payloads.KSERVE_GRPC)
    return _peer("Triton (Python backend)", codec, prepare, settings)


def mosec(*settings: Batching, raw: bool = False) -> list[Contender]:
    """Its shortest wait is 1 ms: it takes 0 to mean its default, 10."""
    codec = (payloads.plain_bytes if raw else payloads.plain_json)("/inference")
    return _peer("mosec", codec, partial(_scripted, "mosec", raw), settings)


def litserve(*settings: Batching, raw: bool = False) -> list[Contender]:
    codec = (payloads.plain_bytes if raw else payloads.plain_json)("/predict")
    return _peer("LitServe", codec, partial(_scripted, "litserve", raw), settings)


def mlserver(codec: Codec, *settings: Batching) -> list[Contender]:
    """It takes raw tensors over gRPC alone."""
    return _peer("MLServer", codec, partial(_mlserver, codec is payloads.KSERVE_GRPC), settings)


def paddle(*settings: tuple[int, Batching]) -> list[Contender]:
    """For the small model, on Paddle's own engine. A setting begins with the op's processes."""
    return [
        Contender(
            "Paddle Serving pipeline",
            "peer",
            payloads.PIPELINE,
            partial(_paddle, processes, batching),
            f"concurrency {processes}, {batching}",
            confined=True,
        )
        for processes, batching in settings
    ]


def _peer(
    name: str,
    codec: Codec,
    prepare: Callable[[Batching, ServerSetup], Launch],
    settings: Sequence[Batching],
) -> list[Contender]:
    return [Contender(name, "peer", codec, partial(prepare, each), str(each)) for each in settings]


def _launch(
    setup: ServerSetup, batching: Batching, command: Sequence[object], raw: bool = False, **env: str
) -> Launch:
    """With what scripts/onnx_model.py reads."""
    job = setup.job
    inputs = {name: [values.dtype.name, values.shape[1:]] for name, values in job.feeds[0].items()}
    options = {"graph": str(job.graph), "threads": job.threads, "inputs": inputs, "raw": raw}
    options |= {"rows": batching.rows, "wait_ms": batching.wait_ms, "port": setup.port}
    return Launch(command, _QUIET | env | {"BENCH_TERMS": json.dumps(options)})


def _http_and_grpc(setup: ServerSetup, is_grpc: bool) -> tuple[int, int]:
    return (setup.spare_port, setup.port) if is_grpc else (setup.port, setup.spare_port)


def _scripted(peer: str, raw: bool, batching: Batching, setup: ServerSetup) -> Launch:
    command = [environment(peer) / "bin/python", _SCRIPTS / f"{peer}_server.py"]
    if peer == "mosec":
        command += [f"--address={_HOST}", f"--port={setup.port}", f"--path={setup.folder}/sockets"]
        command += ["--log-level=error", "--timeout=60000"]
    return _launch(setup, batching, command, raw, TMPDIR=str(setup.folder))


def _triton(is_grpc: bool, batching: Batching, setup: ServerSetup) -> Launch:
    config = setup.job.config(batching.rows, "y") + 'backend: "python"\n'
    config += "instance_group { kind: KIND_CPU }\n"
    if batching.is_on:
        delay = round(batching.wait_ms * 1000)
        config += f"dynamic_batching {{ max_queue_delay_microseconds: {delay} }}\n"
    repository = Repository(setup.folder)
    version = repository.add(NAME, config)
    shutil.copy(_SCRIPTS / "triton_model.py", version / "model.py")
    shutil.copy(_SCRIPTS / "onnx_model.py", version)

    server = RealTriton(environment("triton"))
    command = server.command(repository.root, *_http_and_grpc(setup, is_grpc))
    command += [f"--allow-http={not is_grpc}", f"--allow-grpc={is_grpc}"]
    return replace(_launch(setup, batching, command, **server.env), clean_up=server.clean_up)


def _mlserver(is_grpc: bool, batching: Batching, setup: ServerSetup) -> Launch:
    http, grpc = _http_and_grpc(setup, is_grpc)
    server = {"host": _HOST, "http_port": http, "grpc_port": grpc, "metrics_endpoint": None}
    server |= {"parallel_workers": 0, "debug": False, "gzip_enabled": False}
    model: dict[str, object] = {"name": NAME, "implementation": "mlserver_runtime.Runtime"}
    if batching.is_on:
        model |= {"max_batch_size": batching.rows, "max_batch_time": batching.wait_ms / 1000}
    (setup.folder / "settings.json").write_text(json.dumps(server))
    (setup.folder / "model-settings.json").write_text(json.dumps(model))
    # Its own script names the folder where it was installed, which has since been renamed.
    main = [environment("mlserver") / "bin/python", "-c", "from mlserver.cli import main; main()"]
    return _launch(setup, batching, [*main, "start", setup.folder], PYTHONPATH=str(_SCRIPTS))


def _paddle(processes: int, batching: Batching, setup: ServerSetup) -> Launch:
    stock, job = stock_server_environment(), setup.job
    local = {"client_type": "local_predictor", "model_config": str(job.model)}
    local |= {"fetch_list": [job.fetch], "thread_num": job.threads}
    op = {"concurrency": processes, "local_service_conf": local}
    if batching.is_on:
        op |= {"batch_size": batching.rows, "auto_batching_timeout": batching.wait_ms}
    config = {"http_port": setup.port, "rpc_port": setup.spare_port, "worker_num": 20}
    config |= {"dag": {"is_thread_op": False}, "op": {"price": op}}
    (setup.folder / "config.yml").write_text(yaml.safe_dump(config))
    script = shutil.copy(_SCRIPTS.parents[1] / "price_service.py", setup.folder)
    return Launch([stock.python, script], stock.env)
