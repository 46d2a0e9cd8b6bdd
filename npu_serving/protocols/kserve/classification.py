"""An output as its highest classes, each `value:index` or `value:index:label`."""

from collections.abc import Sequence

import numpy as np

from npu_serving.core.bounds import check_strings
from npu_serving.core.datatypes import name_of, text_array
from npu_serving.core.errors import invalid
from npu_serving.core.labels import Labels
from npu_serving.core.pieces import pieces_of
from npu_serving.core.tensors import Array

_MOST_CLASSES = 1_000_000


def classify(name: str, values: Array, count: int, labels: Labels | None, has_rows: bool) -> Array:
    if values.dtype.kind not in "iuf" or values.dtype == np.float16:
        raise invalid(
            f"class result not available for output {name!r}, which is {name_of(values.dtype)}"
        )
    has_rows = has_rows and values.ndim > 0
    rows = (
        values.reshape(len(values) if has_rows else 1, -1) if values.size else values.reshape(0, 0)
    )
    if rows.shape[1] > _MOST_CLASSES:
        raise invalid(f"output {name!r} has {rows.shape[1]} classes; the limit is {_MOST_CLASSES}")
    names = labels.names(rows.shape[1]) if labels and rows.size else []
    kept = min(count, rows.shape[1])
    check_strings(len(rows) * kept)
    best = np.empty((len(rows), kept), np.intp)
    step = _MOST_CLASSES // max(rows.shape[1], 1)  # Sorting takes eight bytes for each value.
    for some, places in zip(pieces_of(rows, step), pieces_of(best, step), strict=True):
        # Inverting the bits reverses whole numbers' order, and unlike negation cannot overflow.
        falling = -some if values.dtype.kind == "f" else ~some
        places[:] = np.argsort(falling, axis=1, kind="stable")[:, :kept]
    texts = [
        _spelt(row[index].item(), index, names)
        for row, indexes in zip(rows, best, strict=True)
        for index in indexes.tolist()
    ]
    return text_array(texts, best.shape if has_rows else (best.size,))


def _spelt(value: float, index: int, labels: Sequence[str]) -> bytes:
    label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
    return f"{value:{'f' if isinstance(value, float) else 'd'}}:{index}{label}".encode()
