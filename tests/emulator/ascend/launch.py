"""`run`: options, set-up, and the report. Any Python from 3.8 on can run it, with no packages."""

import argparse
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from .build import HERE, SetupError, target_arch, tools_python
from .install import ARCH_VARIABLE, install
from .machine import RUN_VARIABLE, STATE_VARIABLE, Machine
from .sidecar import Sidecar
from .supervise import end_like, supervise

FAULT_FOUND = 70


def main():
    parser = _parser()
    options = parser.parse_args()
    if not options.command or options.command == ["--"]:
        parser.error("give a command after --")
    try:
        return end_like(_run(options))
    except ValueError as error:
        parser.error(str(error))
    except (SetupError, OSError) as error:
        print(f"emulator: {error}", file=sys.stderr)
        return 1


def _run(options):
    command = options.command[options.command[0] == "--" :]
    python = tools_python()
    # The engine and the command inherit it.
    os.environ[ARCH_VARIABLE] = options.arch = options.arch or target_arch()
    if options.state:
        options.state.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="ascend-", dir=options.state)).absolute()
    os.environ[STATE_VARIABLE] = str((options.state or folder).absolute())
    with Sidecar(folder, python, options.cann) as sidecar:
        machine = Machine.create(options.state or folder, options.cards, options.memory_mb)
        _apply(options, machine)
        environment = {
            **os.environ,
            **install(folder, options, python),
            RUN_VARIABLE: str(folder),
            "PYTHONPATH": f"{os.environ.get('PYTHONPATH', '')}:{HERE / 'site'}".lstrip(":"),
        }
        status = supervise(command, environment, sidecar)
        findings = machine.findings(str(folder))
    for finding, count in Counter(findings).items():
        print(f"emulator: {finding}" + (f" ({count} times)" * (count > 1)), file=sys.stderr)
    return FAULT_FOUND if findings and status >= 0 else status


def _apply(options, machine):
    if options.hold:
        machine.board.hold_batch_ns, machine.board.hold_row_ns = options.hold
        machine.board.holds = True
    if options.atc_delay:
        machine.set_atc_faults({**machine.atc_faults(), "delay": options.atc_delay})


def _hold(text):
    if not re.fullmatch(r"[0-9]*\.?[0-9]+(,[0-9]*\.?[0-9]+)?", text):
        raise argparse.ArgumentTypeError("write milliseconds a batch, or a batch and a row: 2,0.1")
    batch, _, row = text.partition(",")
    return round(float(batch) * 1e6), round(float(row or 0) * 1e6)


def _version(text):
    if not re.fullmatch(r"[0-9]+\.[0-9]+[\w.]*", text):
        raise argparse.ArgumentTypeError("write it as 8.1.RC1 or 8.5.0")
    return text


def _megabytes(text):
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError("write a whole number above 0")
    return int(text)


def _parser():
    parser = argparse.ArgumentParser(description="Run a command on an emulated Ascend host.")
    add = parser.add_argument
    add("--cards", default="910:0", metavar="CHIP:N,N", help="such as 910:4,5,6,7 or 310P:0,1")
    add("--memory-mb", type=_megabytes, metavar="N", help="each chip's memory")
    add("--no-atc", action="store_true", help="an inference-only host")
    add("--no-dcmi", action="store_true")
    add("--no-hccl", action="store_true")
    add("--no-npu-smi", action="store_true")
    add("--no-python-config", action="store_true", help="as in Huawei's 8.3.rc1 images")
    add("--arch", choices=("aarch64", "x86_64"), help="the host's; by default, the target of CC")
    add("--cann", type=_version, default="8.1.RC1", metavar="VERSION", help="of the toolkit")
    add("--split-libraries", action="store_true", help="libacl_rt.so and libacl_mdl.so")
    add("--hold", type=_hold, metavar="MS[,MS]", help="no arithmetic: time a batch, and a row")
    add("--atc-delay", type=float, metavar="SECONDS", help="added to each compile")
    add("--state", type=Path, metavar="FOLDER", help="keeps cards, faults and counters")
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    return parser
