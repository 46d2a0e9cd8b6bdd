"""Defines the symbolic sizes, tensors and nodes with which the proofs describe a graph."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import count
from operator import mul
from typing import Any

from onnx import NodeProto

from npu_serving.compiler.onnx_nodes import attributes_of, operator_of
from npu_serving.core.tensors import Array

_numbers = count()


@dataclass(frozen=True)
class Size:
    """Is the size of an axis: `factor` times each of the `symbols`, which a request gives."""

    factor: int = 1
    symbols: tuple[str, ...] = ()
    hidden: frozenset[str] = frozenset()
    """Symbols that it depends on in some other way than by a product, such as a sum."""

    @classmethod
    def unknown(cls, *sources: "Size") -> "Size":
        """A new symbol, for a size that depends on `sources` in a way that is not followed."""
        hidden = frozenset(name for each in sources for name in (*each.symbols, *each.hidden))
        return cls(1, (f"?{next(_numbers)}",), hidden)

    @property
    def number(self) -> int | None:
        return None if self.symbols else self.factor

    def depends_on(self, symbol: str) -> bool:
        return symbol in self.symbols or symbol in self.hidden

    def __mul__(self, other: "Size") -> "Size":
        symbols = tuple(sorted(self.symbols + other.symbols))
        return Size(self.factor * other.factor, symbols, self.hidden | other.hidden)

    def divided_by(self, other: "Size") -> "Size | None":
        """None unless the result is whole for every request."""
        mine, theirs = Counter(self.symbols), Counter(other.symbols)
        if not other.factor or self.factor % other.factor or theirs - mine:
            return None
        left = tuple(sorted((mine - theirs).elements()))
        is_plain = not any(name.startswith("?") for name in left)
        return Size(self.factor // other.factor, left, frozenset() if is_plain else self.hidden)


ONE = Size()
Sizes = tuple[Size, ...]


def as_size(value: "Size | int") -> Size:
    return value if isinstance(value, Size) else Size(int(value))


def product(sizes: Iterable[Size]) -> Size:
    return reduce(mul, sizes, ONE)


@dataclass(frozen=True)
class Term:
    """A Range from 0 up to `limit`, times `stride`."""

    limit: Size
    stride: Size


@dataclass
class TracedTensor:
    """Holds what the proofs know of one tensor, for a request of any size."""

    kind: int = 0
    """Its element type, or 0."""
    shape: Sizes | None = None
    is_data: bool = False
    """Whether its values depend on those of a request."""
    value: Array | None = None
    """For a small constant, or a shape. An element of a shape may be a Size."""
    uniform: Array | None = None
    """The one value that every element has."""
    indices: tuple[tuple[Term, ...], ...] = ()
    """If it counts along its own axes: a sum of terms, or one for each column of its last axis."""
    other_columns: tuple[str, ...] = ()
    """The tensors that fill the positions of its last axis that have no terms."""

    @property
    def rank(self) -> int:
        return len(self.shape or ())

    @property
    def numbers(self) -> list[Any] | None:
        """Its values, if they are the same for every request."""
        if self.value is None or any(isinstance(each, Size) for each in self.value.flat):
            return None
        return list(self.value.ravel().tolist())

    def set_value(self, value: Array) -> None:
        self.value = value
        if len(set(self.numbers or ())) == 1:
            self.uniform = value.ravel()[:1].reshape(())


@dataclass
class TracedNode:
    """Holds a node with its tensors. An input that the node leaves out is None."""

    node: NodeProto
    opset: int
    inputs: list[TracedTensor | None]
    outputs: list[TracedTensor]

    def __post_init__(self) -> None:
        self.kind, self.settings = operator_of(self.node), attributes_of(self.node)

    def __str__(self) -> str:
        name = repr(self.node.name) if self.node.name else f"that gives {self.node.output[0]!r}"
        return f"its {self.kind} node {name}"

    def input(self, index: int) -> TracedTensor:
        """An empty one if the node leaves it out."""
        return (self.inputs[index] if index < len(self.inputs) else None) or TracedTensor()

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def listed(self, attribute: str, index: int) -> list[Any] | None:
        """A setting that is an attribute in older opsets, and an input in newer. [] if absent."""
        if not self.has(index):
            return list(self.settings.get(attribute, []))
        value = self.input(index).value
        return None if value is None else list(value.ravel().tolist())

    def axis(self, usual: int) -> int:
        return int(self.settings.get("axis", usual)) % max(self.input(0).rank, 1)
