"""Lays out rows of text in columns."""

from collections.abc import Callable, Sequence
from itertools import zip_longest


def aligned(
    rows: Sequence[Sequence[str]],
    least_widths: Sequence[int] = (),
    justify: Callable[[str, int], str] = str.ljust,
) -> list[str]:
    """Returns a line for each row. A column is as wide as its widest cell, or its least width."""
    widest = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths = list(map(max, zip_longest(widest, least_widths, fillvalue=0)))
    return ["  ".join(map(justify, row, widths)).rstrip() for row in rows]
