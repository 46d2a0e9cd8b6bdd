"""Limits how much one request may describe. Every codec checks here before it allocates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from npu_serving.core.errors import Cause, ServingError, quoted
from npu_serving.core.tensors import Tensors

MAX_BODY_SIZE = 512 << 20
MAX_QUEUED_BYTES = 4 << 30
"""The transports and the codecs share these two defaults."""


@dataclass(slots=True)
class Bounds:
    """Holds the limits on a request's contents. Each field is the flag of the same name."""

    max_tensors: int = 1024
    """In one request: its inputs, and apart from them the outputs that it asks for."""
    max_tensor_elements: int = 2**31
    """In one tensor."""
    max_nesting: int = 64
    """Levels of brackets, in JSON and in arrays written as text."""
    max_listed_values: int = 2**23
    """In one request, outside raw bytes. Two bytes of such a list can take fifty once read."""
    max_structure_size: int = 32 << 20
    """What a request takes once read, apart from its tensors' numbers and bytes."""
    max_body_size: int = MAX_BODY_SIZE
    """Of outputs and of an encoded reply. A lower flag is for requests, and leaves this alone."""
    max_queued_bytes: int = MAX_QUEUED_BYTES
    """Of the outputs that wait to be encoded."""


BOUNDS = Bounds()
"""The process's own, set once from the flags before it listens."""

OBJECT_WEIGHT = 4
"""A string, a list or a message costs as much as so many numbers."""
OBJECT_BYTES, NUMBER_BYTES = 128, 32
"""About what Python takes for a string, list or message, and for a number outside an array."""


@dataclass(slots=True)
class BoundsCounter:
    """Counts what a decoder has read so far of one request."""

    listed: int = 0
    structure: int = 0

    def add(self, listed: int, structure: int) -> None:
        self.listed += listed
        self.structure += structure
        check_listed(self.listed)
        check_structure(self.structure)


def check_tensor_count(count: int, what: str = "tensors") -> None:
    if count > BOUNDS.max_tensors:
        raise _past("max_tensors", f"the request lists {count} {what}")


def check_elements(name: str, shape: Sequence[int]) -> None:
    """An empty or open axis hides nothing: NumPy and the engines still multiply the others."""
    if abs(math.prod(filter(None, shape))) > BOUNDS.max_tensor_elements:
        problem = f"input {quoted(name)}: shape {quoted(list(shape))} has too many elements"
        raise _past("max_tensor_elements", problem)


def check_nesting(depth: int, what: str) -> None:
    if depth > BOUNDS.max_nesting:
        raise _past("max_nesting", f"{what} is nested too deep")


def check_listed(weight: int) -> None:
    if weight > BOUNDS.max_listed_values:
        problem = f"the request lists too many values, counting a string or list as {OBJECT_WEIGHT}"
        raise _past("max_listed_values", problem, "; send numbers as raw bytes, or fewer at once")


def check_strings(count: int) -> None:
    """Those of tensors, each of which becomes an object."""
    check_listed(count * OBJECT_WEIGHT)
    check_structure(count * OBJECT_BYTES)


def check_structure(size: int) -> None:
    if size > BOUNDS.max_structure_size:
        problem = "the request's strings, lists and other fields take too many bytes once read"
        raise _past("max_structure_size", problem, "; send fewer or shorter ones at once")


def size_of_tensors(tensors: Tensors) -> int:
    """In bytes, once the server holds them."""
    return sum(
        each.size * OBJECT_BYTES + sum(map(len, each.flat)) if each.dtype.hasobject else each.nbytes
        for each in tensors.values()
    )


def check_output_size(size: int) -> None:
    """A worker calls this, so that outputs that are too large never reach the server's process."""
    if size > BOUNDS.max_body_size:
        raise _past("max_body_size", f"the outputs take {size} bytes")


def check_reply_size(size: int) -> None:
    if size > BOUNDS.max_body_size:
        advice = "; ask for fewer values, or for binary data in place of JSON"
        raise _past("max_body_size", "the reply has too many bytes", advice)


def check_unencoded_size(size: int) -> None:
    if size > BOUNDS.max_queued_bytes:
        refusal = _past("max_queued_bytes", "replies of too many bytes wait to be encoded")
        raise ServingError(Cause.OVERLOADED, refusal.message)


def _past(flag: str, problem: str, advice: str = "") -> ServingError:
    limit = getattr(BOUNDS, flag)
    return ServingError(Cause.TOO_LARGE, f"{problem}, past the limit of {limit} (--{flag}){advice}")
