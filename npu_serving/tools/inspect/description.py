"""Holds what is known of a model, whatever its form."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from npu_serving.core.spec import TensorSpec
from npu_serving.core.tensors import OPEN, STRING, Shape

UNNAMED = "?"
Axes = tuple[int | str, ...]


@dataclass(frozen=True)
class TensorDescription:
    name: str
    """As clients know it."""
    dtype: str
    axes: Axes | None
    """An open axis is its name. None if even the rank is unknown."""
    graph_name: str
    has_lod: bool = False

    @classmethod
    def of(cls, spec: TensorSpec, axis_names: Mapping[int, str]) -> "TensorDescription":
        axes = tuple(
            axis_names.get(index, UNNAMED) if size == OPEN else size
            for index, size in enumerate(spec.shape or ())
        )
        dtype = "string" if spec.dtype == STRING else spec.dtype.name
        known = None if spec.shape is None else axes
        return cls(spec.public_name, dtype, known, spec.name, spec.has_lod)


@dataclass(frozen=True)
class Weights:
    bytes: int
    parameters: int | None = None
    bytes_by_type: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, tensors: Iterable[tuple[str, Shape, int]]) -> "Weights":
        """From the type, shape and bytes of each."""
        by_type, parameters = Counter[str](), 0
        for type_name, shape, size in tensors:
            by_type[type_name] += size
            parameters += math.prod(shape)
        return cls(by_type.total(), parameters, dict(by_type.most_common()))


@dataclass(frozen=True)
class Batching:
    is_safe: bool | None
    """None where the files cannot tell."""
    reason: str


@dataclass(frozen=True)
class Description:
    path: Path
    format: str
    opsets: Mapping[str, int]
    """By domain."""
    inputs: list[TensorDescription]
    outputs: list[TensorDescription]
    operators: Mapping[str, int]
    weights: Weights | None
    batching: Batching
    config: str
    details: Mapping[str, str] = field(default_factory=dict)
    """What only this form has."""


def counted(operators: Iterable[str]) -> dict[str, int]:
    """The commonest first."""
    return dict(sorted(Counter(operators).items(), key=lambda pair: (-pair[1], pair[0])))


def first_few(names: list[str], most: int = 4) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
