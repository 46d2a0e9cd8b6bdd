"""Passes tensors to and from a worker through shared memory.

It is a memfd, since a container's /dev/shm holds only 64 MiB, and it vanishes with its last user.
"""

import math
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from npu_serving.core.memfd import create_memfd
from npu_serving.core.tensors import Array, Shape, Tensors

_ALIGNMENT = 64
# Less is quickly copied, and a copy never stands in the way of the next batch.
_LEAST_LENT = 64 * 1024
_KEPT_BYTES = 8 << 20


Copy = Callable[[], None]


class _Placed(NamedTuple):
    dtype: str
    shape: Shape
    offset: int


Contents: TypeAlias = dict[str, _Placed | Array]
"""Where each tensor lies. Text and bfloat16, which NumPy cannot name, travel in the message."""


class Arena:
    """Writes and reads tensors in one growing region of shared memory."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = create_memfd("npu_serving") if descriptor is None else descriptor
        self._memory: mmap.mmap | bytes = b""
        self._loans: list[tuple[weakref.ref[Array], int]] = []
        """Each view that `keep` gave out, and where it ends."""
        self._used = self._used_lately = 0

    @property
    def is_large(self) -> bool:
        return self._used > _KEPT_BYTES

    def trim(self) -> None:
        """Gives back the pages that nothing has used since the last call."""
        kept = max(self._used_lately, self.first_free, _KEPT_BYTES)
        start = -(-kept // mmap.PAGESIZE) * mmap.PAGESIZE
        if isinstance(self._memory, mmap.mmap) and start < self._used:
            self._memory.madvise(mmap.MADV_REMOVE, start)
        self._used, self._used_lately = min(self._used, kept), 0

    @property
    def first_free(self) -> int:
        """Where the other side may write, clear of what `keep` has lent."""
        return max([end for view, end in self._loans if view() is not None], default=0)

    def write(
        self, parts: Sequence[Tensors], start: int = 0, later: list[Copy] | None = None
    ) -> Contents:
        """Join `parts` along their first axis, straight into the shared memory.

        Long copies are added to `later`, if it is given, for the caller to make.
        """
        contents: Contents = {}
        end = start
        for name, first in parts[0].items():
            arrays = [part[name] for part in parts]
            if first.dtype.kind in "OV":
                contents[name] = np.concatenate(arrays) if len(arrays) > 1 else first
                continue
            rows = (sum(map(len, arrays)),) if first.ndim else ()
            contents[name] = placed = _Placed(first.dtype.str, rows + first.shape[1:], end)
            target = self._view(placed)
            if later is not None and target.nbytes > _KEPT_BYTES:
                later.append(partial(_copy, arrays, target))
            else:
                _copy(arrays, target)
            end += _aligned(target.nbytes)
        return contents

    def write_each(self, parts: Sequence[Tensors], start: int) -> list[Contents]:
        """Write `parts` one after another, without joining them."""
        written = []
        for part in parts:
            written.append(self.write([part], start))
            start += sum(_aligned(values.nbytes) for values in part.values())
        return written

    def read(self, contents: Contents) -> dict[str, Array]:
        """Views, which last until the other side next writes."""
        return {
            name: self._view(entry) if isinstance(entry, _Placed) else entry
            for name, entry in contents.items()
        }

    def keep(self, contents: Contents) -> dict[str, Array]:
        """Tensors that last, provided that the other side writes from `first_free` on.

        Large ones are lent, not copied. Only those of a batch that lies at the very start are, so
        the memory stays within two batches however long they are kept.
        """
        tensors = self.read(contents)
        placed = {name: entry for name, entry in contents.items() if isinstance(entry, _Placed)}
        may_lend = any(entry.offset == 0 for entry in placed.values())
        loans = []
        for name, entry in placed.items():
            view = tensors[name]
            if may_lend and view.nbytes >= _LEAST_LENT:
                # NumPy makes this view the base of every slice of it, so it outlives them all.
                loans.append((weakref.ref(view), entry.offset + _aligned(view.nbytes)))
            else:
                tensors[name] = view.copy()
        if may_lend:
            self._loans = loans
        return tensors

    def close(self) -> None:
        self._memory, self._used, self._used_lately = b"", 0, 0
        os.close(self.descriptor)

    def _view(self, placed: _Placed) -> Array:
        dtype = np.dtype(placed.dtype)
        size = math.prod(placed.shape) * dtype.itemsize
        if size == 0:
            return np.empty(placed.shape, dtype)
        if (end := placed.offset + size) > self._used_lately:
            if end > len(self._memory):
                self._map(end)
            self._used, self._used_lately = max(self._used, end), end
        return np.ndarray(placed.shape, dtype, self._memory, placed.offset)

    def _map(self, needed: int) -> None:
        # Untouched pages cost nothing, so doubling is free. The old map goes with its last view.
        if os.fstat(self.descriptor).st_size < needed:
            os.ftruncate(self.descriptor, 2 * needed)
        self._memory = mmap.mmap(self.descriptor, 0)


def _copy(arrays: list[Array], target: Array) -> None:
    if len(arrays) > 1:
        np.concatenate(arrays, out=target)
    else:
        np.copyto(target, arrays[0])


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
