"""A client that sends its tensors as bytes repeats the JSON before them, so it is read once."""

from typing import Any, NamedTuple

import numpy as np

from npu_serving.core.tensors import Shape
from npu_serving.protocols.kserve.inference import InferRequest

_LONGEST_HEADER = 2048
_MOST_REMEMBERED = 256


class _Place(NamedTuple):
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    offset: int


class KnownHeaders:
    def __init__(self) -> None:
        self._known: dict[tuple[bytes, int], tuple[InferRequest, list[_Place]]] = {}

    def recall(self, header: bytes, binary: memoryview) -> InferRequest | None:
        if (known := self._known.get((header, len(binary)))) is None:
            return None
        ask, places = known
        views = {name: np.ndarray(shape, dtype, binary, at) for name, shape, dtype, at in places}
        inputs = {name: each if each.flags.aligned else each.copy() for name, each in views.items()}
        return InferRequest(inputs, ask.options, ask.wanted, ask.is_binary, ask.wants_empty_final)

    def remember(self, header: bytes, binary: memoryview, ask: InferRequest) -> None:
        """Only where any bytes are valid, and they hold all the values: no text, no region."""
        places, end = [], 0
        for name, values in ask.inputs.items():
            if values.dtype.kind not in "iuf" or not values.size:
                return
            places.append(_Place(name, values.shape, values.dtype, end))
            end += values.nbytes
        if end != len(binary) or len(header) > _LONGEST_HEADER or any(w.span for w in ask.wanted):
            return
        if len(self._known) == _MOST_REMEMBERED:
            self._known.clear()
        bare = InferRequest({}, ask.options, ask.wanted, ask.is_binary, ask.wants_empty_final)
        self._known[header, end] = bare, places
