"""Checks a caller's tensor against the model's, so that no bad input reaches an engine."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations, pairwise

from npu_serving.core.errors import invalid, quoted
from npu_serving.core.spec import TensorSpec
from npu_serving.core.tensors import OPEN, Array, Shape, lod_levels

MAX_RANK = 16


def fitted_shape(spec: TensorSpec, shape: Shape) -> Shape:
    """`shape` in the graph's own rank.

    Paddle's engines overlook extra axes of size 1, and its clients rely on that:
    `[1, 1, 13]` and `[13]` both mean one row of `[N, 13]`.
    """
    if len(shape) > MAX_RANK:
        raise invalid(f"input {spec.public_name!r} has {len(shape)} axes; the limit is {MAX_RANK}")
    if 0 in shape:
        raise invalid(
            f"input {spec.public_name!r} is empty: {_expected(spec)}, but got {list(shape)}"
        )
    if spec.shape is None:
        return shape
    fitted = _fit(spec.shape, shape, spec.has_lod)
    if fitted is None:
        raise invalid(f"input {spec.public_name!r}: {_expected(spec)}, but got {list(shape)}")
    return fitted


def _expected(spec: TensorSpec) -> str:
    return "expected values" if spec.shape is None else f"expected shape {list(spec.shape)}"


@lru_cache(maxsize=1024)
def _fit(wanted: Shape, shape: Shape, has_lod: bool) -> Shape | None:
    for candidate in _readings(shape, len(wanted), has_lod):
        if all(want in (OPEN, size) for want, size in zip(wanted, candidate, strict=True)):
            return candidate
    return None


def _readings(shape: Shape, rank: int, has_lod: bool) -> Iterator[Shape]:
    extra = len(shape) - rank
    if extra > 0:
        ones = [axis for axis, size in enumerate(shape) if size == 1]
        for dropped in combinations(ones, extra):
            yield tuple(size for axis, size in enumerate(shape) if axis not in dropped)
    elif extra == 0:
        yield shape
    else:
        padding = (1,) * -extra
        yield from (padding + shape, shape + padding)[:: -1 if has_lod else 1]
    if has_lod and len(shape) > 1 and shape[0] == 1:
        # Stock clients put a batch axis of 1 before a sequence too.
        yield from _readings(shape[1:], rank, has_lod)


def check_lod(spec: TensorSpec, offsets: Array, rows: int) -> None:
    """Offsets that fall or overrun would crash the engine."""
    levels = lod_levels(offsets)
    ends = [len(inner) - 1 for inner in levels[1:]] + [rows]
    for level, end in zip(levels, ends, strict=True):
        rises = all(low <= high for low, high in pairwise(level))
        if len(level) < 2 or level[0] != 0 or level[-1] != end or not rises:
            raise invalid(
                f"input {spec.public_name!r}: expected lod offsets that rise from 0 to its "
                f"{rows} rows, but got {quoted(offsets[:40].tolist())}"
            )
