"""A worker's care of its own memory: a bound on what its runs take, and giving that back."""

import ctypes
import resource
import time
from functools import cache

from npu_serving.backends.interface import Instance
from npu_serving.runtime.memory import data_bytes, resident_bytes

_KEPT_BYTES = 64 << 20
_LEAST_SECONDS, _MOST_SECONDS = 2.0, 60.0
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4

_libc = ctypes.CDLL(None)


@cache
def bound_heap(more: int) -> None:
    """From now on, an allocation that takes the process past `more` further bytes fails at once.

    It is not for a card or a GPU, whose drivers may map much memory that they never use.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or data_bytes() + more < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (data_bytes() + more, hard))
    # What a run frees stays for the next, which saves its page faults. `Trimmer` gives it back.
    _libc.mallopt(_M_MMAP_MAX, 0)
    _libc.mallopt(_M_TRIM_THRESHOLD, -1)


class Trimmer:
    """Gives back what an instance's runs have left, and less often if each run takes it again."""

    def __init__(self, instance: Instance) -> None:
        # An engine has `release_memory` if it keeps buffers between runs.
        self._release = getattr(instance, "release_memory", lambda: None)
        self._seconds = _LEAST_SECONDS
        self._least = 0
        self._trim()
        self.due: float | None = None

    def note_run(self) -> None:
        if self.due is None:
            self.due = time.monotonic() + self._seconds

    def check(self) -> None:
        self.due = None
        if (held := resident_bytes()) > self._least + _KEPT_BYTES:
            self._trim()
            self._seconds = min(2 * self._seconds, _MOST_SECONDS)
        else:
            self._least, self._seconds = min(held, self._least), _LEAST_SECONDS

    def _trim(self) -> None:
        self._release()
        _libc.malloc_trim(0)
        self._least = resident_bytes()
