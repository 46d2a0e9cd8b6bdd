"""The size of an axis, as a product of a number and of sizes that only a request gives."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

_numbers = count()


@dataclass(frozen=True)
class Size:
    """`factor` times each of the `symbols`."""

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
    result = ONE
    for size in sizes:
        result *= size
    return result
