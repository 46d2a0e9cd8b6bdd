"""Admits each inference call: checks that the server is open, and gives the call a deadline."""

from collections.abc import Callable
from dataclasses import dataclass, field

from npu_serving.core.errors import Cause, ServingError
from npu_serving.scheduling.stats import CallStats


@dataclass(slots=True)
class Admission:
    """Holds whether the server takes calls, and how long one may wait."""

    now: Callable[[], float]
    request_timeout: float
    is_open: bool = True
    is_leaving: bool = False
    """The server has been asked to stop, and says that it is not ready. It may still be open."""
    stats: CallStats = field(default_factory=CallStats)

    def deadline(self, callers_timeout: float | None) -> float:
        """Raises ServingError once the server is shutting down."""
        if not self.is_open:
            raise ServingError(Cause.UNAVAILABLE, "the server is shutting down")
        return self.now() + self.timeout_for(callers_timeout)

    def timeout_for(self, callers_timeout: float | None) -> float:
        """The seconds that a call may take."""
        if callers_timeout is None or callers_timeout > self.request_timeout:
            return self.request_timeout
        return callers_timeout
