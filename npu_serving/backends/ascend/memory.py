"""Limits a model's card memory, and holds the buffers through which tensors are copied."""

import ctypes
import threading
from collections import Counter
from contextlib import ExitStack
from math import ceil, prod
from typing import Any

import numpy as np

from npu_serving.backends.ascend.session import AclSession, release
from npu_serving.cann.abi import CONSTANTS
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, NoRoom, ServingError
from npu_serving.core.pools import Lease
from npu_serving.core.spec import ModelSpec
from npu_serving.core.tensors import Array, Shape

_MB = 1 << 20

_held: Counter[tuple[str, str, Device]] = Counter()
_held_lock = threading.Lock()


def megabytes(size: int) -> str:
    return f"{ceil(size / _MB)} MB"


class MemoryQuota:
    """One instance's share of `npu_memory_mb`, which binds all of a model's instances on a card."""

    def __init__(self, spec: ModelSpec, device: Device) -> None:
        self._key = (spec.name, spec.version, device)
        self._cap_mb = spec.options.npu_memory_mb
        self.pools = spec.options.pools
        self.taken = 0

    def lease_for_tensors(self, size: int) -> Lease:
        name, _, device = self._key
        if lease := self.pools.lease_on(device.runtime_id, size):
            return lease
        raise NoRoom(
            Cause.TOO_LARGE,
            f"model {name!r} needs {megabytes(size)} more for its tensors on {device}, which "
            "--cuda-memory-pool-byte-size does not leave; raise it, or use smaller batches",
        )

    def take(self, size: int) -> None:
        with _held_lock:
            needed = _held[self._key] + size
            if self._cap_mb is not None and needed > self._cap_mb * _MB:
                name, _, device = self._key
                raise ServingError(
                    Cause.TOO_LARGE,
                    f"model {name!r} needs at least {megabytes(needed)} on {device}, and "
                    f"npu_memory_mb allows {self._cap_mb} MB; raise it, or use fewer instances "
                    "or smaller shapes",
                )
            _held[self._key] = needed
        self.taken += size

    def give_back(self, size: int) -> None:
        self.taken -= size
        with _held_lock:
            _held[self._key] -= size
            if not _held[self._key]:
                del _held[self._key]

    def close(self) -> None:
        self.give_back(self.taken)


class Buffer:
    """Memory on the card, and on the host. Each only grows, until `free`.

    The host's is pinned while the pinned pool has room. Other memory takes blocking copies.
    """

    def __init__(self, session: AclSession, quota: MemoryQuota) -> None:
        self._session, self._acl, self._quota = session, session.acl, quota
        self.address: int | None = None
        self._size = 0
        self._host_address: int | None = None
        self._host: Array = np.empty(0, np.uint8)
        self._held = ExitStack()
        self._pinned: Lease | None = None

    def reserve(self, size: int) -> None:
        if size > self._size:
            self._free_device()
            with ExitStack() as held:
                self._quota.take(size)
                held.callback(self._quota.give_back, size)
                held.callback(self._quota.lease_for_tensors(size).close)
                address = ctypes.c_void_p()
                self._acl.aclrtMalloc(address, size, CONSTANTS["ACL_MEM_MALLOC_HUGE_FIRST"])
                held.callback(release, self._acl.aclrtFree, address.value)
                self._held = held.pop_all()
            self.address, self._size = address.value, size

    def reserve_host(self, size: int) -> None:
        if size > self._host.size:
            self._free_host()
            self._pinned = self._quota.pools.lease_pinned(size)
            if self._pinned is None:
                self._host = np.empty(size, np.uint8)
                return
            address = ctypes.c_void_p()
            self._acl.aclrtMallocHost(address, size)
            self._host_address = address.value
            pinned = (ctypes.c_uint8 * size).from_address(address.value or 0)
            self._host = np.ctypeslib.as_array(pinned)

    def view(self, dtype: np.dtype[Any], shape: Shape) -> Array:
        """The start of the host's memory, as a tensor."""
        size = prod(shape) * dtype.itemsize
        self.reserve_host(size)
        return self._host[:size].view(dtype).reshape(shape)

    def send(self, size: int) -> None:
        source = self._host_address or self._host.ctypes.data
        self._copy(self.address, self._size, source, size, CONSTANTS["ACL_MEMCPY_HOST_TO_DEVICE"])

    def receive(self, source: int | None, size: int) -> None:
        if size:
            target, room = self._host_address or self._host.ctypes.data, self._host.size
            self._copy(target, room, source, size, CONSTANTS["ACL_MEMCPY_DEVICE_TO_HOST"])

    def free(self) -> None:
        self._free_device()
        self._free_host()

    def _copy(self, *arguments: int | None) -> None:
        if self._pinned:
            self._acl.aclrtMemcpyAsync(*arguments, self._session.stream)
        else:
            self._session.wait()
            self._acl.aclrtMemcpy(*arguments)

    def _free_device(self) -> None:
        self._held.close()
        self.address, self._size = None, 0

    def _free_host(self) -> None:
        if self._host_address is not None:
            release(self._acl.aclrtFreeHost, self._host_address)
        if self._pinned:
            self._pinned.close()
        self._host_address, self._host, self._pinned = None, np.empty(0, np.uint8), None


class Buffers:
    """An instance's buffers. Its files never run at once, so they share them."""

    def __init__(self, session: AclSession, quota: MemoryQuota) -> None:
        self._session, self._quota = session, quota
        self._buffers: dict[tuple[str, int], Buffer] = {}

    def get(self, side: str, index: int) -> Buffer:
        if (side, index) not in self._buffers:
            self._buffers[side, index] = Buffer(self._session, self._quota)
        return self._buffers[side, index]

    def free(self) -> None:
        for buffer in self._buffers.values():
            buffer.free()
