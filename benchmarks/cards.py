"""Does the server keep emulated cards busy? They skip the arithmetic, and hold for a set time."""

import json
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks.growth import cpu_seconds, spread
from benchmarks.load import Post, for_seconds
from benchmarks.rounds import RunLength, Turn, take_turns
from npu_serving.protocols.paddle.messages import EXACT
from tests.support import onnx_models
from tests.support.emulator import Emulator
from tests.support.server import INFERENCE, Server, as_json, serving

# Samples a second by batch size: Bert_Base_Cased_SST2 on one 310P, in Huawei's ModelZoo-PyTorch.
_PUBLISHED = {1: 522, 4: 1635, 8: 2426, 16: 2694, 32: 2906}
# The line through the two ends. Between them it is slower than the card, by up to 17%.
_ROW_SECONDS = (32 / _PUBLISHED[32] - 1 / _PUBLISHED[1]) / 31
_BATCH_SECONDS = 1 / _PUBLISHED[1] - _ROW_SECONDS
# A full batch for each of a card's two instances, and as many again on their way.
_CONNECTIONS_A_CARD = 128
_SETTLING_SECONDS = 0.25

# The inputs and outputs of examples/bert.
_BERT = """(int64[N, 128, 1] input_ids, int64[N, 128, 1] position_ids, int64[N, 128, 1] segment_ids,
            float[N, 128, 1] input_mask)
    => (float[N, 768] pooled_output, float[N, 128, 768] sequence_output)
    <int64[3] width = {1, 1, 768}> {
        placed = Add(input_ids, position_ids)  tokens = Add(placed, segment_ids)
        real = Cast<to = 1>(tokens)  masked = Mul(real, input_mask)
        sequence_output = Expand(masked, width)
        pooled_output = ReduceMax<axes = [1], keepdims = 0>(sequence_output)
    }"""


@dataclass(frozen=True)
class _Usage:
    busy: float
    """The share of the cards' time."""
    batch: float
    """Requests in an execution."""
    rows: float
    """The same, with padding."""
    front_cpu: float
    """Seconds a request."""
    workers_cpu: float


@dataclass
class _Host:
    emulator: Emulator
    server: Server
    post: Post
    usages: list[_Usage] = field(default_factory=list)

    def turn(self, seconds: int) -> Turn:
        connections = len(self.emulator.cards) * _CONNECTIONS_A_CARD
        before = self._counters()
        with ThreadPoolExecutor(1) as pool:
            load = pool.submit(for_seconds, self.post, connections, seconds)
            while self.emulator.executions() == before[0] and not load.done():
                time.sleep(0.01)
            busy = self._busy_share(seconds)
            turn = load.result()
        executions, rows, front, workers = self._counters() - before
        time.sleep(_SETTLING_SECONDS)  # What wrk left behind must not count in the next turn.
        requests = turn.rate * seconds
        batches = requests / executions, rows / executions
        self.usages.append(_Usage(busy, *batches, front / requests, workers / requests))
        return turn

    def _busy_share(self, seconds: int) -> float:
        """While the load is steady, away from wrk's start and end."""
        time.sleep(_SETTLING_SECONDS)
        started, before = time.monotonic(), self.emulator.busy_seconds()
        time.sleep(seconds - 2 * _SETTLING_SECONDS)
        busy = self.emulator.busy_seconds() - before
        return float(busy / (time.monotonic() - started) / len(self.emulator.cards))

    def _counters(self) -> np.ndarray:
        cards = self.emulator
        counts = cards.executions(), cards.rows()
        front = psutil.Process(cards.command_pid(self.server.process))
        return np.array([*counts, cpu_seconds([front]), cpu_seconds(self.server.workers)])


def measure_busy(run_length: RunLength) -> None:
    tokens = np.arange(128).reshape(1, 128, 1)
    feed = {
        "input_ids": 1000 + 97 * tokens,
        "position_ids": tokens,
        "segment_ids": 0 * tokens,
        "input_mask": np.ones(tokens.shape, np.float32),
    }
    body = EXACT["Request"](**as_json(feed, ["pooled_output"])).SerializeToString()
    with tempfile.TemporaryDirectory() as folder:
        model = onnx_models.save(Path(folder), "bert", _BERT)
        with _emulated(model, 2, body, "application/proto") as host:
            [pooled] = EXACT["Response"].FromString(host.post.send_once()).outputs[0].tensor
            assert list(pooled.shape) == [1, 768]
            host.emulator.hold(_BATCH_SECONDS, _ROW_SECONDS)
            contender = {"two": partial(host.turn, run_length.seconds)}
            rates = [
                t.rate for t in take_turns("Emulated cards", contender, run_length.rounds)["two"]
            ]
    used, most = host.usages[1:], 2 * _PUBLISHED[32]
    figures = {
        "requests/s; target 5,200": spread(rates, ",.0f"),
        f"as a share of the published {most:,}": spread(rate / most for rate in rates),
        "cards busy; target 90%": spread((each.busy for each in used), ".1%"),
        "requests a batch": spread((each.batch for each in used), ".1f"),
        "rows a batch, with padding": spread((each.rows for each in used), ".1f"),
        "CPU µs a request, front end": spread((each.front_cpu * 1e6 for each in used), ".0f"),
        "and workers, with the emulator": spread((each.workers_cpu * 1e6 for each in used), ".0f"),
    }
    print("\nEmulated: BERT-base's tensors on two 310P cards at the published rates, HTTP protobuf")
    for name, figure in figures.items():
        print(f"  {name:36}{figure}, emulated", flush=True)


def measure_many(run_length: RunLength) -> None:
    body = json.dumps(as_json({"x": onnx_models.rows(1)}, ["doubled"])).encode()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        model = onnx_models.affine(Path(folder))
        hosts = {
            str(cards): stack.enter_context(_emulated(model, cards, body, "application/json"))
            for cards in (1, 2, 4, 8)
        }
        for host in hosts.values():
            host.emulator.hold(0.020)
        contenders = {name: partial(host.turn, run_length.seconds) for name, host in hosts.items()}
        turns = take_turns("Emulated cards", contenders, run_length.rounds)
    print("\nEmulated: cards at 20 ms a batch, HTTP JSON; the target for 8 is 7.5 times one")
    print(f"  {'emulated cards':16}{'requests/s':>12}{'busy':>8}{'batch':>8}{'CPU µs':>8}  / one")
    for name, host in hosts.items():
        used, rate = host.usages[1:], median(turn.rate for turn in turns[name])
        busy, batch = median(u.busy for u in used), median(u.batch for u in used)
        cpu = median(u.front_cpu + u.workers_cpu for u in used) * 1e6
        ratio = spread(a.rate / b.rate for a, b in zip(turns[name], turns["1"], strict=True))
        print(f"  {name:16}{rate:12,.0f}{busy:8.1%}{batch:8.1f}{cpu:8.0f}  {ratio}", flush=True)


@contextmanager
def _emulated(model: Path, cards: int, body: bytes, content_type: str) -> Iterator[_Host]:
    emulator = Emulator(model.with_name(f"host-{cards}"), f"310P:0-{cards - 1}")
    on_cards = ["--use_ascend_cl", "--npu_ids", "all", "--no_fallback", "--accuracy_guard", "off"]
    with serving("--model", model, *on_cards, prefix=emulator.prefix) as server:
        yield _Host(emulator, server, Post(server.port, INFERENCE, body, content_type))
