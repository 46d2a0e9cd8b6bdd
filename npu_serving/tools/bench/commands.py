"""Runs a benchmark or a tuning search from start to end, and prints the results."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from npu_serving.core.errors import Cause, ServingError
from npu_serving.tools.bench.inputs import InputOptions, prepare
from npu_serving.tools.bench.load import Clients, Load, Timing
from npu_serving.tools.bench.plot import plot_sweep, plot_trials
from npu_serving.tools.bench.results import LoadStep, fastest_within
from npu_serving.tools.bench.sweep import sweep
from npu_serving.tools.bench.target import Target
from npu_serving.tools.bench.tuning import TuningSearch, TuningTrial, trials, winner
from npu_serving.tools.bench.tuning_targets import TuningTarget
from npu_serving.tools.files import OutputFile
from npu_serving.tools.table import aligned

_LATENCIES = ("p50 ms", "p90 ms", "p99 ms", "max ms")
_OF_TENSORS = ("queue ms", "compute ms", "batch")
_OF_TEXT = ("tokens/s", "first p50", "first p99")
_NARROWEST = 8


@dataclass(frozen=True)
class BenchOutput:
    is_json: bool
    plot: OutputFile | None

    def print_text(self, line: str) -> None:
        """Beside JSON, the text still shows progress, on standard error."""
        print(line, file=sys.stderr if self.is_json else sys.stdout, flush=True)

    def print_json(self, document: dict[str, Any]) -> None:
        if self.is_json:
            print(json.dumps(document, indent=2))


def bench(
    target: Target,
    given: InputOptions,
    loads: Sequence[Load],
    timing: Timing,
    p99_ms: float | None,
    report: BenchOutput,
) -> None:
    target, workload = prepare(target, given)
    title = f"{target.model} at {target.address}".removeprefix(" at ") + f", {target.protocol}"
    table, steps = ResultTable(loads[0], target.family == "openai"), []
    report.print_text(f"{title}, {timing.seconds:g} s a step\n{table.head()}")
    for step in sweep(target, workload, loads, timing):
        steps.append(step)
        report.print_text(table.row(step))
    if server := next((step.server for step in steps if step.server), None):
        report.print_text(f"Queue and compute are means, from {server.source}.")
    if best := fastest_within(steps, p99_ms) if p99_ms else None:
        report.print_text(f"Best within the limit: {_summary(best)}.")
    _print_warnings(steps)
    report.print_json(
        {
            "address": str(target.address),
            "protocol": target.protocol,
            "model": target.model or None,
            "steps": [step.as_json() for step in steps],
            "best": best and best.as_json(),
        }
    )
    if report.plot:
        report.plot.write(plot_sweep(title, steps, p99_ms))
    if failed := sum(step.failed for step in steps):
        first = next(each for step in steps for each in step.failures)
        sent = failed + sum(step.succeeded for step in steps)
        raise _failure(f"{failed:,} of {sent:,} requests failed: {first.first_message}")
    if p99_ms and not best:
        raise _failure(f"no step kept p99 within {p99_ms:g} ms; {_closest(steps)}")


def tune(
    name: str, tunable: TuningTarget, search: TuningSearch, output: OutputFile, report: BenchOutput
) -> None:
    title = f"Tuning {name} for p99 within {search.p99_ms:g} ms, {search.protocol}"
    report.print_text(title)
    tried = []
    for trial in trials(tunable, search):
        tried.append(trial)
        report.print_text(f"  {trial.label:36} {_outcome(trial)}")
    best = winner(tried)
    if best and best.best:
        _print_warnings([best.best])
        output.write(tunable.config(best.setting))
        report.print_text(f"Best on {', '.join(best.devices)}: {best.label}. Wrote {output.path}.")
    report.print_json(
        {
            "p99_ms": search.p99_ms,
            "trials": [trial.as_json() for trial in tried],
            "best": best and best.as_json(),
            "written": best and str(output.path),
        }
    )
    if report.plot:
        sweeps = {trial.label: trial.steps for trial in tried if trial.steps}
        report.plot.write(plot_trials(title, sweeps, best.label if best else "", search.p99_ms))
    if not best:
        closest = _closest([step for trial in tried for step in trial.steps])
        raise _failure(f"no setting kept p99 within {search.p99_ms:g} ms; {closest}")


def _outcome(trial: TuningTrial) -> str:
    if trial.best:
        return _summary(trial.best)
    return trial.problem or f"misses the limit; {_closest(trial.steps)}"


def _closest(steps: Sequence[LoadStep]) -> str:
    if clean := [step.latency.p99 for step in steps if step.latency and not step.failures]:
        return f"the lowest p99 was {_formatted(min(clean))} ms"
    return f"requests failed: {steps[0].failures[0].first_message}"


def _print_warnings(steps: Sequence[LoadStep]) -> None:
    for step in steps:
        for each in step.failures:
            failed = f"{each.count:,} failed ({each.cause}): {each.first_message}"
            print(f"at {step.load}, {failed}", file=sys.stderr)
        for warning in step.warnings():
            print(f"warning: at {step.load}, {warning}", file=sys.stderr)


def _failure(message: str) -> ServingError:
    return ServingError(Cause.UNKNOWN, message)


class ResultTable:
    """Formats steps in columns of fixed width, so that each row can be printed as it comes."""

    def __init__(self, load: Load, is_text: bool) -> None:
        level = "concurrency" if isinstance(load, Clients) else "offered/s"
        last = _OF_TEXT if is_text else _OF_TENSORS
        self._is_text = is_text
        self._titles = (level, "requests/s", *_LATENCIES, "errors", *last)

    def head(self) -> str:
        return self._line(self._titles)

    def row(self, step: LoadStep) -> str:
        latency, first, server = step.latency, step.first_token, step.server
        times = (latency.p50, latency.p90, latency.p99, latency.max) if latency else (None,) * 4
        last: tuple[float | None, ...]
        if self._is_text:
            tokens = step.tokens / step.seconds or None
            last = (tokens, first.p50, first.p99) if first else (tokens, None, None)
        elif server:
            last = (server.queue_ms, server.compute_ms, server.requests_per_batch)
        else:
            last = (None, None, None)
        figures = map(_formatted, (step.throughput, *times))
        return self._line([f"{step.level:g}", *figures, f"{step.failed:,}", *map(_formatted, last)])

    def _line(self, cells: Sequence[str]) -> str:
        widths = [max(len(title), _NARROWEST) for title in self._titles]
        return aligned([cells], widths, str.rjust)[0]


def _formatted(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 100 else 2}f}"


def _summary(step: LoadStep) -> str:
    p99 = _formatted(step.latency.p99 if step.latency else None)
    return f"{_formatted(step.throughput)} requests/s with p99 {p99} ms, at {step.load}"
