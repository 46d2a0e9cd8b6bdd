"""Writes a comparison's result as text and as JSON."""

from dataclasses import asdict
from typing import Any

from npu_serving.compiler.accuracy import Deviation
from npu_serving.tools.compare.comparison import ComparisonResult
from npu_serving.tools.compare.layers import Layer, first_to_diverge
from npu_serving.tools.table import aligned

HEADINGS = ("output", "max abs", "max rel", "cosine", "top-5", "NaN", "Inf", "verdict")
_MOST_ROWS = 12


def as_document(findings: ComparisonResult) -> dict[str, Any]:
    document = {
        "model": findings.model,
        "reference": findings.reference,
        "candidate": findings.candidate,
        "examples": len(findings.examples),
        "tolerance": findings.tolerance._asdict(),
        "passed": not findings.objection,
        "outputs": [
            {**asdict(each), "passed": not each.objection(findings.tolerance)}
            for each in findings.deviations
        ],
    }
    if findings.layers:
        first = first_to_diverge(findings.layers)
        document["first_to_diverge"] = first and _layer(first)
        document["layers"] = list(map(_layer, findings.layers))
    if fix := findings.fix:
        document["fix"] = {"keep_fp32": fix.nodes, "after": fix.after and as_document(fix.after)}
    return document


def _layer(layer: Layer) -> dict[str, Any]:
    node = {"node": layer.node.name, "operator": layer.node.operator}
    return node | asdict(layer.deviation) | {"largest": layer.largest, "objection": layer.objection}


def cells(each: Deviation, findings: ComparisonResult) -> list[str]:
    verdict = each.mismatch or ("OFF" if each.objection(findings.tolerance) else "ok")
    lost = ["-", "-"] if each.mismatch else [str(each.nan), str(each.inf)]
    return [each.name, *each.cells(), *lost, verdict]


def verdict(findings: ComparisonResult) -> str:
    tolerance = findings.tolerance
    cosine = f", cosine {tolerance.cosine}" if tolerance.cosine > 0 else ""
    limits = f"the tolerance (relative {tolerance.relative:g}{cosine})"
    return f"FAILED {limits}: {findings.objection}" if findings.objection else f"Within {limits}."


def about_layers(layers: list[Layer]) -> str:
    if not (first := first_to_diverge(layers)):
        worst = max(layers, key=lambda layer: layer.deviation.relative)
        return (
            f"None of {len(layers)} nodes diverges. The largest error is "
            f"{worst.deviation.relative:.3g}, at {worst.node.name} ({worst.node.operator})."
        )
    overflows = first.largest > 65504
    why = f" Its values reach {first.largest:.3g}, and fp16 ends at 65504." if overflows else ""
    return (
        f"The first node to diverge is {first.node.name} ({first.node.operator}), "
        f"{layers.index(first) + 1} of {len(layers)}: its result {first.objection}.{why}"
    )


def about_fix(findings: ComparisonResult) -> str:
    assert findings.fix
    nodes, after = findings.fix.nodes, findings.fix.after
    if not (nodes and after):
        return "No small set of nodes cures it, so the whole model needs fp32."
    worst = max(each.relative for each in after.deviations)
    kept = "this node" if len(nodes) == 1 else f"these {len(nodes)} nodes"
    return f"With {kept} in fp32 the error is {worst:.3g}: {', '.join(nodes)}."


def in_words(findings: ComparisonResult) -> str:
    # A decoder has two outputs for each layer.
    shown = sorted(findings.deviations, key=lambda each: not each.objection(findings.tolerance))
    rows = [list(HEADINGS), *(cells(each, findings) for each in shown[:_MOST_ROWS])]
    lines = [
        f"reference: {findings.reference}",
        f"candidate: {findings.candidate}",
        f"examples:  {len(findings.examples)}",
        "",
        *aligned(rows),
        *[f"and {len(shown) - _MOST_ROWS} more; --json lists all"] * (len(shown) > _MOST_ROWS),
        "",
        verdict(findings),
    ]
    if findings.layers:
        lines.append(about_layers(findings.layers))
    if findings.fix:
        lines.append(about_fix(findings))
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
