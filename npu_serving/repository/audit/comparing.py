"""Whether two answers to one request really disagree, beyond rounding and the order of boxes."""

from dataclasses import dataclass

import numpy as np

from npu_serving.convert.accuracy import paired
from npu_serving.core.tensors import Array, Tensors

_LIMITS = {"fp32": (0.01, 1e-4), "fp16": (0.1, 1e-3), "bf16": (0.2, 1e-2), "int8": (0.5, 1e-2)}
"""The length of the error as a share of the answer's, and the largest error that always passes."""
_NOISE = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 1e-2, "int8": 3e-2}
_PAIRS_OF_NUDGES = 2


@dataclass(frozen=True)
class Difference:
    output: str
    may_be_a_tie: bool
    """Only whole numbers or shapes differ, as when rounding decides between two equal scores."""


@dataclass(frozen=True)
class Comparer:
    are_boxes: bool
    tolerance: float | None
    """The user's own, for a device that rounds."""

    def difference(self, expected: Tensors, actual: Tensors, precision: str) -> Difference | None:
        """Over the outputs that `actual` has."""
        share, floor = _LIMITS[precision]
        if self.tolerance is not None and precision != "fp32":
            share = max(share, self.tolerance)
        found = []
        for name in (name for name in actual if name in expected and not name.endswith(".lod")):
            wanted, got = expected[name], actual[name]
            if self.are_boxes and wanted.dtype.kind != "f":
                continue  # It counts or numbers the boxes, which are compared.
            if self.are_boxes and wanted.ndim == got.ndim == 2 and wanted.shape[1] == got.shape[1]:
                wanted, got = paired(wanted, got)
            if wanted.shape != got.shape and not wanted.size == got.size == 1:
                found.append(Difference(name, may_be_a_tie=True))
            elif wanted.dtype.kind != "f":
                if not _are_as_good(wanted.ravel(), got.ravel(), expected, share):
                    found.append(Difference(name, may_be_a_tie=True))
            elif _is_far(wanted.ravel(), got.ravel(), share, floor):
                found.append(Difference(name, may_be_a_tie=self.are_boxes))
        return min(found, key=lambda each: each.may_be_a_tie, default=None)


def nudged(inputs: Tensors, precision: str) -> list[Tensors]:
    """Copies with a little noise, in opposite pairs. Whole numbers may be ids, and so stay."""
    random, size = np.random.default_rng(0), _NOISE[precision]
    rounded = {n: a for n, a in inputs.items() if a.dtype.kind == "f" and np.any(a != np.round(a))}
    copies: list[Tensors] = []
    for _ in range(_PAIRS_OF_NUDGES if rounded else 0):
        noise = {
            n: (a * random.normal(0, size, a.shape)).astype(a.dtype) for n, a in rounded.items()
        }
        copies += [
            {**inputs, **{n: inputs[n] + sign * noise[n] for n in noise}} for sign in (1, -1)
        ]
    return copies


def _are_as_good(wanted: Array, got: Array, expected: Tensors, share: float) -> bool:
    """Whether the labels are equal, or differ only where an output scores both nearly alike."""
    if not len(places := np.flatnonzero(wanted != got)):
        return True
    if wanted.dtype.kind not in "iu":
        return False
    labels = np.stack([wanted[places], got[places]])
    for scores in (each for each in expected.values() if each.dtype.kind == "f" and each.ndim):
        table = scores.reshape(-1, scores.shape[-1]) if scores.size else np.empty((1, 0))
        if len(wanted) % len(table) == 0 and labels.min() >= 0 and labels.max() < table.shape[1]:
            rows = places // (len(wanted) // len(table))
            first, second = table[rows, labels]
            if np.all(np.abs(first - second) <= share * np.abs(table[rows]).max(axis=1)):
                return True
    return False


def _is_far(expected: Array, actual: Array, share: float, floor: float) -> bool:
    known = np.isfinite(expected)
    wanted = expected[known].astype(np.float64)
    error = np.abs(actual[known] - wanted)
    if error.max(initial=0) <= floor:
        return False
    return not np.square(error).sum() <= share**2 * np.square(wanted).sum()
