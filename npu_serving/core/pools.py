"""Limits the memory that all of a server's workers use together.

A pool is a range of an empty file, and a lease is a lock on part of it. The kernel then does the
bookkeeping, and a worker that is killed gives back all that it held.
"""

import fcntl
import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from npu_serving.core.memfd import create_memfd

_LOCK = struct.Struct("hhqqi4x")
_SPACING = 1 << 48


@dataclass
class Lease:
    """Holds a part of a memory pool until it is released."""

    descriptor: int | None = None

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)


@dataclass(frozen=True)
class Pools:
    """Names the shared memory pools: pinned host memory, and each device's."""

    pinned: int | None = None
    """Bytes of pinned memory on the host."""
    on_device: Mapping[int, int] = field(default_factory=dict)
    """Bytes for tensors on each device, by the runtime's number."""
    path: str = ""

    @classmethod
    def bounded(cls, pinned: int | None, on_device: Mapping[int, int]) -> "Pools":
        if pinned is None and not on_device:
            return cls()
        ledger = create_memfd("npu_serving-pools")
        return cls(pinned, on_device, f"/proc/{os.getpid()}/fd/{ledger}")

    def lease_pinned(self, size: int) -> Lease | None:
        return self._lease(0, self.pinned, size)

    def lease_on(self, runtime_id: int, size: int) -> Lease | None:
        return self._lease((runtime_id + 1) * _SPACING, self.on_device.get(runtime_id), size)

    def _lease(self, start: int, bound: int | None, size: int) -> Lease | None:
        """The first gap that fits; None if there is none."""
        if bound is None:
            return Lease()
        if size > bound:
            return None
        end, descriptor = start + bound, os.open(self.path, os.O_RDWR)
        while start + size <= end:
            wanted = _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, size, 0)
            try:
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, wanted)
            except BlockingIOError:
                in_the_way = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, wanted)
                kind, _, at, length, _ = _LOCK.unpack(in_the_way)
                start = start if kind == fcntl.F_UNLCK else at + length
            else:
                return Lease(descriptor)
        os.close(descriptor)
        return None
