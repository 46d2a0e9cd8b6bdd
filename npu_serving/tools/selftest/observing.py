"""These are the things that an experiment can do with its compiled file, on the card."""

import ctypes
import os
import statistics
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from npu_serving.backends import ascend, onnxruntime
from npu_serving.backends.ascend.resident import CardPlace
from npu_serving.backends.ascend.session import AclSession, release
from npu_serving.compiler.gears import Gears
from npu_serving.core.device import CPU, Device
from npu_serving.core.errors import one_line
from npu_serving.core.spec import EngineOptions, ModelSpec
from npu_serving.core.tensors import OPEN, Array
from npu_serving.formats import read_model
from npu_serving.formats.onnx_graph import read_graph
from npu_serving.tools.selftest.checks import error_of, problem_with
from npu_serving.tools.selftest.models import made_up
from npu_serving.tools.selftest.results import CheckResult

_TIMED_RUNS = 5
_MB = 1 << 20


class Files(NamedTuple):
    """These are an experiment's ONNX graph, and what `atc` made of it."""

    graph: Path
    compiled: Path


def compare_outputs(files: Files, session: AclSession, device: Device) -> CheckResult:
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


def time_on_card(files: Files, session: AclSession, device: Device) -> CheckResult:
    """Times the file with its inputs kept on the card, as a language model's weights are."""
    with closing(CardPlace(device)) as place:
        graph, seconds = place.load(files.compiled, ["y"]), []
        ports = read_graph(files.graph)[0].inputs
        inputs = {each.name: place.keep(np.zeros(each.shape or (), each.dtype)) for each in ports}
        for _ in range(1 + _TIMED_RUNS):
            started = time.perf_counter()
            graph.run(inputs)
            seconds.append(time.perf_counter() - started)
    run_ms = 1000 * statistics.median(seconds[1:])
    return CheckResult(
        "", None, f"a row times a 4096 x 4096 matrix takes {run_ms:.2f} ms", run_ms=run_ms
    )


def measure_working_memory(files: Files, session: AclSession, device: Device) -> CheckResult:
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
