"""The bare engine: ONNX Runtime with its own defaults, on the graph that the server runs."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.rounds import Turn
from npu_serving.compiler.to_onnx import to_onnx
from npu_serving.core.spec import EngineOptions
from npu_serving.formats import read_model
from tests.support.paths import CACHE


def onnx_file(model: Path) -> Path:
    return to_onnx(read_model(model, None, EngineOptions(cache_dir=CACHE / "served"))).path


def open_session(graph: Path, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(str(graph), options, ["CPUExecutionProvider"])


def run_in_batches(session: Any, row: Mapping[str, Any], rows: int, count: int) -> Turn:
    """`count` requests of one row each, `rows` at a time."""
    batch = {name: np.concatenate([values] * rows) for name, values in row.items()}
    latencies: list[float] = []
    started = time.perf_counter()
    while len(latencies) < count:
        before = time.perf_counter()
        session.run(None, batch)
        latencies += [time.perf_counter() - before] * rows
    return Turn.of(latencies, time.perf_counter() - started)
