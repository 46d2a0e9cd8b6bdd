"""How much one request may describe. Every codec asks here before it allocates."""

from dataclasses import dataclass


@dataclass(slots=True)
class Bounds:
    """Each field is the flag of the same name."""

    max_tensors: int = 1024
    """In one request."""
    max_tensor_elements: int = 2**31
    """In one tensor."""
    max_nesting: int = 64
    """Levels of brackets, in JSON and in arrays written as text."""


BOUNDS = Bounds()
"""The process's own, set once from the flags before it listens."""
