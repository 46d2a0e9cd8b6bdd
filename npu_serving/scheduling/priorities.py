"""Implements Triton's default and dynamic batching: a queue for each priority level."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import BatchLayout, Request
from npu_serving.runtime.runner import Runner
from npu_serving.scheduling.policy import SWEEP_SECONDS, BatchRule, Policy


@dataclass(frozen=True)
class QueueRule:
    """Holds the limits of one priority level's queue."""

    capacity: int
    timeout: float = 0.0
    """0 is none."""
    delays: bool = False
    """A request that times out moves to the back, and is not refused."""
    may_override: bool = False

    def timeout_of(self, request: Request) -> float:
        asked = request.options.timeout if self.may_override else 0
        return min(asked or math.inf, self.timeout or math.inf)


@dataclass
class _Level:
    rule: QueueRule
    timely: deque[Request] = field(default_factory=deque)
    late: deque[Request] = field(default_factory=deque)

    def __len__(self) -> int:
        return len(self.timely) + len(self.late)


@dataclass(frozen=True)
class PriorityLevels:
    """Holds the number of priority levels, and the rule of each."""

    usual: QueueRule
    count: int = 0
    default: int = 0
    own: Mapping[int, QueueRule] = field(default_factory=dict)


class PriorityPolicy(Policy):
    """Forms batches from the highest priority down, and applies each level's timeout."""

    def __init__(self, model: str, rule: BatchRule, levels: PriorityLevels) -> None:
        super().__init__(f"model {model!r}")
        self._rule = rule
        self._rules = levels
        self._levels: dict[int, _Level] = {}
        """Highest priority, which is the lowest number, first."""
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, request: Request, now: float) -> None:
        rules, priority = self._rules, request.options.priority
        number = priority if 0 < priority <= rules.count else rules.default
        level = self._levels.get(number)
        if level is None:
            level = _Level(rules.own.get(number, rules.usual))
            in_use = {each: kept for each, kept in self._levels.items() if kept}
            self._levels = dict(sorted({**in_use, number: level}.items()))
        if len(level) >= level.rule.capacity and not request.is_mid_stream:
            raise ServingError(
                Cause.OVERLOADED,
                f"Exceeds maximum queue size: {len(level)} requests already wait for "
                f"{self.subject}; try again later",
            )
        request.queued_at = now
        level.timely.append(request)
        self._count += 1
        wait = min(level.rule.timeout_of(request), SWEEP_SECONDS)
        self._check_at = min(self._check_at, now + wait)

    def expire(self, now: float) -> None:
        self._delayed_until = math.inf
        if now < self._check_at:
            return
        self._check_at = now + SWEEP_SECONDS
        for level in self._levels.values():
            level.late = deque(self._still_wanted(level.late, now))
            wanted = self._still_wanted(level.timely, now)
            level.timely = deque(each for each in wanted if self._is_timely(level, each, now))
        self._count = sum(map(len, self._levels.values()))
        if not self._count:
            self._check_at = math.inf

    def take(self, runner: Runner, now: float) -> list[Request]:
        while self._count:
            count, due = self._rule.form(chain.from_iterable(self._queues()), now)
            if not count:
                self._delayed_until = due
                break
            if batch := self._still_wanted(self._remove(count), now):
                return batch
        return []

    def take_all(self) -> list[Request]:
        return self._remove(self._count)

    def group_size(self, layout: BatchLayout, count: int) -> int:
        return self._rule.leaving_at_once(layout.rows, count)

    def _queues(self) -> Iterator[deque[Request]]:
        for level in self._levels.values():
            yield level.timely
            yield level.late

    def _remove(self, count: int) -> list[Request]:
        removed: list[Request] = []
        for queue in self._queues():
            removed += [queue.popleft() for _ in range(min(count - len(removed), len(queue)))]
        self._count -= count
        return removed

    def _is_timely(self, level: _Level, request: Request, now: float) -> bool:
        times_out = request.queued_at + level.rule.timeout_of(request)
        if now < times_out:
            self._check_at = min(self._check_at, times_out)
        elif level.rule.delays:
            level.late.append(request)
        else:
            message = f"Request timeout expired while it waited for {self.subject}"
            self.refusals.append((request, ServingError(Cause.UNAVAILABLE, message)))
        return now < times_out
