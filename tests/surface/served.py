"""What two real servers show: a pipeline, and a varied repository on an emulated card."""

import json
import re
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from tests.support import language, pipelines
from tests.support.emulator import Emulator
from tests.support.paths import ROOT
from tests.support.server import running
from tests.support.triton import Repository, ensemble, x_to_y

_TELLING = (sys.executable, "-m", "tests.surface.telling_methods")
_ON_LOOPBACK = ("--host=127.0.0.1", "--port=0")
_KEYED_BY_DATA = (".batches", ".errors", ".memory_bytes")
_ROW = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}


def routes():
    """The OpenAPI document is itself held to the servers' routes, by a test of its own."""
    for seen in _observed():
        yield from re.findall(r"^RPC .*", seen.log, re.MULTILINE)
        for path, item in seen.openapi["paths"].items():
            yield from (f"{path} {method.upper()}" for method in item.keys() - {"parameters"})


def status_keys():
    return [key.lstrip(".") for seen in _observed() for key in _keys("", seen.status)]


def _keys(path, value):
    if isinstance(value, list):
        for each in value:
            yield from _keys(f"{path}[]", each)
    elif isinstance(value, dict) and not path.endswith(_KEYED_BY_DATA):
        for key, each in value.items():
            yield f"{path}.{key}"
            yield from _keys(f"{path}.{key}", each)


def metrics():
    """The library's own, `process_*`, are left out."""
    labels = {}
    for seen in _observed():
        for name, kind, samples in re.findall(r"# TYPE (\w+) (\w+)\n([^#]*)", seen.metrics):
            labels.setdefault((name, kind), set()).update(re.findall(r'[{,](\w+)="', samples))
    for (name, kind), own in labels.items():
        if not name.startswith("process_"):
            yield f"{name} {kind} {' '.join(sorted(own))}".rstrip()


@cache
def _observed():
    with tempfile.TemporaryDirectory() as folder:
        store, pipeline = _repository(Path(folder)), _pipeline(Path(folder))
        with store as stored, pipeline as piped:
            stored.wait_until_ready()
            piped.wait_until_ready()
            assert stored.post_json(_ROW, "/v2/models/whole/infer")[0] == 200
            completion = {"model": "llama", "prompt": "a", "max_tokens": 1}
            assert stored.post_json(completion, "/v1/completions")[0] == 200
            return [_seen_of(stored), _seen_of(piped)]


def _repository(folder):
    repository = Repository(folder)
    repository.scale("twice", config="max_batch_size: 1 response_cache { enable: true }")
    repository.add("whole", x_to_y(rows=1) + ensemble(("twice", {"x": "x"}, {"y": "y"})))
    repository.copy("llama", language.tiny(), 'backend: "llm" instance_group { kind: KIND_CPU }')
    decoupled = x_to_y() + "model_transaction_policy { decoupled: true }"
    repository.python("streams", "def execute(self, requests): pass", decoupled)
    repository.scale("broken", config="not a config")
    flags = [
        *(f"--model-repository={repository.root}", "--npu_ids=2", "--cache-config=local,size=9999"),
        *("--exit-on-error=false", "--strict-readiness=false"),
        *("--metrics-config=summary_latencies=true", "--metrics-config=histogram_latencies=true"),
    ]
    return _started([*Emulator(folder / "host", "910:2").prefix, *_TELLING, "serve"], flags)


def _pipeline(folder):
    script = pipelines.write_script(folder, 'serve(Op("echo", [read]))')
    return _started([*_TELLING, "run"], [script])


def _started(command, flags):
    return running([*command, *_ON_LOOPBACK, *flags], env={"PYTHONPATH": str(ROOT)}, wait=False)


def _seen_of(server):
    status, metrics = server.status(), server.request("GET", "/metrics")[1].decode()
    openapi = json.loads(server.request("GET", "/openapi.json")[1])
    assert server.stop() == 0, server.log
    return SimpleNamespace(status=status, metrics=metrics, openapi=openapi, log=server.log)
