"""ResNet-50 and BERT-base on the CPU, where the server should cost next to nothing."""

import math
from functools import partial
from pathlib import Path

from benchmarks.comparison import Side, compare
from benchmarks.engine import onnx_file, run_in_batches
from benchmarks.job import Feed, Job
from benchmarks.ours import ours
from benchmarks.payloads import KSERVE_BINARY, KSERVE_GRPC, PADDLE_PROTO
from benchmarks.peers import OFF, Batching, litserve, mlserver, mosec, triton
from benchmarks.results import Table, to_best
from benchmarks.rounds import RunLength, Turn
from benchmarks.rpc_load import h2load
from benchmarks.running import RunningServer
from examples.bert.client import encode
from examples.resnet50.client import preprocess, sample_photograph
from npu_serving.devices.cpu import usable_cores
from tests.support.real_models import bert_model, client_folder, resnet_model

_CLIENTS = 4
_MOST_THREADS = 6
_SETTINGS = (OFF, Batching(_CLIENTS, 10))


def measure_resnet(run_length: RunLength) -> Table:
    image = preprocess(sample_photograph()).reshape(1, 3, 224, 224)
    return _measure("ResNet-50", resnet_model(), {"image": image}, "score", run_length)


def measure_bert(run_length: RunLength) -> Table:
    feed = encode(["A man plays a guitar."], client_folder(bert_model()))
    return _measure("BERT-base", bert_model(), feed, "pooled_output", run_length)


def _measure(title: str, model: Path, row: Feed, fetch: str, run_length: RunLength) -> Table:
    job = Job(model, onnx_file(model), [row], fetch, min(usable_cores(), _MOST_THREADS))
    run_in_batches(job.session, row, _CLIENTS, _CLIENTS)
    rate = run_in_batches(job.session, row, 1, _CLIENTS).rate

    def count(seconds: int) -> int:
        """A turn that ended on the clock would lose the slow requests then in flight."""
        return math.ceil(rate * seconds / _CLIENTS) * _CLIENTS

    def bare(rows: int, seconds: int) -> Turn:
        return run_in_batches(job.session, row, rows, count(seconds))

    def load(server: RunningServer, seconds: int) -> Turn:
        limit = f"--requests={count(seconds)}"
        size = len(server.reply) if server.contender.codec is KSERVE_GRPC else 0
        return server.meter(partial(h2load, server.post, _CLIENTS, limit, size))

    engines = [
        Side("ONNX Runtime (the ceiling)", "ceiling", f"batches of {rows}", partial(bare, rows))
        for rows in (1, 2, _CLIENTS)
    ]
    contenders = [
        ours("npu_serving", PADDLE_PROTO),
        *mosec(*_SETTINGS, raw=True),
        *triton(KSERVE_BINARY, *_SETTINGS),
        *mlserver(KSERVE_GRPC, *_SETTINGS),
        *litserve(*_SETTINGS, raw=True),
    ]
    rows = compare(job, contenders, load, run_length, engines)
    ratios = [to_best(rows, "rate", "ceiling"), to_best(rows, "rate", "peer")]
    return Table(f"{title}, {_CLIENTS} clients, {job.threads} threads", rows, ratios)
