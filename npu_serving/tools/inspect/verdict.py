"""Whether a model will compile for an accelerator, and who says so."""

from dataclasses import dataclass, field

from npu_serving.compiler.om_manifest import GraphSplit


@dataclass(frozen=True)
class Obstacle:
    reason: str
    remedy: str
    operator: str | None = None
    """None for what concerns the whole model."""
    nodes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TargetVerdict:
    target: str
    source: str
    """The compiler or the table, with its version."""
    obstacles: list[Obstacle]
    notes: list[str] = field(default_factory=list)
    split: GraphSplit | None = None
    """Where the graph is cut, if its end runs on the host."""
