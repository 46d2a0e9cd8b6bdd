"""More than the server can take, and ten times the work: what does each cost?"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

from benchmarks.load import Post, for_seconds
from benchmarks.rounds import RunLength, Turn, report, take_turns
from npu_serving.protocols.paddle.messages import EXACT
from tests.support.server import INFERENCE, Server, as_json
from tests.support.triton import Repository, x_to_y

# It sleeps, so that the generator does not compete with it for a core.
_SLEEPER = """
    def execute(self, requests):
        time.sleep(0.004)
        return [reply(y=get(request)) for request in requests]
"""
_ROWS = 8
_QUEUE = 128
_PEAK, _TWICE = "the peak, closed loop", "twice the peak, open loop"

_CONNECTIONS = 64
_MODELS = 10
_MOST_STARTS = 3
_SMALL = 4
_TENTH_OF_AN_IMAGE = 3 * 224 * 224 // 10


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """With that of their children that have ended, as the audit's workers soon do."""
    total = 0.0
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


def spread(values: Iterable[float], form: str = ".2f") -> str:
    ordered = sorted(values)
    return f"{median(ordered):{form}} ({ordered[0]:{form}} to {ordered[-1]:{form}})"


def measure_overload(run_length: RunLength) -> None:
    peaks: list[Turn] = []
    steps: list[dict[str, Any]] = []

    def at_the_peak(post: Post) -> Turn:
        peaks.append(for_seconds(post, _QUEUE // 2, run_length.seconds))
        return peaks[-1]

    def at_twice_the_peak(post: Post) -> Turn:
        steps.append(step := _offer(post, round(2 * peaks[-1].rate), run_length.seconds))
        latency = step["latency_ms"]
        return Turn(step["requests_per_second"], latency["p50"] / 1e3, latency["p99"] / 1e3)

    with tempfile.TemporaryDirectory() as folder:
        repository = Repository(folder)
        repository.python("sleeper", _SLEEPER, x_to_y(rows=_ROWS) + "dynamic_batching {}")
        with repository.serving("--max_queue_size", _QUEUE) as server:
            post = Post(server.port, "/v2/models/sleeper/infer", _kserve_body("x"))
            contenders = {
                _PEAK: partial(at_the_peak, post),
                _TWICE: partial(at_twice_the_peak, post),
            }
            turns = take_turns("Overload", contenders, run_length.rounds)
    report(f"Overload, 4 ms a batch of {_ROWS}, a queue of {_QUEUE}; target 0.90", turns, _TWICE)
    _report_overload(peaks[-run_length.rounds :], steps[-run_length.rounds :])


def _offer(post: Post, rate: int, seconds: int) -> dict[str, Any]:
    """With connections to spare, or the excess would wait in the generator and not be refused."""
    command = [sys.executable, "-m", "npu_serving", "bench", f"127.0.0.1:{post.port}", "--json"]
    load = [f"--rate={rate}", f"--duration={seconds}", f"--max_connections={6 * _QUEUE}"]
    done = subprocess.run([*command, *load, "--body", post.body], capture_output=True, text=True)
    if not done.stdout:  # Its exit status is 1 for refusals too.
        raise RuntimeError(done.stderr)
    step: dict[str, Any] = json.loads(done.stdout)["steps"][0]
    if others := [each for each in step["errors"] if each["cause"] != "overloaded"]:
        raise RuntimeError(f"requests failed for another reason than a full queue: {others}")
    if not step["failed"]:
        raise RuntimeError(f"{rate} requests a second never filled the queue")
    return step


def _report_overload(peaks: Sequence[Turn], steps: Sequence[dict[str, Any]]) -> None:
    waits = [(_QUEUE + _ROWS) / peak.rate * 1e3 for peak in peaks]
    p99s = (step["latency_ms"]["p99"] / wait for step, wait in zip(steps, waits, strict=True))
    shares = (step["failed"] / (step["failed"] + step["succeeded"]) for step in steps)
    generators = [step["generator"] for step in steps]
    print(f"  refused: {sum(step['failed'] for step in steps):,}, or {spread(shares, '.0%')}")
    print(f"  p99 of those served / a full queue's {median(waits):.0f} ms = {spread(p99s)}")
    print(
        f"  the generator was busy {spread((each['busy'] for each in generators), '.0%')}, and "
        f"{sum(each['held_back'] for each in generators)} requests waited for a connection",
        flush=True,
    )
    if any(step["warnings"] for step in steps):
        print(f"  warning: {next(step['warnings'][0] for step in steps if step['warnings'])}")


@dataclass
class _Case:
    server: Server
    post: Post
    connections: int = _CONNECTIONS
    cpu: list[float] = field(default_factory=list)
    """Seconds a request, in each turn."""
    memory: list[int] = field(default_factory=list)

    def turn(self, seconds: int) -> Turn:
        before = cpu_seconds(_processes(self.server))
        turn = for_seconds(self.post, self.connections, seconds)
        spent = cpu_seconds(_processes(self.server)) - before
        self.cpu.append(spent / (turn.rate * seconds))
        self.memory.append(_peak_memory(self.server))
        return turn


def measure_growth(run_length: RunLength) -> None:
    with _repository(0) as empty, _repository(_MODELS) as few, _repository(10 * _MODELS) as many:
        with ExitStack() as stack:
            floor = _peak_memory(stack.enter_context(empty.serving()))
            cases, pairs = _cases(stack, few, many)
            # There are seven contenders, so each has half a turn.
            seconds = max(run_length.seconds // 2, 1)
            contenders = {name: partial(case.turn, seconds) for name, case in cases.items()}
            turns = take_turns("Growth", contenders, run_length.rounds)
        rounds = range(min(run_length.rounds, _MOST_STARTS))
        starts = [[_seconds_to_ready(each) for each in (empty, few, many)] for _ in rounds]
    print("\nTen times the work. Memory is the peak, less that of a server with no model")
    print(f"  {'':32}{'requests/s':>12}{'CPU µs':>10}{'MB':>10}")
    for name, case in cases.items():
        rate, cpu = median(turn.rate for turn in turns[name]), median(case.cpu[1:]) * 1e6
        print(f"  {name:32}{rate:12,.0f}{cpu:10.0f}{(case.memory[-1] - floor) / 1e6:10.1f}")
    for (less, more), work in pairs.items():
        print(f"  {more} / {less}: a request is {work}x the work, and memory may be 10x")
        times = _ratios(*([1 / turn.rate for turn in turns[name]] for name in (more, less)))
        cpus = _ratios(cases[more].cpu[1:], cases[less].cpu[1:])
        sizes = _ratios(*([n - floor for n in cases[name].memory[1:]] for name in (more, less)))
        print(f"    time a request {times}, CPU a request {cpus}, memory {sizes}")
    _report_starts(*zip(*starts, strict=True))


def _report_starts(bare: Sequence[float], few: Sequence[float], many: Sequence[float]) -> None:
    print(f"  seconds to ready: no model {spread(bare)}, 10 {spread(few)}, 100 {spread(many)}")
    loading = ([seconds - min(bare) for seconds in each] for each in (many, few))
    print(f"    100 / 10 = {_ratios(many, few)}; less an empty start, {_ratios(*loading)}")


def _cases(
    stack: ExitStack, few: Repository, many: Repository
) -> tuple[dict[str, _Case], dict[tuple[str, str], int]]:
    """Also the pairs to compare. The two of a pair never share a server, nor so its peak."""
    base, crowded, full = (stack.enter_context(each.serving()) for each in (few, few, many))

    def kserve(server: Server, model: int) -> Post:
        return Post(server.port, f"/v2/models/m{model}/infer", _kserve_body(f"x{model}"))

    def with_tensor(width: int) -> _Case:
        server = stack.enter_context(stack.enter_context(_repository(1, width)).serving())
        return _Case(server, _paddle(server, 0, width), _CONNECTIONS // 4)

    cases = {
        "64 connections, 10 models": _Case(base, kserve(base, _MODELS - 1)),
        "640 connections": _Case(crowded, kserve(crowded, _MODELS - 1), 10 * _CONNECTIONS),
        "100 models": _Case(full, kserve(full, 10 * _MODELS - 1)),
        "Paddle client, 10 models": _Case(base, _paddle(base, _MODELS - 1)),
        "Paddle client, 100 models": _Case(full, _paddle(full, 10 * _MODELS - 1)),
        "60 KB tensor": with_tensor(_TENTH_OF_AN_IMAGE),
        "602 KB tensor": with_tensor(10 * _TENTH_OF_AN_IMAGE),
    }
    for case in cases.values():
        case.post.send_once()
    usual, connections, models, paddle_few, paddle_many, small, large = cases
    same_work = [(usual, connections), (usual, models), (paddle_few, paddle_many)]
    return cases, dict.fromkeys(same_work, 1) | {(small, large): 10}


@contextmanager
def _repository(models: int, width: int = _SMALL) -> Iterator[Repository]:
    """Each model's input has a name of its own, by which a Paddle request finds it."""
    with tempfile.TemporaryDirectory() as folder:
        repository = Repository(folder)
        for n in range(models):
            ends = f"(float[N, {width}] x{n}) => (float[N, 1] y)"
            repository.onnx(f"m{n}", f"{ends} {{ y = ReduceMax<axes = [1]>(x{n}) }}")
        yield repository


def _kserve_body(name: str) -> bytes:
    tensor = {"name": name, "datatype": "FP32", "shape": [1, _SMALL], "data": [1] * _SMALL}
    return json.dumps({"inputs": [tensor]}).encode()


def _paddle(server: Server, model: int, width: int = _SMALL) -> Post:
    request = as_json({f"x{model}": np.ones((1, width), np.float32)}, ["y"])
    body = EXACT["Request"](**request).SerializeToString()
    return Post(server.port, INFERENCE, body, "application/proto")


def _seconds_to_ready(repository: Repository) -> float:
    started = time.perf_counter()
    with repository.serving():
        return time.perf_counter() - started


def _processes(server: Server) -> list[psutil.Process]:
    return [psutil.Process(server.process.pid), *server.descendants]


def _peak_memory(server: Server) -> int:
    """These models run in the server's process, and the audit's workers come and go."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def _ratios(more: Sequence[float], less: Sequence[float]) -> str:
    return spread(a / b for a, b in zip(more, less, strict=True))
