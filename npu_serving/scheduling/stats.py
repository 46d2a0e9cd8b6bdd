"""Plain counters, cheap to add to, that `/metrics` and `/status` read."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from npu_serving.core.errors import Cause
from npu_serving.core.request import Request
from npu_serving.scheduling.traffic import Traffic


@dataclass(slots=True)
class RunStats:
    """What one model's engines have done."""

    batches: Counter[str] = field(default_factory=Counter)
    """By device."""
    requests: int = 0
    seconds: float = 0.0
    retried: int = 0
    answered_in_fp32: int = 0
    """Requests with values that fp16 cannot hold."""
    observe: Callable[[Sequence[Request], float, float], None] | None = None
    """Told of each batch that succeeds, with its start and its end."""
    traffic: Traffic | None = None
    """None where the batches are formed, and so counted, further up."""


@dataclass(slots=True)
class CallStats:
    """How the calls at one door have ended."""

    succeeded: int = 0
    microseconds: int = 0
    """Spent on those that succeeded."""
    failed: Counter[Cause] = field(default_factory=Counter)
