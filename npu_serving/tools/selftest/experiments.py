"""Runs the experiments, which ask a card what Huawei's source and manuals leave open.

Each graph goes to `atc` exactly as it is written, without the changes that the server would make.
"""

import ctypes
import json
import os
import shutil
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser

from npu_serving.backends import ascend, onnxruntime
from npu_serving.backends.ascend.resident import ResidentCard
from npu_serving.backends.ascend.session import AclSession, release
from npu_serving.cann.toolkit import Toolkit
from npu_serving.compiler import cache
from npu_serving.compiler.atc import run_atc, scratch_folder
from npu_serving.compiler.gears import Gears
from npu_serving.core.device import CPU, Device
from npu_serving.core.errors import Cause, ServingError, one_line
from npu_serving.core.spec import EngineOptions, ModelSpec
from npu_serving.core.tensors import OPEN, Array
from npu_serving.formats import read_model
from npu_serving.formats.onnx_graph import read_graph
from npu_serving.tools.selftest.checks import error_of, problem_with
from npu_serving.tools.selftest.models import made_up
from npu_serving.tools.selftest.on_card import SelftestStep
from npu_serving.tools.selftest.report import CheckResult

_TIMED_RUNS = 5
_MB = 1 << 20


_KIND = "experiment"
_VIRTUAL = "--virtual_type=1"


class ExperimentFiles(NamedTuple):
    """Names an experiment's ONNX graph, and what `atc` made of it."""

    graph: Path
    compiled: Path


def compare_outputs(files: ExperimentFiles, session: AclSession, device: Device) -> CheckResult:
    """Runs the file, and shows its one output if the CPU's is different."""
    inputs = {
        each.name: np.asarray(made_up([2 if n == OPEN else n for n in each.shape or ()]) + 0.51)
        for each in read_graph(files.graph)[0].inputs
    }
    with closing(onnxruntime.build(_spec(files.graph), CPU).open(CPU)) as cpu:
        [expected] = cpu.run(inputs).values()
    with closing(ascend.build(_spec(files.compiled), device).open(device)) as card:
        [actual] = (each.copy() for each in card.run(inputs).values())
        takes = card.coverage if isinstance(card.coverage, Gears) else "a shape range"
    error, gave = error_of(actual, expected), "the CPU's result"
    if problem_with(error):
        gave = f"{_shown(actual)} where the CPU gave {_shown(expected)}"
    return CheckResult("", None, f"takes {takes}, and gave {gave}", error)


def time_on_card(files: ExperimentFiles, session: AclSession, device: Device) -> CheckResult:
    """Times the file with its inputs kept on the card, as a language model's weights are."""
    with closing(ResidentCard(device)) as place:
        graph, seconds = place.load(files.compiled, ["y"]), []
        ports = read_graph(files.graph)[0].inputs
        inputs = {each.name: place.keep(np.zeros(each.shape or (), each.dtype)) for each in ports}
        for _ in range(1 + _TIMED_RUNS):
            started = time.perf_counter()
            graph.run(inputs)
            seconds.append(time.perf_counter() - started)
    run_ms = 1000 * statistics.median(seconds[1:])
    detail = f"a row times a 4096 x 4096 matrix takes {run_ms:.2f} ms"
    return CheckResult("", None, detail, run_ms=run_ms)


def measure_working_memory(
    files: ExperimentFiles, session: AclSession, device: Device
) -> CheckResult:
    """Loads the file the plain way and the server's way, and reads the card's free memory."""
    acl = session.acl

    def load_plainly(path: Path) -> int:
        model_id = ctypes.c_uint32()
        acl.aclmdlLoadFromFile(os.fsencode(path), model_id)
        return model_id.value

    taken = []
    with ExitStack() as cleanup:
        # The first load also pays for what all later ones share.
        for load in (load_plainly, load_plainly, acl.load_model):
            before = acl.memory()[0]
            cleanup.callback(release, acl.aclmdlUnload, load(files.compiled))
            taken.append((before - acl.memory()[0]) / _MB)
    option = "with" if acl.has_small_workspace else "though this toolkit lacks"
    detail = (
        f"with a 32 MB input, aclmdlQuerySize gave {sum(acl.model_sizes(files.compiled)) / _MB:.0f}"
        f" MB; a plain load took {taken[1]:.0f} MB, and ours {taken[2]:.0f} MB, {option} "
        "ACL_MDL_WORKSPACE_MEM_OPTIMIZE"
    )
    return CheckResult("", None, detail)


def _spec(path: Path) -> ModelSpec:
    return read_model(path, None, EngineOptions(path.parent, checks_each_run=False))


def _shown(values: Array) -> str:
    numbers = " ".join(f"{number:.3g}" for number in values.flat)
    return f"{list(values.shape)} ({one_line(numbers, 200)})"


@dataclass(frozen=True)
class Experiment:
    """Holds a graph, the flags to compile it with, and what to do with the file."""

    name: str
    graph: str
    """In ONNX's text form. An open axis is run with a size of 2."""
    flags: tuple[str, ...] = ()
    observe: Callable[[ExperimentFiles, AclSession, Device], CheckResult] = compare_outputs
    opset: int = 13

    def for_virtual_npus(self) -> "Experiment":
        return replace(self, flags=tuple(dict.fromkeys([*self.flags, _VIRTUAL])))

    def prepare(
        self, cache_dir: Path, toolkit: Toolkit, chip: str, scratch: Path
    ) -> SelftestStep | CheckResult:
        """Compiles it, or finds it in the cache. What `atc` refuses is an observation too."""
        key = {"graph": [self.opset, self.graph], "flags": list(self.flags), "chip": chip}
        if toolkit.atc:
            make = partial(self._compile, toolkit, chip, scratch)
            try:
                entry = cache.cached(cache_dir, _KIND, key | {"toolkit": toolkit.version}, make)
            except ServingError as error:
                if error.cause is not Cause.UNSUPPORTED:
                    raise
                return CheckResult(self.name, detail=str(error).partition("; the log is")[0])
        else:
            stored = cache.entries(cache_dir, _KIND)
            if not (found := [at for other, at in stored if other.items() >= key.items()]):
                why = "there is no atc, and the cache has no such file"
                return CheckResult(self.name, skipped=why)
            entry = found[0]
        return SelftestStep(self.name, partial(self._run, entry))

    def _compile(self, toolkit: Toolkit, chip: str, shared: Path, entry: Path) -> None:
        head = f'<ir_version: 8, opset_import: ["": {self.opset}]>'
        onnx.save(onnx.parser.parse_model(f"{head} {self.graph}"), entry / "graph.onnx")
        flags = [flag.format(shared=shared) for flag in self.flags]
        with scratch_folder(entry) as scratch:
            graph, started = Path(shutil.copy(entry / "graph.onnx", scratch)), time.perf_counter()
            shutil.move(run_atc(toolkit, graph, chip, flags, scratch / "log"), entry)
        (entry / "seconds.json").write_text(json.dumps(time.perf_counter() - started))

    def _run(self, entry: Path, name: str, session: AclSession, device: Device) -> CheckResult:
        [compiled] = entry.glob("*.om")
        try:
            seen = self.observe(ExperimentFiles(entry / "graph.onnx", compiled), session, device)
        except ServingError as error:
            seen = CheckResult(name, detail=str(error))
        seconds = json.loads((entry / "seconds.json").read_text())
        # A suffix in the file's name shows that it has dynamic shapes, and code for one CPU.
        detail = f"{compiled.name}: {seen.detail}"
        return replace(seen, name=name, detail=detail, compile_seconds=seconds)


_BATCH_GEARS = "--dynamic_batch_size=1,2"
_DENSE = """dense (float[2, 64] x, float[64, 4] w) => (float[2, 4] y) {
    sums = MatMul(x, w)
    y = Softmax(sums)
}"""

EXPERIMENTS = (
    # First, since the small workspace holds for a thread's later loads.
    Experiment(
        "working memory",
        """lookup (int32[N] ids, float16[16384, 1024] table) => (float16[N, 1024] rows) {
            rows = Gather(table, ids)
        }""",
        ("--input_format=ND", "--input_shape=ids:-1;table:16384,1024", "--dynamic_dims=1;2"),
        measure_working_memory,
    ),
    Experiment(
        "matrix in fp16",
        """plain (float16[1, 4096] x, float16[4096, 4096] w) => (float16[1, 4096] y) {
            y = MatMul(x, w)
        }""",
        observe=time_on_card,
    ),
    Experiment(
        "matrix in int8",
        """widened (float16[1, 4096] x, int8[128, 32, 4096] w, float16[128, 1, 4096] scales)
            => (float16[1, 4096] y) <int64[2] square = {4096, 4096}> {
            wide = Cast<to = 10>(w)
            blocks = Mul(wide, scales)
            matrix = Reshape(blocks, square)
            y = MatMul(x, matrix)
        }""",
        observe=time_on_card,
    ),
    Experiment(
        "NMS padding",
        """nms (float[1, 6, 4] boxes, float[1, 1, 6] scores) => (int64[K, 3] kept)
            <int64[1] most = {6}, float[1] overlap = {0.9}, float[1] least = {0.5}> {
            kept = NonMaxSuppression(boxes, scores, most, overlap, least)
        }""",
    ),
    Experiment(
        "Shape's start, end",
        """middle (float[2, 3, 5] x) => (float[K] y) {
            sizes = Shape<start = 1, end = 2>(x)
            numbers = Cast<to = 1>(sizes)
            most = ReduceMax<keepdims = 0>(x)
            y = Add(numbers, most)
        }""",
        opset=15,
    ),
    Experiment(
        "Resize's rounding",
        """nearest (float[1, 1, 1, 3] x) => (float[1, 1, 1, 6] y) <float[4] by = {1, 1, 1, 2}> {
            y = Resize<nearest_mode = "ceil", coordinate_transformation_mode = "asymmetric">(x,, by)
        }""",
    ),
    Experiment(
        "gears with NonZero",
        """sparse (float[N, 3] x) => (int64[2, K] places) <float half = {0.5}> {
            is_large = Greater(x, half)
            places = NonZero(is_large)
        }""",
        ("--input_shape=x:-1,3", _BATCH_GEARS),
    ),
    Experiment(
        "gears with a scalar",
        "scaled (float[N, 3] x, float factor) => (float[N, 3] y) { y = Mul(x, factor) }",
        ("--input_shape=x:-1,3;factor:", _BATCH_GEARS),
    ),
    Experiment("shape range", _DENSE.replace("[2,", "[N,"), ("--input_shape=x:1~8,64;w:64,4",)),
    # The timed compiles give the same graph without this flag.
    Experiment("virtual NPU file", _DENSE, (_VIRTUAL,)),
)

TIMED_COMPILES = tuple(
    Experiment(name, _DENSE, (f"--op_compiler_cache_mode={m}", "--op_compiler_cache_dir={shared}"))
    for name, m in [("operator cache cold", "force"), ("operator cache warm", "enable")]
)
"""These are compiled in this order, while nothing else is."""
