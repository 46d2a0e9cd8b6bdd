"""Remembers inputs that end workers, so that a caller who repeats one does no more harm."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from npu_serving.core.errors import Cause, Quarantined, ServingError
from npu_serving.core.tensors import Array, Tensors

SECONDS = 60
_MOST_SECONDS = 3600
_RETURN_SECONDS = 600
"""For a worker to restart, and the input to come again. Each batch is searched meanwhile."""
_MOST_CULPRITS = 16
_SAMPLED_VALUES = 32
_MOST_ROWS_SEARCHED = 128


@dataclass
class _Culprit:
    rows: int | None
    """None if its tensors have no first axis in common."""
    sample: object
    """A few of its values, which rule out most inputs for less than a checksum."""
    worker: int
    fault: ServingError
    strikes: int
    """How many workers it has ended."""
    blamed_at: float

    @property
    def block_seconds(self) -> int:
        """It grows, or an input that hangs would hold its worker for half of the time."""
        return min(SECONDS << (self.strikes - 2), _MOST_SECONDS) if self.strikes > 1 else 0

    @property
    def barred_until(self) -> float:
        return self.blamed_at + self.block_seconds


class Quarantine:
    """Refuses an input once it has ended two workers, with no good run of it between.

    `options` is whatever else of a request the engine can see.
    """

    def __init__(self, run_timeout: float = 0, now: Callable[[], float] = time.monotonic) -> None:
        self.culprits: dict[bytes, _Culprit] = {}
        # A hang is seen only at the timeout, and the strike before it must still stand then.
        self._memory_seconds = _RETURN_SECONDS + run_timeout
        self._now = now

    def blame(self, inputs: Tensors, worker: int, fault: ServingError, options: str = "") -> None:
        self._forget_old()
        digest = _digest(inputs, options)
        earlier = self.culprits.pop(digest, None)
        strikes = earlier.strikes + (earlier.worker != worker) if earlier else 1
        self.culprits[digest] = _Culprit(
            _rows(inputs), _sample(inputs), worker, fault, strikes, self._now()
        )
        if len(self.culprits) > _MOST_CULPRITS:
            del self.culprits[next(iter(self.culprits))]

    def release(self, parts: Sequence[Tensors], options: str = "") -> None:
        for digest in set(self._found_in(parts, options)):
            del self.culprits[digest]

    def refusal(self, parts: Sequence[Tensors], options: str = "") -> Quarantined | None:
        """Its cause is that of a crash, so a queue runs a batch apart to find whose input it is."""
        for digest in self._found_in(parts, options):
            if self._now() < (culprit := self.culprits[digest]).barred_until:
                count = "two" if culprit.strikes == 2 else culprit.strikes
                return Quarantined(
                    Cause.CRASH,
                    f"this input has ended {count} workers, so it is not run for "
                    f"{culprit.block_seconds} s: {culprit.fault}",
                )
        return None

    def _found_in(self, parts: Sequence[Tensors], options: str) -> Iterator[bytes]:
        self._forget_old()
        samples = [each.sample for each in self.culprits.values()]
        for rows in {each.rows for each in self.culprits.values()}:
            for piece in (piece for part in parts for piece in _pieces(part, rows)):
                if _sample(piece) in samples and (key := _digest(piece, options)) in self.culprits:
                    yield key

    def _forget_old(self) -> None:
        then = self._now() - self._memory_seconds
        self.culprits = {k: each for k, each in self.culprits.items() if then < each.barred_until}


def _pieces(inputs: Tensors, rows: int | None) -> Iterator[Tensors]:
    """Each run of so many rows, since requests may have been joined before they came here."""
    total = _rows(inputs)
    if not (rows and total) or total > _MOST_ROWS_SEARCHED:
        yield inputs
        return
    for start in range(total - rows + 1):
        yield {name: array[start : start + rows] for name, array in inputs.items()}


def _rows(inputs: Tensors) -> int | None:
    lengths = {len(array) if array.ndim else None for array in inputs.values()}
    return lengths.pop() if len(lengths) == 1 else None


def _sample(inputs: Tensors) -> object:
    return {
        name: (array.shape, _as_bytes(array.flat[:: array.size // _SAMPLED_VALUES + 1])[:256])
        for name, array in inputs.items()
    }


def _digest(inputs: Tensors, options: str) -> bytes:
    running = hashlib.sha256(options.encode(errors="backslashreplace"))
    for name, array in sorted(inputs.items()):
        running.update(repr((name, array.dtype, array.shape)).encode() + _as_bytes(array))
    return running.digest()


def _as_bytes(array: Array) -> bytes:
    return repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
