"""Defines the request that every protocol decodes to, and its outcome."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Protocol, TypeAlias

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.spec import Signature
from npu_serving.core.tensors import Array, Tensors

if TYPE_CHECKING:
    from npu_serving.tracing.span import Span

Outcome: TypeAlias = Tensors | ServingError
Outputs: TypeAlias = Tensors | list[Tensors]
"""A batch's outputs: joined along their first axis, or a list with those of each request."""
BatchOutcome: TypeAlias = Outputs | ServingError
Parameters: TypeAlias = dict[str, bool | int | float | str]
Room: TypeAlias = Callable[[bool], float]
"""Says how many more replies a stream can take now. It is told whether that is urgent, because the
wait delays other callers. Only the server's own work may then still leave no room."""


class Caller(Protocol):
    """Stands for whoever waits for a request's response."""

    @property
    def gone(self) -> bool:
        """True once nobody waits for the answer."""


class InternalCaller:
    """Stands for a caller inside the server, which never leaves."""

    gone = False


@dataclass(slots=True)
class Callers:
    """Stands for the callers of a group or batch. It has gone once they all have."""

    members: Sequence[Caller]

    @property
    def gone(self) -> bool:
        return all(caller.gone for caller in self.members)


@dataclass(frozen=True, slots=True)
class BatchLayout:
    """Says how a request's inputs can share a batch."""

    rows: int = 1
    batch_key: Hashable | None = None
    """Requests with one key can be joined along their first axis. None runs alone."""
    max_rows: int = 1


ALONE = BatchLayout()


@dataclass(slots=True, eq=False)
class RequestOptions:
    """Holds what a caller asks beside its tensors. It never changes once a request has it."""

    id: str = ""
    outputs: tuple[str, ...] = ()
    """Empty is all."""
    priority: int = 0
    timeout: float = 0.0
    """Seconds in the queue; 0 leaves it to the model's config."""
    sequence: int | str = 0
    """0 or empty is none."""
    starts: bool = False
    ends: bool = False
    parameters: Parameters = field(default_factory=dict)
    forwarded: tuple[str, ...] = ()
    """The names of the parameters that came as headers."""
    fits_signature: bool = False
    """The inputs have been matched to the model's `signature`, as Paddle Serving's are."""
    trace: str = ""
    """If it is traced, its span's context. A worker sends that back with its calls to models."""


NO_OPTIONS = RequestOptions()
FITS_SIGNATURE = RequestOptions(fits_signature=True)


class Reply(dict[str, Array]):
    """Holds outputs with parameters of their own. Even with no outputs, it is a reply."""

    parameters: Parameters


def with_parameters_of(old: Tensors, new: dict[str, Array]) -> Tensors:
    if not isinstance(old, Reply):
        return new
    reply = Reply(new)
    reply.parameters = old.parameters
    return reply


class Attempt(Enum):
    """Says where a request stands under the retry rule. It is kept from queue to queue."""

    FIRST = "first"
    ONLY = "only"
    """It must not be retried, as a sequence's step must not."""
    APART = "apart"
    """Its batch or group failed. It runs alone, before others, and is never refused."""
    SUSPECT = "suspect"
    """As APART, but it was running when a worker crashed or hung, so it gets a worker to itself."""


@dataclass(slots=True, eq=False)
class Request:
    """Carries one inference from a protocol to a runner, with the callback for its outcome."""

    inputs: Tensors
    caller: Caller
    finish: Callable[[Outcome], None]
    """Called exactly once, on the event loop. A callback costs a tenth of a future."""
    deadline: float
    """On the clock of `time.monotonic`."""
    options: RequestOptions = NO_OPTIONS
    on_reply: Callable[[Outcome], None] | None = None
    """Set if the caller takes any number of replies. It gets all but the last, which is `{}` if
    the model only says that it has no more."""
    room: Room | None = None
    """Set with `on_reply`. A model that can wait does so while it is below 1."""
    layout: BatchLayout = ALONE
    queued_at: float = 0.0
    """Set only by a queue that needs it."""
    attempt: Attempt = Attempt.FIRST
    is_misfit: bool = False
    """It fits no gear, and has been counted for that."""
    wanted: tuple[str, ...] = ()
    """The outputs that will be read; empty is all. The rest may come with rows but no values."""
    count: int = 1
    """How many requests it holds. More than one is a group, whose inputs are already joined."""
    is_subrequest: bool = False
    """It is part of the work for another request, and so has no caller of its own."""
    is_mid_stream: bool = False
    """It carries on a reply of a stream, so a full queue must take it. `room` limits these."""
    arrived_at: float = 0.0
    """When it reached its `ServedModel`; 0 for one that is not counted, such as a warm-up."""
    span: "Span | None" = None
    """Set if it is traced: the parent of the spans of its further work."""

    def derive(self, inputs: Tensors, finish: Callable[[Outcome], None]) -> "Request":
        """One step of this request's work, with the same caller, deadline and options."""
        step = Request(inputs, self.caller, finish, self.deadline, self.options)
        step.is_subrequest, step.arrived_at = True, self.arrived_at
        step.is_mid_stream, step.span = self.is_mid_stream, self.span
        return step


def wanted_by(batch: Iterable[Request]) -> tuple[str, ...]:
    choices = {request.wanted for request in batch}
    return () if () in choices else tuple({name for each in choices for name in each})


class Awaited(Protocol):
    """Describes any queued work that has a caller and a deadline."""

    caller: Caller
    deadline: float


def why_unwanted(request: Awaited, now: float, subject: str) -> ServingError | None:
    if request.caller.gone:
        return ServingError(Cause.CANCELLED, "the request was cancelled")
    if now >= request.deadline:
        message = f"the request's deadline passed while it waited for {subject}"
        return ServingError(Cause.DEADLINE, message)
    return None


class Servable(Protocol):
    """Describes a model, or several that answer as one."""

    @property
    def name(self) -> str: ...

    @property
    def signature(self) -> Signature:
        """Raises ServingError until the model has loaded."""

    def submit(self, request: Request) -> None:
        """Never raises: a refusal goes to `request.finish`."""
