"""What a pipeline is to the machinery that runs it. Workers inherit it when they are forked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from npu_serving.pipeline.worker.job import Job
from npu_serving.scheduling.batcher import Linger
from npu_serving.settings.flags import Settings

MESSAGE = "@message"
"""The name of the value that holds the request."""

Handler: TypeAlias = Callable[[Job], Mapping[str, Any]]
"""Does one job, and gives values by name. The server passes them on without opening them."""


class ModelOrder(NamedTuple):
    settings: Settings
    linger: Linger | None = None


class Seat(NamedTuple):
    """Which of an op's objects this is."""

    process: int | None
    """Among the op's own processes; None where it shares one with other ops."""
    is_first: bool
    """In its process."""


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    needs: tuple[str, ...]
    copy_for: Callable[[Seat], Callable[[], Handler]]
    """In the worker: first copies the user's object, and then, when called again, sets it up."""
    patience: float
    """Seconds without a sign of life after which it counts as hung."""
    model: ModelOrder | None = None
    endpoints: Sequence[str] = ()


HostPlan: TypeAlias = Sequence[tuple[Node, Seat]]
"""One worker process. Each entry is a lane: a thread that does one job at a time."""


@dataclass(frozen=True)
class PipelinePlan:
    name: str
    nodes: Sequence[Node]
    """Each after those that it needs. The last gives the result."""
    hosts: Sequence[HostPlan]
    in_flight: int
    queue_size: int
    packer: Node | None = None
    """A user's ResponseOp, which is given errors too."""
    attempts: int = 1
    """For a request that times out."""
    other_models: Sequence[ModelOrder] = field(default_factory=list)
    trace_file: Path | None = None
    summary_seconds: float | None = None


def lanes(node: Node, count: int, process: int | None = None) -> HostPlan:
    return [(node, Seat(process, index == 0)) for index in range(count)]
