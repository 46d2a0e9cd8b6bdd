"""A self-test's findings: as JSON for a bug report, and as text for the terminal."""

import platform
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from importlib import metadata
from typing import Any

import npu_serving
from npu_serving.cann.toolkit import Toolkit, driver_version
from npu_serving.devices.card import Card
from npu_serving.tools.selftest.results import CardResult, CheckResult, SelftestFindings

VERSION = 1
_PACKAGES = ("numpy", "onnx", "onnxruntime", "onnxruntime-gpu")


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
