"""Creates memfds: files in memory, which vanish when their last descriptor is closed."""

import ctypes
import os

_MFD_CLOEXEC = 1
# conda builds Python against an old glibc, so it has no os.memfd_create on any host.
_libc = ctypes.CDLL(None, use_errno=True)


def create_memfd(name: str) -> int:
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor
