"""Defines the interface of a model's instances on one device."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from enum import Enum
from typing import Protocol, TypeAlias

from npu_serving.backends.interface import Coverage, Instance
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, ServingError, one_line
from npu_serving.core.redaction import redacted_traceback
from npu_serving.core.request import BatchOutcome, Outcome, Request, wanted_by
from npu_serving.core.shortages import cannot, is_shortage
from npu_serving.core.spec import Signature
from npu_serving.core.tensors import Tensors

log = logging.getLogger(__name__)

Done: TypeAlias = Callable[[BatchOutcome], None]
ReadableFiles: TypeAlias = Callable[[], AbstractAsyncContextManager[object]]
"""Holds a model's files in place while they are read. An encrypted model's are otherwise absent."""
MakeRoom: TypeAlias = Callable[[Collection[Device]], Awaitable[bool]]
"""Frees some memory on these devices; False if it cannot."""

ERRORS_BY_DEVICE: Counter[str] = Counter()
"""Of every runner that has served in this process. A runner's own count goes with its model."""


class RunnerState(Enum):
    """Tells whether a runner or a supervised worker is in service."""

    UP = "up"
    STARTING = "starting"
    """Loading, or on its first restart after a fault: worth waiting for."""
    DOWN = "down"
    """A restart has failed. More will be tried, further and further apart."""


@dataclass(frozen=True)
class Loaded:
    """Holds what only a loaded instance can tell about a model."""

    signature: Signature
    coverage: Coverage | None
    splits_outputs: bool = False
    """It gives each request's outputs apart, so they need not have a row for each input row."""

    @classmethod
    def of(cls, instance: Instance) -> "Loaded":
        coverage = getattr(instance, "coverage", None)
        return cls(instance.signature, coverage, hasattr(instance, "run_each"))


class NotStarted:
    """A runner's answer that it has not begun a batch. Each request runs later, alone."""


@dataclass(frozen=True)
class WorkerLost:
    """A runner's answer that its worker ended, and left these requests with no response."""

    error: ServingError
    requests: list[Request]
    was_shared: bool
    """The worker was running more than one request, so the culprit is unknown."""


RunResult: TypeAlias = BatchOutcome | NotStarted | WorkerLost | None
"""None if the runner finishes the requests itself, as it must for streamed responses."""
RunDone: TypeAlias = Callable[[RunResult], None]


class Runner(Protocol):
    """Runs the batches that a scheduler gives it."""

    label: str
    """For a model's runner, the device, as `/status` names it."""

    @property
    def free(self) -> int:
        """How many more batches it can take now."""

    @property
    def busy(self) -> int:
        """How many batches its worker is running."""

    def run(self, batch: list[Request], done: RunDone) -> None:
        """Calls `done` once, perhaps before this returns. It retries nothing itself."""


class DeviceRunner(Runner, Protocol):
    """Runs a model's instances on one device."""

    instances: int
    errors: int
    """Crashes, hangs and card failures so far."""

    @property
    def state(self) -> RunnerState: ...

    @property
    def fault(self) -> str | None:
        """Why it is not up."""

    def run(self, batch: list[Request], done: RunDone) -> None:
        self.start([each.inputs for each in batch], done, wanted_by(batch))

    async def load(self) -> Loaded: ...

    def start(self, parts: Sequence[Tensors], done: Done, wanted: Collection[str] = ()) -> None:
        """Run `parts`, joined along their first axis. `done` may be called before this returns.

        If `wanted` names any outputs, the others may come with rows but no values.
        """

    async def enter_service(self, known_good: Tensors | None, notify: Callable[[], None]) -> None:
        """Warm every instance, and from now on recover from faults, notifying of each change."""

    async def stop(self) -> None: ...


async def run_once(start: Callable[[Sequence[Tensors], Done], None], inputs: Tensors) -> Outcome:
    done: asyncio.Future[BatchOutcome] = asyncio.get_running_loop().create_future()
    start([inputs], lambda result: None if done.done() else done.set_result(result))
    outcome = await done
    return outcome[0] if isinstance(outcome, list) else outcome


def as_serving_error(error: Exception, cause: Cause) -> ServingError:
    """Engines raise ServingError. Anything else is a surprise, worth its traceback in the log."""
    if isinstance(error, ServingError):
        return error
    if isinstance(error, OSError) and is_shortage(error):
        return cannot("go on", error)
    if isinstance(error, FileNotFoundError):
        return ServingError(cause, f"{error.filename} is missing")
    log.error("unexpected error in an engine", extra={"traceback": redacted_traceback(error)})
    return ServingError(cause, f"{type(error).__name__}: {one_line(error)}")
