"""Writes a description and a verdict as text and as JSON."""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from npu_serving.tools.inspect.description import (
    UNNAMED,
    Description,
    TensorDescription,
    Weights,
    first_few,
)
from npu_serving.tools.inspect.verdict import Obstacle, TargetVerdict
from npu_serving.tools.table import aligned

_WIDTH = 100
_MOST_CONFIG_LINES = 30
_MOST_NODES = 5
_ANSWERS = {True: "yes", False: "no", None: "unknown"}


_VARYING = re.compile(r"(\d+|key(?![a-z]|_values)|(?<!key_)value(?![a-z]))")
_FEWEST = 4


def as_json(model: Description, verdict: TargetVerdict | None) -> dict[str, Any]:
    details = {name: text for name, text in model.details.items() if text}
    capability = verdict and {**asdict(verdict), "compiles": not verdict.obstacles}
    return {**asdict(model), "path": str(model.path), "details": details, "capability": capability}


def as_text(model: Description, verdict: TargetVerdict | None) -> str:
    sections = {
        str(model.path): _summary(model),
        "Inputs": _tensors(model.inputs),
        "Outputs": _tensors(model.outputs),
        f"Operators ({sum(model.operators.values()):,} nodes)": _operators(model),
        "Starter config.pbtxt": _config(model.config),
    }
    if verdict:
        sections[f"{verdict.target}, by {verdict.source}"] = _verdict(verdict)
    shown = (
        "\n".join([title, *(f"  {line}" for line in lines)])
        for title, lines in sections.items()
        if lines
    )
    return "\n\n".join(shown)


def _summary(model: Description) -> list[str]:
    facts = {
        "format": model.format,
        "opset": ", ".join(f"{domain} {version}" for domain, version in model.opsets.items()),
        **model.details,
        "weights": _weights(model.weights) if model.weights else "",
        "batches": f"{_ANSWERS[model.batching.is_safe]}: {model.batching.reason}",
    }
    return aligned([(name, text) for name, text in facts.items() if text])


def _weights(weights: Weights) -> str:
    text = _size(weights.bytes)
    if weights.parameters:
        # Every graph has a few integers for its shapes, which would only be noise here.
        types = [name for name, size in weights.bytes_by_type.items() if size * 100 > weights.bytes]
        text += f", {weights.parameters:,} values ({', '.join(types)})"
    return text


def _size(size: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"


def _tensors(tensors: list[TensorDescription]) -> list[str]:
    rows = []
    for tensor, count in folded(tensors):
        shape = "any shape" if tensor.axes is None else f"[{', '.join(map(str, tensor.axes))}]"
        remarks = {
            f"{count} tensors": count > 1,
            "with LoD": tensor.has_lod,
            f"{tensor.graph_name} in the graph": tensor.graph_name != tensor.name,
        }
        remark = "; ".join(text for text, holds in remarks.items() if holds)
        rows.append((tensor.name, tensor.dtype, shape, remark))
    return aligned(rows)


def _operators(model: Description) -> list[str]:
    # Joined by a sign that no line breaks at, until the lines are made.
    listed = ", ".join(f"{name}\0{count:,}" for name, count in model.operators.items())
    lines = textwrap.wrap(listed, _WIDTH - 2, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def _config(config: str) -> list[str]:
    lines = config.splitlines()
    if len(lines) > _MOST_CONFIG_LINES:
        return [f"It has {len(lines)} lines; --config prints it."]
    return lines


def _verdict(verdict: TargetVerdict) -> list[str]:
    lines = [line for obstacle in verdict.obstacles for line in _obstacle(obstacle)]
    return [*(lines or ["Nothing stands in the way."]), *(f"Note: {n}" for n in verdict.notes)]


def _obstacle(obstacle: Obstacle) -> list[str]:
    lines = [f"{obstacle.operator or 'The model'} will not compile: {obstacle.reason}"]
    if obstacle.nodes:
        lines.append(f"  nodes: {first_few(obstacle.nodes, _MOST_NODES)}")
    return [*lines, f"  to do: {obstacle.remedy}"]


def folded(tensors: Sequence[TensorDescription]) -> list[tuple[TensorDescription, int]]:
    """Each with the number of tensors that it stands for."""
    groups: dict[object, list[TensorDescription]] = {}
    for tensor in tensors:
        rank = None if tensor.axes is None else len(tensor.axes)
        stem = tuple(_VARYING.split(tensor.name)[::2])
        groups.setdefault((stem, tensor.dtype, rank, tensor.has_lod), []).append(tensor)
    lines: dict[str, tuple[TensorDescription, int]] = {}
    for group in groups.values():
        if one := _as_one(group):
            lines[group[0].name] = (one, len(group))
        else:
            lines |= {tensor.name: (tensor, 1) for tensor in group}
    return [lines[tensor.name] for tensor in tensors if tensor.name in lines]


def _as_one(group: list[TensorDescription]) -> TensorDescription | None:
    columns = zip(*(_VARYING.split(tensor.name) for tensor in group), strict=True)
    choices = [list(dict.fromkeys(column)) for column in columns]
    # With a combination missing, the pattern would name a tensor that does not exist.
    if len(group) < _FEWEST or math.prod(map(len, choices)) != len(group):
        return None
    name = "".join(map(_braced, choices))
    by_position = list(zip(*(tensor.axes or () for tensor in group), strict=True))
    if any(len({size for size in axis if isinstance(size, int)}) > 1 for axis in by_position):
        return None
    axes = tuple(axis[0] if len(set(axis)) == 1 else UNNAMED for axis in by_position)
    return replace(group[0], name=name, graph_name=name, axes=group[0].axes and axes)


def _braced(choices: list[str]) -> str:
    if len(choices) == 1:
        return choices[0]
    numbers = sorted(int(each) for each in choices if each.isdecimal())
    if numbers and set(choices) == {str(numbers[0] + step) for step in range(len(choices))}:
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    return f"{{{','.join(choices)}}}"
