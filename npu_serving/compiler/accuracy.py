"""Measures how far a model's outputs are from a reference's, and whether that is too far."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npu_serving.core.tensors import Array, Tensors

TOP_K = 5
_BEST_PAIRED = 0.8


class Tolerance(NamedTuple):
    """Holds the largest error, and the least cosine, that one precision allows."""

    relative: float
    cosine: float
    absolute: float
    """An error up to this always passes, as where a detector finds nothing."""


_TOLERANCES = {
    "fp32": Tolerance(1e-3, 0.99999, 1e-6),
    "fp16": Tolerance(0.1, 0.999, 1e-4),
    "bf16": Tolerance(0.2, 0.995, 1e-3),
    "int8": Tolerance(0.5, 0.95, 1e-2),
}


def tolerance_for(precision: str, relative: float | None = None) -> Tolerance:
    """A `relative` that is given decides alone."""
    usual = _TOLERANCES[precision]
    return usual if relative is None else Tolerance(relative, -1, min(usual.absolute, relative))


@dataclass(frozen=True)
class Deviation:
    """Holds how far one output is from the reference, at its worst over the examples."""

    name: str
    absolute: float = 0.0
    relative: float = 0.0
    """As a share of the reference's largest value. For whole numbers, the share that differ."""
    cosine: float = 1.0
    top_k: float | None = None
    """Along the last axis, the share of the reference's 5 highest that are still so."""
    nan: int = 0
    inf: int = 0
    """These two count only positions where the reference has a number."""
    mismatch: str | None = None
    """Why the values cannot be compared."""

    def objection(self, tolerance: Tolerance) -> str | None:
        if self.mismatch:
            return self.mismatch
        if self.nan or self.inf:
            return f"has {self.nan} NaN and {self.inf} Inf"
        is_near = self.relative <= tolerance.relative and self.cosine >= tolerance.cosine
        if is_near or self.absolute <= tolerance.absolute:
            return None
        return f"is off by {self.absolute:.3g} ({self.relative:.2%}), at cosine {self.cosine:.5f}"

    def cells(self) -> list[str]:
        """The absolute and relative errors, the cosine and the top 5, for a table."""
        if self.mismatch or self.nan or self.inf:
            return ["-"] * 4  # Those of the finite values alone could look perfect.
        top = "-" if self.top_k is None else f"{self.top_k:.0%}"
        return [f"{self.absolute:.3g}", f"{self.relative:.3g}", f"{self.cosine:.6f}", top]


def objection(deviations: Sequence[Deviation], tolerance: Tolerance) -> str | None:
    found = ((each.name, each.objection(tolerance)) for each in deviations)
    return next((f"output {name!r} {why}" for name, why in found if why), None)


def measure(
    expected: Sequence[Tensors], actual: Sequence[Tensors], are_boxes: bool = False
) -> list[Deviation]:
    """`are_boxes` is for a detector, whose rows come in any order, and some at a threshold."""
    return [
        deviation(name, [e[name] for e in expected], [a.get(name) for a in actual], are_boxes)
        for name in expected[0]
        if not name.endswith(".lod")
    ]


def deviation(
    name: str,
    expected: Sequence[Array],
    actual: Sequence[Array | None],
    are_boxes: bool = False,
    ranks: bool = True,
) -> Deviation:
    pairs = []
    for wanted, got in zip(expected, actual, strict=True):
        if got is None:
            return Deviation(name, mismatch="is missing")
        if are_boxes and wanted.ndim == got.ndim == 2 and wanted.shape[1] == got.shape[1]:
            wanted, got = paired(wanted, got)
        # Releases of Paddle disagree on whether a lone value has an axis.
        if wanted.shape != got.shape and not wanted.size == got.size == 1:
            return Deviation(name, mismatch=f"is {list(got.shape)}, not {list(wanted.shape)}")
        pairs.append((wanted, got.reshape(wanted.shape)))
    if pairs[0][0].dtype.kind == "f":
        return _of_numbers(name, pairs, ranks)
    if are_boxes:  # It counts or numbers the boxes, which have been compared.
        return Deviation(name)
    wrong = sum(int(np.count_nonzero(wanted != got)) for wanted, got in pairs)
    return Deviation(name, float(wrong), wrong / max(sum(wanted.size for wanted, _ in pairs), 1))


def _of_numbers(name: str, pairs: Sequence[tuple[Array, Array]], ranks: bool) -> Deviation:
    absolute, scale, cosines, kept, nan, inf = 0.0, 0.0, [], [], 0, 0
    for wanted, got in pairs:
        is_known = np.isfinite(wanted)
        nan += int(np.count_nonzero(is_known & np.isnan(got)))
        inf += int(np.count_nonzero(is_known & np.isinf(got)))
        both = is_known & np.isfinite(got)
        first, second = (each[both].astype(np.float64) for each in (wanted, got))
        absolute = max(absolute, float(np.abs(first - second).max(initial=0)))
        scale = max(scale, float(np.abs(first).max(initial=0)))
        cosines.append((first @ second, first @ first, second @ second))
        if ranks and wanted.ndim and wanted.shape[-1] > TOP_K and wanted.size:
            kept.append(_top_kept(wanted, got))
    across, own, other = np.sum(cosines, axis=0)
    cosine = across / np.sqrt(own) / np.sqrt(other) if own and other else float(own == other)
    relative = absolute / scale if scale else float(absolute > 0)
    top_k = float(np.mean(kept)) if kept else None
    return Deviation(name, absolute, relative, min(float(cosine), 1.0), top_k, nan, inf)


def _top_kept(wanted: Array, got: Array) -> float:
    positions = np.argpartition(wanted, -TOP_K)[..., -TOP_K:]
    least = np.partition(got, -TOP_K)[..., -TOP_K, None]
    return float((np.take_along_axis(got, positions, -1) >= least).mean())


def paired(wanted: Array, got: Array) -> tuple[Array, Array]:
    """Most of the reference's rows, each with its nearest, unless the counts are far apart."""
    fewer, more = sorted([len(wanted), len(got)])
    if fewer < more * _BEST_PAIRED - 2 or not np.isfinite(got).all():
        return wanted, got
    if not fewer:
        return wanted[:0], got[:0]
    nearest = got[[np.abs(got - row).max(axis=1).argmin() for row in wanted.astype(float)]]
    best = np.abs(nearest - wanted).max(axis=1).argsort()[: max(int(fewer * _BEST_PAIRED), 1)]
    return wanted[best], nearest[best]
