"""Plots throughput and latency against load, as one SVG with no script, font or link."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from npu_serving.tools.bench.load import Clients
from npu_serving.tools.bench.results import LoadStep

_WIDTH, _HEIGHT = 980, 440
_LEFTS, _TOP, _PANEL_WIDTH, _PANEL_HEIGHT = (70, 560), 80, 390, 270
_BLUE, _GREEN, _ORANGE, _GREY, _RED = "#0072b2", "#009e73", "#e69f00", "#b8b8b8", "#c1272d"
_DARK = "#444444"
_LONGEST_TITLE = 100
_MOST_LABELS = 10


@dataclass(frozen=True)
class _Curve:
    label: str
    colour: str
    points: Sequence[tuple[LoadStep, float]]


@dataclass(frozen=True)
class _Axis:
    ticks: Sequence[float]
    is_log: bool

    def share(self, value: float) -> float:
        """How far along it is, from 0 to 1."""
        scale: Callable[[float], float] = math.log if self.is_log else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return (scale(value) - low) / (high - low) if high > low else 0.5


def plot_sweep(title: str, steps: Sequence[LoadStep], p99_ms: float | None) -> str:
    marks = {"p50": _BLUE, "p90": _GREEN, "p99": _ORANGE}
    latencies = [_Curve(mark, colour, _latencies(steps, mark)) for mark, colour in marks.items()]
    rates = [_Curve("", _DARK, _rates(steps))]
    return _page(title, rates, "Latency, ms", latencies, p99_ms)


def plot_trials(
    title: str, sweeps: Mapping[str, Sequence[LoadStep]], best: str, p99_ms: float
) -> str:
    """The first of `sweeps` is the model as it was."""
    first = next(iter(sweeps))
    styles = {name: ("others", _GREY) for name in sweeps if name not in (first, best)}
    styles |= {first: (first, _ORANGE)} | ({best: (f"best: {best}", _BLUE)} if best else {})
    rates = [_Curve(*style, _rates(sweeps[name])) for name, style in styles.items()]
    p99s = [_Curve(*style, _latencies(sweeps[name], "p99")) for name, style in styles.items()]
    return _page(title, rates, "p99 latency, ms", p99s, p99_ms)


def _rates(steps: Sequence[LoadStep]) -> list[tuple[LoadStep, float]]:
    return [(step, step.throughput) for step in steps]


def _latencies(steps: Sequence[LoadStep], mark: str) -> list[tuple[LoadStep, float]]:
    return [(step, getattr(step.latency, mark)) for step in steps if step.latency]


def _page(
    title: str, rates: list[_Curve], heading: str, latencies: list[_Curve], limit: float | None
) -> str:
    steps = [step for curve in rates for step, _ in curve.points]
    is_clients = isinstance(steps[0].load, Clients)
    across = _Axis(sorted({step.level for step in steps}), is_log=is_clients)
    caption = "Concurrency" if is_clients else "Requests offered a second"
    times = [value for curve in latencies for _, value in curve.points] + ([limit] if limit else [])
    rate_axis, time_axis = _from_zero(max(step.throughput for step in steps)), _log(times or [1])
    keys = {curve.label: curve.colour for curve in reversed(latencies)}
    if any(step.failures for step in steps):
        keys["some requests failed"] = _RED
    title = title if len(title) <= _LONGEST_TITLE else title[: _LONGEST_TITLE - 3] + "..."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="12" fill="#222">',
        f"<title>{_safe(title)}</title>",
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        _text(_LEFTS[0], 30, title, 'font-size="16" font-weight="bold"'),
        *_panel(_LEFTS[0], "Requests answered a second", caption, across, rate_axis, rates),
        *_panel(_LEFTS[1], heading, caption, across, time_axis, latencies),
        *(_limit(time_axis, limit) if limit else ()),
        *_legend(keys),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _panel(
    left: int, heading: str, caption: str, across: _Axis, up: _Axis, curves: list[_Curve]
) -> Iterator[str]:
    def x_of(level: float) -> float:
        return left + 12 + across.share(level) * (_PANEL_WIDTH - 24)

    bottom = _TOP + _PANEL_HEIGHT
    yield _text(left, _TOP - 16, heading, 'font-size="13" font-weight="bold"')
    yield _text(left + _PANEL_WIDTH / 2, bottom + 38, caption, 'text-anchor="middle"')
    for tick in up.ticks:
        yield f'<path d="M{left} {_y(up, tick):.1f}h{_PANEL_WIDTH}" stroke="#e3e3e3"/>'
        yield _text(left - 8, _y(up, tick) + 4, f"{tick:,.10g}", 'text-anchor="end"')
    last_label = -math.inf
    for tick in across.ticks:
        if x_of(tick) - last_label >= _PANEL_WIDTH / _MOST_LABELS:
            last_label = x_of(tick)
            yield _text(last_label, bottom + 18, f"{tick:,.10g}", 'text-anchor="middle"')
    for curve in curves:
        places = [(x_of(step.level), _y(up, value)) for step, value in curve.points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        yield f'<polyline points="{path}" fill="none" stroke="{curve.colour}" stroke-width="2"/>'
        for (x, y), (step, value) in zip(places, curve.points, strict=True):
            yield (
                f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" '
                f'fill="{_RED if step.failures else curve.colour}">'
                f"<title>{value:,.2f} at {step.load}</title></circle>"
            )


def _limit(up: _Axis, limit: float) -> Iterator[str]:
    y = _y(up, limit)
    yield f'<path d="M{_LEFTS[1]} {y:.1f}h{_PANEL_WIDTH}" stroke="#222" stroke-dasharray="5 4"/>'
    yield _text(_LEFTS[1] + 4, y - 5, f"p99 limit, {limit:g} ms")


def _legend(keys: Mapping[str, str]) -> Iterator[str]:
    """It ends under the latencies, whose curves it names."""
    widths = {label: 40 + 7 * len(label) for label in keys}
    x = min(_LEFTS[1], _WIDTH - sum(widths.values()))
    for label, colour in keys.items():
        yield f'<circle cx="{x + 5}" cy="{_HEIGHT - 24}" r="5" fill="{colour}"/>'
        yield _text(x + 16, _HEIGHT - 20, label)
        x += widths[label]


def _from_zero(highest: float) -> _Axis:
    rough = (highest or 1) / 6
    gap = next(each for each in _round_numbers(rough, rough) if each >= rough)
    return _Axis([gap * index for index in range(math.ceil((highest or 1) / gap) + 1)], False)


def _log(values: Sequence[float]) -> _Axis:
    low, high = min(values), max(values)
    numbers = _round_numbers(low, high)
    start = max(each for each in numbers if each <= low)
    end = min(each for each in numbers if each > high)
    return _Axis([each for each in numbers if start <= each <= end], True)


def _round_numbers(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)) - 1, math.floor(math.log10(high)) + 2)
    return [digit * 10.0**power for power in powers for digit in (1, 2, 5)]


def _y(up: _Axis, value: float) -> float:
    return _TOP + _PANEL_HEIGHT * (1 - up.share(value))


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{_safe(words)}</text>'


def _safe(words: str) -> str:
    """XML has no way to write most control characters."""
    return escape("".join(each if each.isprintable() else "?" for each in words))
