"""Decides whether two forms of a model gave the same tensor, and whether that is evidence."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from npu_serving.core.tensors import Array, Tensors

# Shares of a tensor's largest value: far above rounding, and far below a wrong operator.
TOLERANCE = 1e-3
_HALF_TOLERANCE = 1e-2
_LEAST_SCALE = 1e-2
_MASKED = -9000
"""Attention masks add -10,000 or less. As a scale, that would hide any error."""
_PERTURBATION = 1e-6
_CLEAR_CHANGE = 10
"""In tolerances."""


def disagreement(
    expected: Array, actual: Array, share: float = TOLERANCE, are_boxes: bool = False
) -> str | None:
    """None if they agree. Boxes may come in any order, and each column has a scale of its own."""
    # Releases of Paddle disagree on whether a lone value has an axis.
    if expected.shape != actual.shape and {expected.shape, actual.shape} != {(), (1,)}:
        return f"has shape {list(actual.shape)} in place of {list(expected.shape)}"
    if expected.dtype != actual.dtype:
        return f"has type {actual.dtype} in place of {expected.dtype}"
    are_boxes = are_boxes and expected.ndim == 2
    allowed = _allowed_error(expected, share, are_boxes)
    wrong = _differ(expected, actual, allowed)
    if are_boxes and wrong.any():
        actual = _reordered(actual, expected)
        wrong = _differ(expected, actual, allowed)
    if not wrong.any():
        return None
    if expected.dtype.kind != "f":
        return f"differs in {np.count_nonzero(wrong)} of {expected.size} values"
    return f"is off by {np.abs(np.where(wrong, actual - expected, 0)).max():.3g}"


def varies(results: Sequence[Array]) -> bool:
    """Whether the results of several samples differ clearly. Those that do not prove nothing."""
    for first, second in combinations(results, 2):
        if bool(first.size) != bool(second.size):
            return True
        common = min(first.size, second.size)
        first, second = first.ravel()[:common], second.ravel()[:common]
        changed = _differ(first, second, _CLEAR_CHANGE * _allowed_error(first, TOLERANCE))
        if (changed & np.isfinite(first) & np.isfinite(second)).any():
            return True
    return False


def perturbed(inputs: Tensors) -> Tensors:
    """The inputs with their last digits changed, to see how far rounding can move a result."""
    random, changed = np.random.default_rng(0), dict(inputs)
    for name, values in inputs.items():
        if values.dtype.kind == "f":
            noise = random.uniform(-_PERTURBATION, _PERTURBATION, values.shape)
            changed[name] = np.asarray(values * (1 + noise), values.dtype)
    return changed


def _allowed_error(expected: Array, share: float, by_column: bool = False) -> Array:
    if expected.dtype.kind != "f":
        return np.zeros(())
    sizes = np.abs(np.where(np.isfinite(expected), expected, 0), dtype=np.float64)
    scale = np.where(expected > _MASKED, sizes, 0).max(axis=0 if by_column else None, initial=0)
    share = _HALF_TOLERANCE if expected.dtype == np.float16 else share
    return np.asarray(share * (np.maximum(sizes, scale) + _LEAST_SCALE))


def _differ(expected: Array, actual: Array, allowed: Array) -> Array:
    if expected.dtype.kind != "f":
        return np.asarray(expected != actual)
    return np.asarray(~np.isclose(actual, expected, rtol=0, atol=allowed, equal_nan=True))


def _reordered(rows: Array, like: Array) -> Array:
    """Nearest rows are paired, since sorting would part boxes whose scores all but tie."""
    is_paired, order = np.zeros(len(rows), bool), []
    for row in like.astype(float):
        distances = np.nan_to_num(np.abs(rows - row).max(axis=1, initial=0))
        order.append(np.where(is_paired, np.inf, distances).argmin())
        is_paired[order[-1]] = True
    return rows[order]
