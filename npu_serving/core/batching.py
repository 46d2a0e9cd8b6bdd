"""Describes why a model's requests may not share a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum


class Objection(str, Enum):
    """Names a reason against batching. The strongest comes first."""

    NO_ROWS = "no rows"
    """The graph shows that an output's first axis is not the batch."""
    MIXES = "mixes"
    """The graph shows that a row can depend on the others."""
    UNPROVED = "unproved"
    """The graph has an operator that is not understood."""
    NO_GRAPH = "no graph"
    """There is no graph to read, as with a bare `.om`."""


@dataclass(frozen=True)
class Unbatchable:
    """Holds the objection to batching a model, and its explanation."""

    objection: Objection
    reason: str

    @classmethod
    def from_json(cls, facts: Mapping[str, str] | None) -> "Unbatchable | None":
        return cls(Objection(facts["objection"]), facts["reason"]) if facts else None
