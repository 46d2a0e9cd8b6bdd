"""Reads and writes the system shared memory that clients register.

It is read and written as a file: a client that shrank a mapped region would crash the server.
"""

import math
import os
import stat
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from npu_serving.core.datatypes import from_raw
from npu_serving.core.errors import Cause, ServingError, invalid, quoted
from npu_serving.core.tensors import STRING, Array, Shape
from npu_serving.transport.call import Call
from npu_serving.transport.connection import RpcCall

_FOLDER = "/dev/shm"
_MOST_REGIONS = 512


class _Region:
    """It stays open until it is unregistered, and no request uses it."""

    def __init__(self, name: str, key: str, offset: int, size: int) -> None:
        self.name, self.key, self.offset, self.size = name, key, offset, size
        file = key.lstrip("/")
        if not file or "/" in file or "\0" in file or file.startswith("npu_serving"):
            raise invalid(
                f"{quoted(key)} is not the key of a client's shared memory, such as /input"
            )
        try:
            self.descriptor = os.open(
                f"{_FOLDER}/{file}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
            )
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", error)
            raise invalid(f"Unable to open shared memory region {quoted(key)}: {why}") from None
        weakref.finalize(self, os.close, self.descriptor)
        self.check_holds(offset + size)

    def check_holds(self, end: int) -> None:
        facts = os.fstat(self.descriptor)
        if not stat.S_ISREG(facts.st_mode) or facts.st_size < end:
            raise invalid(
                f"invalid offset + byte size for shared memory region {quoted(self.name)}: they "
                f"end at {end}, but {quoted(self.key)} has {facts.st_size} bytes"
            )


@dataclass(frozen=True)
class RegionSpan:
    region: _Region
    offset: int
    size: int

    def read(self) -> bytes:
        start = self.region.offset + self.offset
        self.region.check_holds(start + self.size)
        return os.pread(self.region.descriptor, self.size, start)

    def write(self, name: str, data: bytes) -> dict[str, Any]:
        """Gives the parameters that tell the client so."""
        if len(data) > self.size:
            raise invalid(
                f"shared memory size specified with the request for output {name!r} "
                f"({self.size} bytes) should be at least {len(data)} bytes to hold the results"
            )
        start = self.region.offset + self.offset
        self.region.check_holds(start + len(data))
        os.pwrite(self.region.descriptor, data, start)
        told = {"shared_memory_region": self.region.name, "shared_memory_byte_size": len(data)}
        return {**told, "shared_memory_offset": self.offset} if self.offset else told


class Regions:
    """Holds the shared memory regions that clients have registered."""

    def __init__(self, is_allowed: bool, largest_span: int) -> None:
        self.is_allowed = is_allowed
        self._largest_span = largest_span
        self._regions: dict[str, _Region] = {}

    def as_seen_by(self, call: Call | RpcCall) -> "Regions":
        """A region is a local program's memory, which other callers may neither read nor write."""
        return self if not self._regions or call.may_manage else _NONE

    def register(self, name: str, key: Any, offset: Any, size: Any) -> None:
        if not self.is_allowed:
            raise invalid("Client shared memory is disabled; start with --allow-client-shm=true")
        if not name or type(key) is not str or not (_is_size(offset) and _is_size(size)):
            raise invalid("a region needs a name, a key, and an offset and byte_size of 0 or more")
        if name in self._regions:
            message = f"shared memory region {quoted(name)} already in manager"
            raise ServingError(Cause.ALREADY_EXISTS, message)
        if len(self._regions) >= _MOST_REGIONS:
            raise invalid(f"{_MOST_REGIONS} regions are registered, which is the limit")
        self._regions[name] = _Region(name, key, offset, size)

    def unregister(self, name: str) -> None:
        """No name is all."""
        self._regions = {own: each for own, each in self._regions.items() if name and own != name}

    def status(self, name: str) -> list[dict[str, Any]]:
        return [
            {"name": each.name, "key": each.key, "offset": each.offset, "byte_size": each.size}
            for each in ([self._find(name)] if name else self._regions.values())
        ]

    def span(self, tensor: str, parameters: Mapping[str, Any]) -> RegionSpan | None:
        if (name := parameters.get("shared_memory_region")) is None:
            return None
        region = self._find(name)
        offset = parameters.get("shared_memory_offset", 0)
        size: Any = parameters.get("shared_memory_byte_size")
        if not (_is_size(offset) and _is_size(size)) or offset + size > region.size:
            raise invalid(
                f"Invalid offset + byte size for shared memory region {name!r}: {quoted(tensor)} "
                f"asks for {quoted(size)} bytes at {quoted(offset)}, of its {region.size}"
            )
        return RegionSpan(region, offset, size)

    def read(self, tensor: str, span: RegionSpan, dtype: np.dtype[Any], shape: Shape) -> Array:
        expected = math.prod(shape) * dtype.itemsize
        if dtype != STRING and expected != span.size:
            raise invalid(
                f"input byte size mismatch for input {quoted(tensor)}: its shape takes "
                f"{expected} bytes, but shared_memory_byte_size is {span.size}"
            )
        if span.size > self._largest_span:
            raise invalid(
                f"input {quoted(tensor)} is past {self._largest_span} bytes (--max_body_size)"
            )
        return from_raw(tensor, dtype, shape, span.read())

    def _find(self, name: Any) -> _Region:
        if type(name) is not str or name not in self._regions:
            message = f"Unable to find system shared memory region: {quoted(name)}"
            raise ServingError(Cause.NOT_FOUND, message)
        return self._regions[name]


_NONE = Regions(False, 0)


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62
