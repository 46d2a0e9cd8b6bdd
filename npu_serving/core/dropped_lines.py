"""Counts the log lines that a server and all of its workers have dropped."""

import mmap
import os
from contextlib import suppress

from npu_serving.core.memfd import create_memfd

_VARIABLE = "_NPU_SERVING_DROPPED_LINES"
_SLOTS = 512

# Each process adds to the slot for its id, so none has to wait for a lock.
_counts = memoryview(bytearray(8 * _SLOTS)).cast("Q")


def add(lines: int) -> None:
    _counts[os.getpid() % _SLOTS] += lines


def total() -> int:
    return sum(_counts)


def share_with_workers() -> None:
    with suppress(OSError):
        descriptor = create_memfd("npu_serving-dropped-lines")
        os.ftruncate(descriptor, _counts.nbytes)
        _count_in(descriptor)
        os.environ[_VARIABLE] = f"/proc/{os.getpid()}/fd/{descriptor}"


def join_server() -> bool:
    """Whether this process is a server's worker."""
    path = os.environ.get(_VARIABLE, "")
    if is_worker := path.startswith(f"/proc/{os.getppid()}/"):
        with suppress(OSError), os.fdopen(os.open(path, os.O_RDWR), "r+b") as file:
            _count_in(file.fileno())
    return is_worker


def _count_in(descriptor: int) -> None:
    global _counts
    _counts = memoryview(mmap.mmap(descriptor, _counts.nbytes)).cast("Q")
