"""Records one request's ids and times as it passes through a pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass

from npu_serving.core.request import Caller


@dataclass(slots=True)
class RequestContext:
    """Identifies a request. As its steps' caller, it has them dropped once it is answered."""

    data_id: int
    log_id: int
    caller: Caller
    arrived: float
    spans: list["OpSpan"] | None
    """Kept only for a trace or a profile."""
    is_over: bool = False

    @property
    def gone(self) -> bool:
        return self.is_over or self.caller.gone

    @property
    def request_id(self) -> str:
        return getattr(self.caller, "request_id", "")

    @property
    def ids(self) -> str:
        return f"(log_id={self.log_id} data_id={self.data_id})"


@dataclass(slots=True)
class OpSpan:
    """Records one request's time in one op. To the op's queue, it is the request's caller."""

    context: RequestContext
    op: str
    queued: float
    thread: str = ""
    marks: Sequence[float] = ()
    """When the work began, and when each of its phases ended."""
    own_runs: Sequence[tuple[int, int, float]] = ()

    @property
    def gone(self) -> bool:
        return self.context.gone


PHASES = ("preprocess", "process", "postprocess")
