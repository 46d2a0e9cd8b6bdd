"""Runs steps on a card in a child process. It is both the child and what starts it.

The child writes each result at once, since the next may never come.
"""

import json
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from npu_serving.backends.ascend.session import AclSession
from npu_serving.core.children import python_module, run_child
from npu_serving.core.device import Device
from npu_serving.core.errors import ServingError
from npu_serving.core.logs import log_to_stderr
from npu_serving.tools.selftest.report import CheckResult

KEPT_OUTPUT = 20_000


class SelftestStep(NamedTuple):
    """Is one check or experiment, ready to be pickled and run in the child."""

    name: str
    run: Callable[[str, AclSession, Device], CheckResult]
    """Takes the name, an open session and its device."""


class ChildResult(NamedTuple):
    """Holds what one child found, and what it printed."""

    checks: list[CheckResult]
    """They end early if the card would not open, or the child crashed or hung."""
    output: str


def run_on_card(
    device: Device, steps: Sequence[SelftestStep], environment: Mapping[str, str], timeout: float
) -> ChildResult:
    with tempfile.TemporaryDirectory(prefix="selftest-") as folder:
        job, results = Path(folder, "job"), Path(folder, "results")
        job.write_bytes(pickle.dumps((device, steps)))
        results.touch()
        command = python_module(__name__, str(job), str(results))
        finished = run_child(command, timeout=timeout, env=environment)
        checks = [CheckResult(**json.loads(line)) for line in results.read_text().splitlines()]
    if finished.status:
        problem = f"the process that held the card {finished.ending}"
        if finished.timed_out:
            problem = f"the card gave no answer in {timeout:g} s; look for driver faults in dmesg"
        names = [*(step.name for step in steps), "release the card"]
        checks.append(CheckResult(names[len(checks)], problem))
    return ChildResult(checks, (finished.stdout + finished.stderr)[-KEPT_OUTPUT:])


def _checks(device: Device, steps: Sequence[SelftestStep]) -> Iterator[CheckResult]:
    """Each step opens the card afresh, so that a kernel fault does not fail the later ones."""
    for name, run in steps:
        with ExitStack() as cleanup:
            try:
                session = AclSession(device.runtime_id, cleanup)
            except ServingError as error:
                yield CheckResult(name, str(error))
                return
            cleanup.callback(session.make_current)
            try:
                check = run(name, session, device)
            except ServingError as error:
                check = CheckResult(name, str(error))
        yield check


def _main(job: Path, results: Path) -> None:
    log_to_stderr()
    with results.open("w") as file:
        for check in _checks(*pickle.loads(job.read_bytes())):
            print(json.dumps(asdict(check)), file=file, flush=True)


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
