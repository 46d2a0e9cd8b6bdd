"""A large tensor into a model that does next to nothing: what do the bytes themselves cost?"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.comparison import compare, wrk
from benchmarks.job import Job
from benchmarks.ours import ours
from benchmarks.payloads import KSERVE_BINARY
from benchmarks.results import USUAL, Table, to_best
from benchmarks.rounds import RunLength
from benchmarks.running import Contender, Launch, ServerSetup
from tests.support import onnx_models

_CONNECTIONS = 4
# The last pixel, so that a right answer shows that the whole tensor came.
_GRAPH = """(float[N, 3, 224, 224] x) => (float[N, 3, 1, 1] y)
    <int64[2] starts = {223, 223}, int64[2] ends = {224, 224}, int64[2] axes = {2, 3}>
    { y = Slice(x, starts, ends, axes) }"""


def measure(run_length: RunLength) -> Table:
    image = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    unread = replace(KSERVE_BINARY, read=None)
    contenders = [
        Contender("A bare reader (the ceiling)", "ceiling", unread, _bare_reader, "not parsed"),
        ours("npu_serving", KSERVE_BINARY),
    ]
    with tempfile.TemporaryDirectory() as folder:
        graph = onnx_models.save(Path(folder), "corner", _GRAPH)
        job = Job(graph, graph, [{"x": image}], "y")
        rows = compare(job, contenders, wrk(_CONNECTIONS), run_length)
    title = f"A {image.nbytes / 1e3:.0f} KB tensor, {_CONNECTIONS} connections"
    return Table(title, rows, [to_best(rows, "cpu", "ceiling")], USUAL[:5])


def _bare_reader(setup: ServerSetup) -> Launch:
    return Launch([sys.executable, Path(__file__).with_name("bare_reader.py"), setup.port])
