"""`npu-serving bench` against wrk, on a model that takes 5 ms: do they measure the same?"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from statistics import median

from benchmarks.load import Post, for_seconds
from benchmarks.rounds import RunLength, Turn, report, take_turns
from tests.support.triton import Repository, x_to_y

# It sleeps, so that the generators do not compete with it for a core.
_MODEL = """
    def execute(self, requests):
        time.sleep(0.005)
        return [reply(y=get(request)) for request in requests]
"""
_BODY = json.dumps(
    {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}
)
_CONNECTIONS = (1, 16)
_OURS = "npu-serving bench"


def measure(run_length: RunLength) -> None:
    with tempfile.TemporaryDirectory() as folder:
        repository = Repository(folder)
        repository.python("sleeper", _MODEL, x_to_y() + "dynamic_batching {}")
        with repository.serving() as server:
            for connections in _CONNECTIONS:
                _compare(server.port, connections, run_length)


def _compare(port: int, connections: int, run_length: RunLength) -> None:
    post = Post(port, "/v2/models/sleeper/infer", _BODY.encode())
    contenders = {
        "wrk": partial(for_seconds, post, connections, run_length.seconds),
        _OURS: partial(_bench, port, connections, run_length.seconds),
    }
    turns = take_turns("Load generator", contenders, run_length.rounds)
    report(f"Load generators, a 5 ms model, concurrency {connections}", turns, _OURS)
    pairs = list(zip(turns[_OURS], turns["wrk"], strict=True))
    p50, p99 = (median(getattr(a, p) / getattr(b, p) for a, b in pairs) for p in ("p50", "p99"))
    print(f"  the same ratio of latencies: p50 {p50:.2f}, p99 {p99:.2f}", flush=True)


def _bench(port: int, connections: int, seconds: int) -> Turn:
    command = [sys.executable, "-m", "npu_serving", "bench", f"127.0.0.1:{port}", "--json"]
    load = [f"--concurrency={connections}", f"--duration={seconds}", "--warm_up=0"]
    done = subprocess.run([*command, *load, "--body", _BODY], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    [step] = json.loads(done.stdout)["steps"]
    latency = step["latency_ms"]
    return Turn(step["requests_per_second"], latency["p50"] / 1e3, latency["p99"] / 1e3)
