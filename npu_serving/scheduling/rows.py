"""Splits a batch's rows among its requests, and cuts a large request into batches."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import Outcome, Request
from npu_serving.core.tensors import Tensors

_PIECES_IN_FLIGHT = 16


def has_rows(outputs: Tensors, rows: int) -> bool:
    return all(array.shape[:1] == (rows,) for array in outputs.values())


def rows_of(batch: Sequence[Request]) -> int:
    return sum([request.layout.rows for request in batch])


def share_out(outputs: Tensors, batch: Sequence[Request]) -> None:
    named = list(outputs.items())
    start = 0
    for request in batch:
        end = start + request.layout.rows
        request.finish({name: array[start:end] for name, array in named})
        start = end


class SplitRequest:
    """Runs a request that is larger than any gear as several smaller ones."""

    def __init__(self, whole: Request, max_rows: int, submit: Callable[[Request], None]) -> None:
        self._whole = whole
        self._max_rows = max_rows
        self._submit = submit
        self._rows = len(next(iter(whole.inputs.values())))
        self._count = -(-self._rows // max_rows)
        self._started = 0
        self._results: dict[int, Tensors] = {}
        self._failed = False

    def start(self) -> None:
        for _ in range(_PIECES_IN_FLIGHT):
            self._start_next()

    def _start_next(self) -> None:
        if self._failed or self._started == self._count:
            return
        index, self._started = self._started, self._started + 1
        rows = slice(index * self._max_rows, (index + 1) * self._max_rows)
        inputs = {name: array[rows] for name, array in self._whole.inputs.items()}
        self._submit(self._whole.derive(inputs, partial(self._collect, index)))

    def _collect(self, index: int, outcome: Outcome) -> None:
        if self._failed:
            return
        if isinstance(outcome, ServingError):
            self._failed = True
            self._whole.finish(outcome)
            return
        self._results[index] = outcome
        if len(self._results) == self._count:
            self._whole.finish(self._joined())
        else:
            self._start_next()

    def _joined(self) -> Outcome:
        pieces = [self._results[index] for index in range(self._count)]
        try:
            outputs = {name: np.concatenate([each[name] for each in pieces]) for name in pieces[0]}
            if has_rows(outputs, self._rows):
                return outputs
        except ValueError:
            pass
        return ServingError(
            Cause.ENGINE,
            f"the outputs for {self._rows} rows cannot be joined from smaller batches; "
            f"send at most {self._max_rows} rows a request",
        )
