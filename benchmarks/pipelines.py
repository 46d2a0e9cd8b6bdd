"""The same script and config, under the stock pipeline server and under `npu-serving run`."""

import base64
import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from benchmarks.load import Post, for_count, for_seconds
from benchmarks.processes import megabytes
from benchmarks.rounds import RunLength, Turn, report, take_turns
from examples.resnet50.client import sample_photograph
from tests.support.namespace import Namespace
from tests.support.paddle_models import linear_answer, linear_model
from tests.support.paths import ROOT
from tests.support.pipelines import OUR_ENV, RUN
from tests.support.real_models import client_folder, resnet_model
from tests.support.stock import stock_server_environment

_PORT = 18080
_CONNECTIONS = 64
_CLIENTS = 4
_ROW = np.linspace(-1, 1, 13).round(4)
_ESPRESSO = 967


def measure_small(run_length: RunLength) -> None:
    def check(reply: dict[str, Any]) -> None:
        price = float(reply["value"][0].strip("[]"))
        np.testing.assert_allclose(price, linear_answer(_ROW), rtol=1e-5)

    model = linear_model("separate")
    _compare(
        f"Pipeline, small model, {_CONNECTIONS} connections",
        Path(__file__).with_name("price_service.py"),
        [model],
        _config("price", model.name, "price"),
        _post("price", "x", ",".join(map(str, _ROW))),
        check,
        # A pipeline's failures have the status 200 too.
        partial(
            for_seconds, connections=_CONNECTIONS, seconds=run_length.seconds, expected=b'"price"'
        ),
        run_length,
    )


def measure_resnet(run_length: RunLength) -> None:
    def check(reply: dict[str, Any]) -> None:
        np.testing.assert_equal(json.loads(reply["value"][0])[0]["class"], _ESPRESSO)

    model = resnet_model()
    _compare(
        f"Pipeline, ResNet-50, {_CLIENTS} clients",
        ROOT / "examples/resnet50/web_service.py",
        [model, client_folder(model)],
        # The stock server leaves oneDNN off unless asked, and is slower without it.
        _config("classify", model.name, "score", use_mkldnn=True, ir_optim=True),
        _post("imagenet", "image", base64.b64encode(sample_photograph().read_bytes()).decode()),
        check,
        partial(for_count, connections=_CLIENTS, each=3 * run_length.seconds),
        run_length,
    )


def _config(op: str, model: str, fetch: str, **local: object) -> dict[str, Any]:
    """Two processes of one thread each."""
    local |= {"client_type": "local_predictor", "model_config": model, "fetch_list": [fetch]}
    return {
        "http_port": _PORT,
        "rpc_port": _PORT + 1,
        "worker_num": 20,
        "dag": {"is_thread_op": False},
        "op": {op: {"concurrency": 2, "local_service_conf": {**local, "thread_num": 1}}},
    }


def _post(service: str, key: str, value: str) -> Post:
    body = json.dumps({"key": [key], "value": [value]}).encode()
    return Post(_PORT, f"/{service}/prediction", body)


def _compare(
    title: str,
    script: Path,
    folders: Sequence[Path],
    config: dict[str, Any],
    post: Post,
    check: Callable[[dict[str, Any]], None],
    load: Callable[[Post], Turn],
    run_length: RunLength,
) -> None:
    stock = stock_server_environment()
    with tempfile.TemporaryDirectory() as scratch, Namespace() as theirs, Namespace() as ours:
        shutil.copy(script, scratch)
        Path(scratch, "config.yml").write_text(yaml.safe_dump(config))
        for folder in folders:
            Path(scratch, folder.name).symlink_to(folder)
        servers = {
            "Paddle Serving 0.9.0": (theirs, [stock.python], stock.env),
            "npu_serving": (ours, RUN, OUR_ENV),
        }
        pids, contenders = {}, {}
        for name, (namespace, command, env) in servers.items():
            pids[name] = namespace.start([*command, script.name], [_PORT], cwd=scratch, env=env).pid
            check(json.loads(namespace.call(post.send_once)))
            contenders[name] = partial(namespace.call, partial(load, post))
        turns = take_turns(title, contenders, run_length.rounds)
        memory = ", ".join(f"{name} {megabytes(pid):.0f} MB" for name, pid in pids.items())
    report(title, turns, "npu_serving")
    print(f"  memory after the load: {memory}", flush=True)
