"""Steps as text. Columns have fixed widths, so that each row can be printed as it comes."""

from collections.abc import Iterator, Sequence

from npu_serving.tools.bench.load import Clients, Load
from npu_serving.tools.bench.results import LoadStep
from npu_serving.tools.table import aligned

_LATENCIES = ("p50 ms", "p90 ms", "p99 ms", "max ms")
_OF_TENSORS = ("queue ms", "compute ms", "batch")
_OF_TEXT = ("tokens/s", "first p50", "first p99")
_NARROWEST = 8


class ResultTable:
    def __init__(self, load: Load, is_text: bool = False) -> None:
        level = "concurrency" if isinstance(load, Clients) else "offered/s"
        last = _OF_TEXT if is_text else _OF_TENSORS
        self._is_text = is_text
        self._titles = (level, "requests/s", *_LATENCIES, "errors", *last)

    def head(self) -> str:
        return self._line(self._titles)

    def row(self, step: LoadStep) -> str:
        spread, first, server = step.latency, step.first_token, step.server
        times = (spread.p50, spread.p90, spread.p99, spread.max) if spread else (None,) * 4
        last: tuple[float | None, ...]
        if self._is_text:
            tokens = step.tokens / step.seconds or None
            last = (tokens, first.p50, first.p99) if first else (tokens, None, None)
        elif server:
            last = (server.queue_ms, server.compute_ms, server.requests_per_batch)
        else:
            last = (None, None, None)
        figures = map(figure, (step.throughput, *times))
        return self._line([f"{step.level:g}", *figures, f"{step.failed:,}", *map(figure, last)])

    def _line(self, cells: Sequence[str]) -> str:
        widths = [max(len(title), _NARROWEST) for title in self._titles]
        return aligned([cells], widths, str.rjust)[0]


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 100 else 2}f}"


def verdict(step: LoadStep) -> str:
    p99 = figure(step.latency.p99 if step.latency else None)
    return f"{figure(step.throughput)} requests/s with p99 {p99} ms, at {step.load}"


def notes(steps: Sequence[LoadStep]) -> Iterator[str]:
    for step in steps:
        for each in step.failures:
            yield f"at {step.load}, {each.count:,} failed ({each.cause}): {each.first_message}"
        for warning in step.warnings():
            yield f"warning: at {step.load}, {warning}"
