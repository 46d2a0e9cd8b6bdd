"""Starts our own server with each setting in turn, loads it, and chooses the best setting."""

import itertools
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from npu_serving.client.address import Address
from npu_serving.core.children import describe_exit, python_module
from npu_serving.core.errors import ServingError, bad_setup, one_line
from npu_serving.core.parent import die_with_parent
from npu_serving.tools.bench.inputs import InputOptions, prepare
from npu_serving.tools.bench.load import Clients, Timing
from npu_serving.tools.bench.results import LoadStep, fastest_within
from npu_serving.tools.bench.sweep import sweep
from npu_serving.tools.bench.target import Target, parsed
from npu_serving.tools.bench.tuning_targets import TuningSetting, TuningTarget

_NOISE = 0.03
"""A smaller gain than this is noise, and is not worth another instance."""


_HOST = "127.0.0.1"
_START_SECONDS = 3600  # A first start may compile for a card.
_STOP_SECONDS = 30


@dataclass(frozen=True)
class TuningSearch:
    """Holds the latency limit, and the settings and loads to try."""

    p99_ms: float
    protocol: str
    given: InputOptions
    timing: Timing
    timeout: float
    concurrency: Sequence[int]
    instances: Sequence[int]
    batch_sizes: Sequence[int] | None
    delays_ms: Sequence[float]


@dataclass(frozen=True)
class TuningTrial:
    setting: TuningSetting | None
    """None is the model as it is."""
    steps: Sequence[LoadStep] = ()
    best: LoadStep | None = None
    devices: Sequence[str] = ()
    problem: str | None = None

    @property
    def label(self) -> str:
        return str(self.setting or "as it is")

    def as_json(self) -> dict[str, Any]:
        return {
            "setting": self.setting and vars(self.setting),
            "devices": self.devices,
            "problem": self.problem,
            "best": self.best and self.best.as_json(),
            "steps": [step.as_json() for step in self.steps],
        }


def trials(tunable: TuningTarget, search: TuningSearch) -> Iterator[TuningTrial]:
    """The model as it is comes first. If that fails, no setting would help, so this raises."""
    with _serving(tunable, None, search) as target:
        target, _ = prepare(target, search.given)
        sizes = tunable.batch_sizes(target, search.batch_sizes)
        first = _try(None, target, search)
    yield first
    for setting in _settings(search, sizes, tunable.can_delay):
        try:
            with _serving(tunable, setting, search) as target:
                trial = _try(setting, target, search)
        except ServingError as error:  # Such as too many instances for the card's memory.
            trial = TuningTrial(setting, problem=str(error))
        yield trial


def winner(tried: Sequence[TuningTrial]) -> TuningTrial | None:
    """Of those within noise of the fastest, the first: they were tried from the cheapest up."""
    rates = [(trial, trial.best.throughput) for trial in tried if trial.best]
    enough = max((rate for _, rate in rates), default=0) * (1 - _NOISE)
    return next((trial for trial, rate in rates if rate >= enough), None)


def _settings(
    search: TuningSearch, sizes: Sequence[int], can_delay: bool
) -> Iterator[TuningSetting]:
    batches: Sequence[int | None] = sizes or [None]
    for instances, size in itertools.product(search.instances, batches):
        for delay in search.delays_ms if can_delay and size and size > 1 else [0.0]:
            yield TuningSetting(instances, size, delay)


def _try(setting: TuningSetting | None, target: Target, search: TuningSearch) -> TuningTrial:
    target, workload = prepare(target, search.given)
    loads, steps, misses = map(Clients, search.concurrency), [], 0
    for step in sweep(target, workload, loads, search.timing):
        steps.append(step)
        # One miss may be noise from the host. After two, more load will not help.
        misses = 0 if step.meets(search.p99_ms) else misses + 1
        if misses == 2:
            break
    models = parsed(target.get("/status"))["models"]
    if fallback := next((each["fallback"] for each in models if each["fallback"]), None):
        raise bad_setup(f"the model is not on the device asked for, so is not tuned: {fallback}")
    devices = sorted({device for each in models for device in each["devices"]})
    return TuningTrial(setting, steps, fastest_within(steps, search.p99_ms), devices)


@contextmanager
def _serving(
    tunable: TuningTarget, setting: TuningSetting | None, search: TuningSearch
) -> Iterator[Target]:
    with tempfile.TemporaryDirectory(prefix="npu-serving-tune-") as folder:
        flags, log = tunable.flags(setting, Path(folder)), Path(folder, "server.log")
        with log.open("wb") as file:
            process = subprocess.Popen(
                python_module("npu_serving.serve", *flags, "--host", _HOST, "--port", "0"),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                preexec_fn=partial(die_with_parent, os.getpid()),
            )
        try:
            yield Target(_once_ready(process, log), search.protocol, timeout=search.timeout)
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _once_ready(process: "subprocess.Popen[bytes]", log: Path) -> Address:
    give_up = time.monotonic() + _START_SECONDS
    while (status := process.poll()) is None:
        if port := re.search(rb"listening on \S+:(\d+)\s", log.read_bytes()):
            address = Address(_HOST, int(port[1]))
            with suppress(ServingError):
                Target(address, "kserve-http").get("/v2/health/ready")
                return address
        if time.monotonic() > give_up:
            raise bad_setup(f"the server was not ready in {_START_SECONDS} s")
        time.sleep(0.05)
    errors = re.findall(r"^npu-serving.*?: error: (.*)", log.read_text(errors="replace"), re.M)
    why = one_line(errors[-1]) if errors else f"it {describe_exit(status)}"
    raise bad_setup(f"the server did not start: {why}")
