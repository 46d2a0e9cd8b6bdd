"""Defines the checks of one card. Each runs in the child that holds the card."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from npu_serving.backends.ascend.session import AclSession
from npu_serving.cann.acl import AclError
from npu_serving.cann.codes import Fault
from npu_serving.core.device import Device
from npu_serving.core.tensors import Array, Tensors
from npu_serving.tools.selftest.report import CheckResult

_TIMED_RUNS = 20
_TOLERANCE = 0.01
"""fp16 keeps three digits."""
_FP32_TOLERANCE = 1e-5
"""fp32 keeps seven digits, and HF32 under four."""


class Runnable(Protocol):
    """Is as much of a loaded model as a check uses."""

    @property
    def coverage(self) -> object: ...
    def run(self, inputs: Tensors) -> Tensors: ...
    def close(self) -> None: ...


def identify(name: str, session: AclSession, device: Device) -> CheckResult:
    acl = session.acl
    free, total = acl.memory()
    chip, count, physical = acl.soc_name(), acl.device_count(), acl.physical_id(device.runtime_id)
    detail = f"{chip}, device {device.runtime_id} of {count}, {free >> 20}/{total >> 20} MB free"
    if physical not in (None, device.id):
        return CheckResult(name, f"AscendCL says that it is /dev/davinci{physical}", detail)
    return CheckResult(name, None, detail)


def refuse(name: str, session: AclSession, device: Device) -> CheckResult:
    """A damaged file must give an error that we class as the file's, or it is never rebuilt."""
    try:
        session.acl.load_model(Path(__file__))
    except AclError as error:
        if error.meaning.fault not in (Fault.MODEL_FILE, Fault.MISUSE, Fault.UNKNOWN):
            raise
        return CheckResult(name, None, f"code {error.code}")
    return CheckResult(name, "AscendCL loaded a file that is no model")


@dataclass(frozen=True)
class CompiledTestModel:
    """Holds a compiled model, with the answers that it should give."""

    open: Callable[[Device], Runnable]
    cases: list[tuple[Tensors, Tensors]]
    """Inputs, with the CPU's outputs."""
    compile_seconds: float
    is_held_to_fp32: bool = False
    is_split: bool = False

    def compare(self, name: str, session: AclSession, device: Device) -> CheckResult:
        started = time.perf_counter()
        with closing(self.open(device)) as instance:
            load_seconds = time.perf_counter() - started
            errors, seconds = list[float](), []
            for inputs, expected in [*self.cases, *self.cases[:1] * _TIMED_RUNS]:
                started = time.perf_counter()
                outputs = instance.run(inputs)
                seconds.append(time.perf_counter() - started)
                errors += _errors(outputs, expected).values()
            detail = str(instance.coverage or "a shape range")
        detail += ", with its end on the host" if self.is_split else ""
        worst, run_ms = max(errors), 1000 * statistics.median(seconds[-_TIMED_RUNS:])
        return CheckResult(
            name, problem_with(worst), detail, worst, self.compile_seconds, load_seconds, run_ms
        )

    def find_arithmetic(self, name: str, session: AclSession, device: Device) -> CheckResult:
        """Says how each output was computed. The second case has inputs too small for fp16."""
        with closing(self.open(device)) as instance:
            usual, tiny = (_errors(instance.run(given), expected) for given, expected in self.cases)
        kinds = {output: _arithmetic(usual[output], tiny[output]) for output in usual}
        detail = ", ".join(f"{each} in {kinds[each]} (error {usual[each]:.0e})" for each in kinds)
        worst = max(usual.values())
        problem = problem_with(worst)
        if not problem and self.is_held_to_fp32 and set(kinds.values()) != {"fp32"}:
            problem = f"the server counts on true fp32 from this chip, but found the {detail}"
        return CheckResult(name, problem, detail, worst, self.compile_seconds)


def problem_with(error: float) -> str | None:
    return f"its results differ from the CPU's by {error:.0%}" if error > _TOLERANCE else None


def error_of(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return 1.0
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def _errors(outputs: Tensors, expected: Tensors) -> dict[str, float]:
    return {name: error_of(outputs[name], values) for name, values in expected.items()}


def _arithmetic(usual_error: float, tiny_error: float) -> str:
    """HF32 has about as few digits as fp16, but the range of fp32."""
    if tiny_error > _TOLERANCE:
        return "fp16"
    return "HF32" if usual_error > _FP32_TOLERANCE else "fp32"
