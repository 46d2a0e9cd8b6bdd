"""Copies a request and its answer out of a batch that has just run."""

import random
from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from npu_serving.core.request import Request, wanted_by
from npu_serving.core.tensors import Tensors
from npu_serving.scheduling.rows import has_rows

_ROWS_OF_A_BATCH = 2


@dataclass(frozen=True)
class Sample:
    """Holds one request and its answer, only in memory and only until they are checked."""

    inputs: Tensors
    outputs: Tensors
    was_batched: bool
    """Other rows ran with it."""

    @property
    def size(self) -> int:
        return sum(each.nbytes for each in (*self.inputs.values(), *self.outputs.values()))


def samples_of(
    batch: Sequence[Request], outcome: Tensors | list[Tensors], by_rows: bool
) -> Iterator[Sample]:
    """Single rows if `by_rows`, since a request may itself be several clients' rows.

    The arrays are views, which the caller must copy to keep.
    """
    if isinstance(outcome, list):
        at = random.randrange(len(batch))
        yield Sample(batch[at].inputs, outcome[at], was_batched=True)
        return
    outputs = {name: outcome[name] for name in wanted_by(batch) or outcome if name in outcome}
    counts = [{len(each) if each.ndim else 0 for each in r.inputs.values()} for r in batch]
    starts = [0, *accumulate(min(own, default=0) for own in counts)]
    rows = starts[-1]
    is_regular = all(len(own) == 1 for own in counts) and rows
    if not (by_rows and is_regular and has_rows(outputs, rows)):
        yield Sample(batch[0].inputs, outputs, was_batched=False)
        return
    for number in random.sample(range(rows), min(rows, _ROWS_OF_A_BATCH)):
        at = bisect(starts, number) - 1
        inputs = _row(batch[at].inputs, number - starts[at])
        yield Sample(inputs, _row(outputs, number), was_batched=rows > 1)


def copied(sample: Sample) -> Sample:
    inputs = {name: np.array(each) for name, each in sample.inputs.items()}
    outputs = {name: np.array(each) for name, each in sample.outputs.items()}
    return Sample(inputs, outputs, sample.was_batched)


def _row(tensors: Tensors, at: int) -> Tensors:
    return {name: values[at : at + 1] for name, values in tensors.items()}
