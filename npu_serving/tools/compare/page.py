"""Writes a comparison's result as one HTML page, with no scripts and nothing to fetch."""

import math
from html import escape

from npu_serving.tools.compare import report
from npu_serving.tools.compare.comparison import ComparisonResult
from npu_serving.tools.compare.layers import Layer, first_to_diverge

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 900, 320, 70, 16, 44
_LEAST, _MOST = -8, 1
"""Powers of ten. NaN and Inf are drawn at the top."""
_META = '<meta charset=utf-8><meta name=viewport content="width=device-width">'
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 940px; margin: 2em auto; color: #1c2430;
  padding: 0 1em; overflow-wrap: anywhere }
table { border-collapse: collapse; margin: 1em 0 }
th, td { padding: 3px 14px 3px 0; text-align: left; border-bottom: 1px solid #dde2e8 }
svg { width: 100% } text { font-size: 12px; fill: #55606e }
.grid { stroke: #e6eaef } .limit { stroke: #b3261e; stroke-dasharray: 5 4 }
polyline { fill: none; stroke: #2563eb; stroke-opacity: .45 } circle { fill: #2563eb }
.off { fill: #b3261e; color: #b3261e } .fine { color: #146c2e }
"""


def page(findings: ComparisonResult) -> str:
    sides = [["Reference", findings.reference], ["Candidate", findings.candidate]]
    outputs = [report.cells(each, findings) for each in findings.deviations]
    parts = [
        f"<h1>{escape(findings.model)}</h1>",
        f"<p class={'off' if findings.objection else 'fine'}>{escape(report.verdict(findings))}",
        _table([], [*sides, ["Examples", str(len(findings.examples))]]),
        _table(list(report.HEADINGS), outputs),
    ]
    if findings.fix:
        parts.append(f"<p>{escape(report.about_fix(findings))}")
    if layers := findings.layers:
        parts += [
            f"<h2>Along the graph</h2><p>{escape(report.about_layers(layers))}",
            _plot(layers, findings.tolerance.relative),
            f"<details><summary>All {len(layers)} nodes</summary>",
            _table(["node", "operator", "largest value", "error"], list(map(_facts, layers))),
            "</details>",
        ]
    head = f"{_META}<title>{escape(findings.model)}</title><style>{_STYLE}</style>"
    return f"<!doctype html><html lang=en>{head}\n" + "\n".join(parts) + "\n</html>\n"


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [("th", headings)] * bool(headings) + [("td", row) for row in rows]
    cells = ("<tr>" + "".join(f"<{tag}>{escape(cell)}" for cell in row) for tag, row in lines)
    return f"<table>{''.join(cells)}</table>"


def _facts(layer: Layer) -> list[str]:
    error = layer.objection or f"{layer.deviation.relative:.3g}"
    return [layer.node.name, layer.node.operator, f"{layer.largest:.3g}", error]


def _height(error: float) -> float:
    power = min(max(math.log10(error) if error else _LEAST, _LEAST), _MOST)
    return round(_TOP + (_MOST - power) / (_MOST - _LEAST) * (_HEIGHT - _TOP - _BOTTOM), 1)


def _plot(layers: list[Layer], limit: float) -> str:
    def across(y: float, kind: str) -> str:
        return f'<line class="{kind}" x1="{_LEFT}" x2="{_WIDTH}" y1="{y}" y2="{y}"/>'

    def text(x: float, y: float, anchor: str, words: object) -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(str(words))}</text>'

    step, first = (_WIDTH - _LEFT) / (len(layers) + 1), first_to_diverge(layers)
    shapes, points = [], []
    for power in range(_LEAST, _MOST + 1):
        y, name = _height(10.0**power), "NaN, Inf" if power == _MOST else f"1e{power}"
        shapes += [across(y, "grid"), text(_LEFT - 8, y + 4, "end", name)]
    y = _height(limit)
    shapes += [across(y, "limit"), text(_LEFT + 4, y - 5, "start", "tolerance")]
    for number, layer in enumerate(layers, start=1):
        found = layer.deviation
        is_lost = found.nan or found.inf or found.mismatch
        x = round(_LEFT + number * step, 1)
        y = _height(math.inf if is_lost else min(found.relative, 3))
        size = 6 if layer is first else 2 if len(layers) > 80 else 3.5
        kind, tip = "off" * bool(layer.objection), escape(" | ".join(_facts(layer)))
        shapes.append(
            f'<circle class="{kind}" cx="{x}" cy="{y}" r="{size}"><title>{tip}</title></circle>'
        )
        if (number - 1) % -(-len(layers) // 10) == 0:
            shapes.append(text(x, _HEIGHT - _BOTTOM + 18, "middle", number))
        points.append(f"{x},{y}")
    caption = "each node in turn; its error, as a share of its largest value"
    shapes.append(text((_LEFT + _WIDTH) / 2, _HEIGHT - 6, "middle", caption))
    line = f'<polyline points="{" ".join(points)}"/>'
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{caption}">'
    return f"{opening}{line}{''.join(shapes)}</svg>"
