"""Checks `atc`, and the python3 in which it compiles operators."""

import json
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from npu_serving.cann.releases import release
from npu_serving.cann.toolkit import Toolkit
from npu_serving.core.children import Finished, run_child
from npu_serving.core.errors import one_line
from npu_serving.devices.probe import output_tail
from npu_serving.tools.doctor.check import DoctorCheck

_SECONDS = 60.0
_PYTHON = "atc's Python"
_LIBRARY = "atc's libpython"
_PRELOAD = 'LD_BIND_NOW=1 LD_PRELOAD="$0" exec true'
_PROBE = Path(__file__).with_name("atc_probe.py")
_MODULES = ("attr", "decorator", "numpy", "psutil", "scipy", "sympy")
_PACKAGE_OF = {"attr": "attrs", "absl": "absl-py", "google": "protobuf", "yaml": "pyyaml"}
_CANNOT_RUN = (126, 127)
# Before this CANN, the operator compiler takes neither NumPy 2 nor Python 3.12.
_MODERN_CANN = (8, 5)
_OLDEST_PYTHON, _NEWEST_PYTHON = [3, 7], [3, 11]
_OTHER_PYTHON = "put a python3 of 3.7 to 3.11 first on PATH"


@dataclass(frozen=True)
class Interpreter:
    path: str
    python: list[int]
    missing: list[str]
    numpy: str
    has_compiler: bool
    """Whether the toolkit's own package, tbe, is on its path."""
    compiler_fault: str | None


def check_atc(toolkit: Toolkit | None) -> DoctorCheck:
    if toolkit is None:
        return DoctorCheck("atc", "skip", "there is no CANN")
    if toolkit.atc is None:
        detail = "not installed, so only an .om that is supplied or cached can run on a card"
        return DoctorCheck("atc", "warn", detail, "to compile here, install the CANN toolkit")
    finished = _run(toolkit, [toolkit.atc, "--help"])
    # Only these statuses show that it did not start; one for `--help` is not documented.
    if finished.timed_out or finished.status < 0 or finished.status in _CANNOT_RUN:
        detail = (
            f"{toolkit.atc} {finished.ending}: {output_tail(finished.stdout + finished.stderr)}"
        )
        fix = "install what it names, or the CANN toolkit again"
        return DoctorCheck("atc", "fail", detail, fix)
    operators = toolkit.environment()["ASCEND_OPP_PATH"]
    if not os.access(operators, os.R_OK):
        fix = "install the chip's ops package, or correct ASCEND_OPP_PATH"
        return DoctorCheck("atc", "warn", f"its operators are not in {operators}", fix)
    return DoctorCheck("atc", "ok", str(toolkit.atc))


def check_atc_python(toolkit: Toolkit | None) -> DoctorCheck:
    if toolkit is None or toolkit.atc is None:
        return DoctorCheck(_PYTHON, "skip", "there is no atc")
    path = shutil.which("python3", path=toolkit.compiler_environment().get("PATH"))
    if path is None:
        return DoctorCheck(_PYTHON, "fail", "there is no python3 on PATH", _OTHER_PYTHON)
    finished = _run(toolkit, [path, _PROBE, *_MODULES])
    if not (report := re.search(r"^report: (\{.*\})$", finished.stdout, re.MULTILINE)):
        detail = f"{path} {finished.ending}: {output_tail(finished.stderr)}"
        return DoctorCheck(_PYTHON, "fail", detail, _OTHER_PYTHON)
    return judge_interpreter(Interpreter(path, **json.loads(report[1])), toolkit.version)


def check_atc_libpython(toolkit: Toolkit | None) -> DoctorCheck:
    """Opens Python's shared library in the places where `atc` looks, and in the same order."""
    if toolkit is None or toolkit.atc is None:
        return DoctorCheck(_LIBRARY, "skip", "there is no atc")
    version = re.search(r"Python (3\.\d+)", _run(toolkit, ["python3", "-V"]).stdout)
    if not version:
        return DoctorCheck(_LIBRARY, "skip", "there is no python3 that runs")
    name = f"libpython{version[1]}{'m' * (version[1] == '3.7')}.so.1.0"
    prefixes = _run(toolkit, ["python3-config", "--prefix"]).stdout.splitlines()
    for library in (*(f"{prefix}/lib/{name}" for prefix in prefixes), name):
        # A Python process could not tell, since it may have the library loaded already.
        loaded = _run(toolkit, ["sh", "-c", _PRELOAD, library])
        if not loaded.status and name not in loaded.stderr:
            return DoctorCheck(_LIBRARY, "ok", f"{library} loads")
    detail = f"atc embeds Python, and cannot load {name}: {one_line(loaded.stderr, 200)}"
    fix = (
        f"install libpython{version[1]} (Debian, Ubuntu), "
        "or put a python3 that was built with --enable-shared first on PATH"
    )
    return DoctorCheck(_LIBRARY, "fail", detail, fix)


def judge_interpreter(found: Interpreter, cann_version: str) -> DoctorCheck:
    is_old = (release(cann_version) or _MODERN_CANN)[:2] < _MODERN_CANN
    unmet = re.findall(r"No module named '(\w+)", found.compiler_fault or "")
    packages = list(dict.fromkeys(_PACKAGE_OF.get(m, m) for m in (*found.missing, *unmet)))
    faults = [f"lacks {', '.join(packages)}"] if packages else []
    has_numpy_2 = (release(found.numpy) or (0,))[0] >= 2
    if is_old and has_numpy_2:
        faults.append(f"has NumPy {found.numpy}, where CANN {cann_version} needs 1.x")
    if is_old and (has_numpy_2 or packages):
        packages = [*(package for package in packages if package != "numpy"), "numpy<2"]
    fix = shlex.join([found.path, "-m", "pip", "install", *packages]) if packages else None
    if found.python < _OLDEST_PYTHON or (is_old and found.python > _NEWEST_PYTHON):
        faults.append(f"is not a Python that CANN {cann_version} supports")
        fix = _OTHER_PYTHON
    if found.compiler_fault and not unmet:
        faults.append(f"cannot import the toolkit's tbe ({one_line(found.compiler_fault, 200)})")
    shown = f"{found.path} ({found.python[0]}.{found.python[1]})"
    if not faults:
        return DoctorCheck(_PYTHON, "ok", shown)
    # Our lists are a guide; what the toolkit's own package does is proof.
    is_certain = found.compiler_fault or (found.has_compiler and found.missing)
    fix = fix or "install the CANN toolkit again, with this python3 first on PATH"
    detail = f"{shown} {'; '.join(faults)}"
    return DoctorCheck(_PYTHON, "fail" if is_certain else "warn", detail, fix)


def _run(toolkit: Toolkit, command: Sequence[str | Path]) -> Finished:
    with tempfile.TemporaryDirectory() as scratch:
        env = toolkit.compiler_environment()
        return run_child(command, timeout=_SECONDS, env=env, cwd=Path(scratch))
