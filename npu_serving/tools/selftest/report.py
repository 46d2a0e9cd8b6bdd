"""Holds a self-test's results, and writes them as JSON for a bug report and as text."""

import platform
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from importlib import metadata
from typing import Any

import npu_serving
from npu_serving.cann.toolkit import Toolkit, driver_version
from npu_serving.devices.card import Card

VERSION = 1
_PACKAGES = ("numpy", "onnx", "onnxruntime", "onnxruntime-gpu")


@dataclass(frozen=True)
class CheckResult:
    name: str
    problem: str | None = None
    detail: str = ""
    error: float | None = None
    """The largest difference from the CPU, as a share of the largest value."""
    compile_seconds: float | None = None
    load_seconds: float | None = None
    run_ms: float | None = None
    """The median, copies included."""
    skipped: str | None = None
    """Why the check does not apply to this host."""


@dataclass(frozen=True)
class CardResult:
    device: str
    chip: str
    checks: list[CheckResult]
    output: str = ""
    """The end of what AscendCL and our own code printed."""
    observations: list[CheckResult] = field(default_factory=list)
    """What the experiments showed. None of them has a problem, whatever happened."""

    @property
    def passed(self) -> bool:
        return not any(check.problem for check in self.checks)


@dataclass
class SelftestFindings:
    """Holds the results of every card."""

    cards: list[CardResult] = field(default_factory=list)
    problem: str | None = None
    """Why no card could be tested."""
    atc_logs: list[str] = field(default_factory=list)
    hccl: CardResult | None = None
    """The checks that need two cards."""

    @property
    def results(self) -> list[CardResult]:
        return [*self.cards, *filter(None, [self.hccl])]

    @property
    def passed(self) -> bool:
        return bool(self.cards) and all(each.passed for each in self.results)


def as_json(
    findings: SelftestFindings, toolkit: Toolkit | None, cards: Sequence[Card]
) -> dict[str, Any]:
    return {
        "version": VERSION,
        "passed": findings.passed,
        "problem": findings.problem,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "host": _host(toolkit),
        "devices": [card.as_json() for card in cards],
        "cards": [_as_json(card) for card in findings.cards],
        "hccl": findings.hccl and _as_json(findings.hccl),
        "atc_logs": findings.atc_logs,
    }


def _as_json(result: CardResult) -> dict[str, Any]:
    return {"passed": result.passed, **asdict(result)}


def _host(toolkit: Toolkit | None) -> dict[str, Any]:
    installed = {name: each.version for name in _PACKAGES for each in _distributions(name)}
    return {
        "npu_serving": npu_serving.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "driver": driver_version(),
        "cann": toolkit and toolkit.version,
        "cann_home": toolkit and str(toolkit.home),
        "has_atc": bool(toolkit and toolkit.atc),
        "packages": installed,
    }


def _distributions(name: str) -> list[metadata.Distribution]:
    return list(metadata.distributions(name=name))[:1]


def as_text(findings: SelftestFindings) -> str:
    return "\n".join(_lines(findings))


def _lines(findings: SelftestFindings) -> Iterator[str]:
    for card in findings.results:
        yield f"{card.device} ({card.chip})" if card.chip else card.device
        for check in card.checks:
            mark = "FAIL" if check.problem else "skip" if check.skipped else "ok"
            yield f"  {mark:4}  {check.name:19}  {_summary(check)}"
        for seen in card.observations:
            took = f" (compile {seen.compile_seconds:.1f} s)" if seen.compile_seconds else ""
            yield f"  note  {seen.name:19}  {seen.skipped or seen.detail}{took}"
    if findings.problem:
        yield f"No card could be tested: {findings.problem}"
    elif failed := [card.device for card in findings.results if not card.passed]:
        yield f"Failed on {', '.join(failed)}."
    else:
        yield f"Passed on {', '.join(card.device for card in findings.cards)}."


def _summary(check: CheckResult) -> str:
    if check.problem or check.run_ms is None:
        return check.problem or check.skipped or check.detail
    compiling = "" if check.compile_seconds is None else f"compile {check.compile_seconds:.1f} s, "
    return (
        f"error {check.error:.0e}, {compiling}"
        f"load {check.load_seconds:.2f} s, run {check.run_ms:.2f} ms"
    )
