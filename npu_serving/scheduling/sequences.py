"""Implements Triton's sequence batching. A sequence keeps one slot of one runner until it ends."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from npu_serving.core.errors import Cause, ServingError, invalid, quoted
from npu_serving.core.request import (
    NO_OPTIONS,
    Attempt,
    BatchLayout,
    InternalCaller,
    Outcome,
    Request,
    RequestOptions,
    why_unwanted,
)
from npu_serving.core.tenants import tenant_of
from npu_serving.core.tensors import STRING, Array, Shape, Tensors
from npu_serving.runtime.runner import Runner
from npu_serving.scheduling.policy import SWEEP_SECONDS, BatchRule, Policy


@dataclass(frozen=True)
class Signal:
    """Names a control input, and holds its values for false and true."""

    name: str
    false_true: tuple[Array, Array]


@dataclass(frozen=True)
class SequenceState:
    """Names an output that becomes an input of the sequence's next request."""

    input: str
    output: str
    initial: Array


@dataclass(frozen=True)
class Controls:
    """Makes the inputs that the server adds to a sequence's request: signals and state."""

    shape: Shape = (1,)
    """Of one request's signal."""
    signals: Mapping[str, Signal] = field(default_factory=dict)
    """By kind: start, end or ready."""
    id_input: tuple[str, np.dtype[Any]] | None = None
    states: Sequence[SequenceState] = ()

    def check(self, options: RequestOptions, model: str) -> None:
        """5 and "5" are two sequences, which a model could not tell apart by its control input."""
        is_text = isinstance(options.sequence, str)
        if self.id_input and (self.id_input[1] == STRING) != is_text:
            wanted, given = ("number", "string") if is_text else ("string", "number")
            raise invalid(
                f"sequence batching control {self.id_input[0]!r} of model {model!r} takes a "
                f"{wanted}, but the request's sequence_id is a {given}"
            )

    def first_state(self) -> dict[str, Array]:
        return {state.input: state.initial for state in self.states}

    def next_state(self, outputs: Tensors) -> dict[str, Array]:
        """Copies, since a view would keep its whole batch alive."""
        return {s.input: outputs[s.output].copy() for s in self.states if s.output in outputs}

    def tensors(self, options: RequestOptions, is_ready: bool) -> dict[str, Array]:
        raised = {"start": options.starts, "end": options.ends, "ready": is_ready}
        tensors = {each.name: each.false_true[raised[kind]] for kind, each in self.signals.items()}
        if self.id_input:
            name, dtype = self.id_input
            if dtype == STRING:
                tensors[name] = np.full(self.shape, str(options.sequence or "").encode(), STRING)
            else:
                tensors[name] = np.full(self.shape, options.sequence, np.uint64).astype(dtype)
        return tensors


@dataclass(frozen=True)
class SequenceRule:
    """Holds a config's settings for sequence batching."""

    slots: int
    """For each instance."""
    idle_seconds: float
    capacity: int
    """Requests that may wait, over all sequences."""
    batches: BatchRule
    keeps_rows: bool = False
    """The direct strategy: a slot is a row of the batch, and idle rows get filler."""
    least_rows: int = 1
    """Under the direct strategy, how many rows a batch waits for."""


@dataclass(eq=False)
class _Sequence:
    id: int | str
    tenant: bytes
    idle_since: float
    waiting: deque[Request] = field(default_factory=deque)
    state: dict[str, Array] = field(default_factory=dict)
    place: tuple[Runner, int] | None = None
    """Its instance and its slot."""
    is_running: bool = False


class SequencePolicy(Policy):
    """Gives each sequence a slot, and forms batches from the next request of each."""

    def __init__(
        self, model: str, rule: SequenceRule, controls: Controls, runners: Sequence[Runner]
    ) -> None:
        super().__init__(f"model {model!r}")
        self._model = model
        self._rule = rule
        self._controls = controls
        self.open: dict[int | str, _Sequence] = {}
        """Those whose last request has not come."""
        self._slots: dict[Runner, dict[int, _Sequence]] = {each: {} for each in runners}
        self._running: set[Runner] = set()
        """Until `release`, the states that a runner's batch gives may not have been kept yet."""
        self._backlog: deque[_Sequence] = deque()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, request: Request, now: float) -> None:
        options = request.options
        sequence = self.open.get(options.sequence)
        if sequence and self._has_idled(sequence, now):
            self._close(sequence)
            sequence = None
        tenant = tenant_of(request.caller)
        self._check(request, is_known=sequence is not None and sequence.tenant == tenant)
        if sequence is None:
            sequence = self.open[options.sequence] = _Sequence(options.sequence, tenant, now)
            self._backlog.append(sequence)
        if options.ends:
            del self.open[options.sequence]
        request.queued_at = now
        sequence.waiting.append(request)
        self._count += 1
        self._check_at = min(self._check_at, now + min(options.timeout or math.inf, SWEEP_SECONDS))

    def expire(self, now: float) -> None:
        self._delayed_until = math.inf
        if now >= self._check_at:
            for sequence in self._all():
                if error := self._why_over(sequence, now):
                    self._close(sequence, error)
            self._check_at = now + SWEEP_SECONDS if self._all() else math.inf
        self._assign_slots()

    def take(self, runner: Runner, now: float) -> list[Request]:
        if runner in self._running:
            return []
        for sequence in list(self._slots[runner].values()):
            if sequence.waiting and (error := why_unwanted(sequence.waiting[0], now, self.subject)):
                self._close(sequence, error)
        ready = [each for each in self._slots[runner].values() if each.waiting]
        ready.sort(key=lambda each: each.waiting[0].queued_at)
        if not ready:
            return []
        for sequence in ready:
            self._describe_next(sequence)
        batch = self._by_slot(ready, now) if self._rule.keeps_rows else self._by_age(ready, now)
        if batch:
            self._running.add(runner)
        return batch

    def release(self, runner: Runner, now: float) -> None:
        self._running.discard(runner)
        for sequence in self._slots[runner].values():
            if sequence.is_running:
                sequence.is_running, sequence.idle_since = False, now

    def due_at(self) -> float:
        return min(self._check_at, self._delayed_until)

    def take_all(self) -> list[Request]:
        sequences, self._count = self._all(), 0
        for sequence in sequences:
            self._close(sequence)
        return [request for sequence in sequences for request in sequence.waiting]

    def lose(self, runner: Runner, error: ServingError) -> None:
        """What the instance remembered is gone, so its sequences must not go on."""
        for sequence in list(self._slots[runner].values()):
            self._close(sequence, error)

    def _check(self, request: Request, is_known: bool) -> None:
        options, subject = request.options, f"inference request to model {self._model!r}"
        if not options.sequence:
            raise invalid(f"{subject} must specify a non-zero or non-empty correlation ID")
        if request.layout.rows != 1:
            raise invalid(f"{subject} must specify batch-size 1, as each step of a sequence does")
        if not (is_known or options.starts):
            raise invalid(
                f"{subject}, for sequence {quoted(options.sequence)}, must specify the START flag "
                "on the first request of the sequence; one that has idled too long is forgotten"
            )
        # Keys cannot each have the same id, since a model may keep its own state by that id.
        if not is_known and options.sequence in self.open:
            message = f"{subject}: sequence {quoted(options.sequence)} is in use; choose another id"
            raise ServingError(Cause.ALREADY_EXISTS, message)
        self._controls.check(options, self._model)
        if self._count >= self._rule.capacity and not request.is_mid_stream:
            raise ServingError(
                Cause.OVERLOADED,
                f"Exceeds maximum queue size: {self._count} requests already wait for model "
                f"{self._model!r} (--max_queue_size); try again later",
            )

    def _all(self) -> list[_Sequence]:
        placed = [each for slots in self._slots.values() for each in slots.values()]
        return [*placed, *self._backlog]

    def _has_idled(self, sequence: _Sequence, now: float) -> bool:
        is_idle = not (sequence.waiting or sequence.is_running)
        return is_idle and now - sequence.idle_since >= self._rule.idle_seconds

    def _why_over(self, sequence: _Sequence, now: float) -> ServingError | None:
        """A step that is dropped would spoil the later ones, so it ends its whole sequence."""
        if self._has_idled(sequence, now):
            return ServingError(Cause.UNAVAILABLE, "the sequence idled too long")
        for request in sequence.waiting:
            timeout = math.inf if sequence.place else request.options.timeout or math.inf
            if now >= request.queued_at + timeout:
                message = "timeout of the corresponding sequence has been expired"
                return ServingError(Cause.UNAVAILABLE, f"{message}: no slot came free")
            if error := why_unwanted(request, now, self.subject):
                return error
        return None

    def _close(self, sequence: _Sequence, error: ServingError | None = None) -> None:
        if self.open.get(sequence.id) is sequence:
            del self.open[sequence.id]
        if sequence.place:
            del self._slots[sequence.place[0]][sequence.place[1]]
        else:
            self._backlog.remove(sequence)
        if error:
            self.refusals += [(request, error) for request in sequence.waiting]
            self._count -= len(sequence.waiting)

    def _assign_slots(self) -> None:
        while self._backlog:
            usable = [runner for runner in self._slots if runner.free or runner.busy]
            runner = min(usable, key=lambda each: len(self._slots[each]), default=None)
            if runner is None or len(slots := self._slots[runner]) >= self._rule.slots:
                return
            slot = next(each for each in range(self._rule.slots) if each not in slots)
            slots[slot] = sequence = self._backlog.popleft()
            sequence.place = (runner, slot)

    def _describe_next(self, sequence: _Sequence) -> None:
        """Rows can be joined only if their states have the same shapes too."""
        request = sequence.waiting[0]
        if request.options.starts:
            sequence.state = self._controls.first_state()
        if sequence.state and request.layout.batch_key is not None:
            tensors = sorted({**request.inputs, **sequence.state}.items())
            request.layout = BatchLayout(1, tuple((name, each.shape) for name, each in tensors))

    def _by_age(self, ready: list[_Sequence], now: float) -> list[Request]:
        count, due = self._rule.batches.form((each.waiting[0] for each in ready), now)
        if not count:
            self._delayed_until = min(self._delayed_until, due)
        return [self._step(each) for each in ready[:count]]

    def _by_slot(self, ready: list[_Sequence], now: float) -> list[Request]:
        oldest = ready[0].waiting[0]
        alike = [
            each for each in ready if each.waiting[0].layout.batch_key == oldest.layout.batch_key
        ]
        due = oldest.queued_at + self._rule.batches.delay
        if len(alike) < self._rule.least_rows and now < due:
            self._delayed_until = min(self._delayed_until, due)
            return []
        steps = {each.place[1]: self._step(each) for each in alike if each.place}
        example = next(iter(steps.values()))
        return [steps.get(slot) or self._filler(example) for slot in range(max(steps) + 1)]

    def _step(self, sequence: _Sequence) -> Request:
        request = sequence.waiting.popleft()
        self._count -= 1
        sequence.is_running = True
        if request.options.ends:
            self._close(sequence)
        signals = self._controls.tensors(request.options, is_ready=True)
        return replace(
            request,
            inputs={**request.inputs, **sequence.state, **signals},
            finish=partial(self._remember, sequence, request.finish),
            on_reply=request.on_reply and partial(self._remember, sequence, request.on_reply),
            attempt=Attempt.ONLY,
        )

    def _remember(
        self, sequence: _Sequence, send: Callable[[Outcome], None], outcome: Outcome
    ) -> None:
        if not isinstance(outcome, ServingError):
            sequence.state |= self._controls.next_state(outcome)
        send(outcome)

    def _filler(self, example: Request) -> Request:
        blanks = {
            name: np.full_like(each, b"" if each.dtype == STRING else 0)
            for name, each in example.inputs.items()
        }
        inputs = blanks | self._controls.tensors(NO_OPTIONS, is_ready=False)
        return Request(
            inputs, InternalCaller(), _ignore, math.inf, layout=example.layout, attempt=Attempt.ONLY
        )


def _ignore(outcome: Outcome) -> None:
    """Nobody asked for a filler's row."""
