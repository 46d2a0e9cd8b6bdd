"""Folding tensors that differ only by layer, as a KV cache's do, into one line."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from npu_serving.tools.inspect.description import UNNAMED, TensorDescription

_VARYING = re.compile(r"(\d+|key(?![a-z]|_values)|(?<!key_)value(?![a-z]))")
_FEWEST = 4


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
