"""Runs steps that feed each other. Each starts as soon as the values that it needs exist."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

from npu_serving.core.errors import Cause, ServingError, bad_setup
from npu_serving.core.request import Caller, Outcome, Request
from npu_serving.core.tenants import tenant_of
from npu_serving.core.tensors import Tensors
from npu_serving.scheduling.ordering import InOrder


@dataclass(frozen=True)
class GraphStep:
    """Describes one step of a graph: the values that it needs, and where its request is sent."""

    needs: tuple[str, ...]
    submit: Callable[[Request], None]
    """Its outcome names the values that it gives. A step that never gets its own is skipped."""
    gives: tuple[str, ...] = ()
    """Needed only in a graph that forks."""
    window: Callable[[], float] | None = None
    """Set if it forks: it gives many replies, to `on_reply`, and the steps after it run once for
    each. This says how many of them may be under way before the step must wait."""


def in_order(follows: Mapping[str, Sequence[str]], kind: str) -> list[str]:
    """The names, each after those that it follows."""
    try:
        return list(TopologicalSorter(follows).static_order())
    except CycleError as error:
        cycle = " -> ".join(map(repr, error.args[1]))
        raise bad_setup(f"the {kind} form a cycle: {cycle}") from None


class Graph:
    """Runs the steps of an ensemble, a chain or a pipeline for each request.

    `steps` come each after those that feed it. The values named in `results` are the response.
    """

    def __init__(self, steps: Sequence[GraphStep], results: Sequence[str]) -> None:
        self.steps = steps
        self.results = results
        fork = next((step for step in steps if step.window), None)
        self._parts = fork and self._split_at(fork)

    def submit(self, request: Request) -> None:
        """The first error ends the request, and no further step starts."""
        if self._parts:
            before, fork, after = self._parts
            _ForkedRun(request, fork, after).start(before)
        else:
            _Run(self, request).advance(request.inputs)

    def _split_at(self, fork: GraphStep) -> tuple["Graph", GraphStep, "Graph"]:
        """Returns what runs once, the fork, and what runs for each of the fork's replies."""
        before, after, forked = [], [], set(fork.gives)
        for step in self.steps:
            if forked.intersection(step.needs):
                after.append(step)
                forked.update(step.gives)
            elif step.window and step is not fork:
                raise bad_setup("decoupled steps must follow one another, not run side by side")
            elif step is not fork:
                before.append(step)
        made = {name for step in before for name in step.gives}
        used = {*self.results, *(name for step in (fork, *after) for name in step.needs)}
        return Graph(before, sorted(made & used)), fork, Graph(after, self.results)


class _Run:
    __slots__ = ("_is_over", "_request", "_results", "_running", "_values", "_waiting")

    def __init__(self, graph: Graph, request: Request) -> None:
        self._request = request
        self._results = graph.results
        self._waiting = graph.steps
        self._values: dict[str, Any] = {}
        self._running = 1
        self._is_over = False

    def advance(self, outcome: Outcome) -> None:
        self._running -= 1
        if self._is_over:
            return
        if isinstance(outcome, ServingError):
            self._end(outcome)
            return
        values = self._values
        values.update(outcome)
        if all(name in values for name in self._results):
            self._end({name: values[name] for name in self._results})
        else:
            self._start_what_is_ready()

    def _start_what_is_ready(self) -> None:
        values = self._values
        ready: list[GraphStep] = []
        waiting: list[GraphStep] = []
        for step in self._waiting:
            (ready if all(name in values for name in step.needs) else waiting).append(step)
        self._waiting = waiting
        self._running += len(ready)
        if not self._running:
            missing = [name for name in self._results if name not in values]
            self._end(ServingError(Cause.ENGINE, f"no step gave {missing}: some were skipped"))
        for step in ready:
            if not self._is_over:
                inputs = {name: values[name] for name in step.needs}
                step.submit(self._request.derive(inputs, self.advance))

    def _end(self, outcome: Outcome) -> None:
        self._is_over = True
        self._request.finish(outcome)


class _ForkCaller:
    """Stands for the caller of a forked run, who has also gone once the run has failed."""

    def __init__(self, caller: Caller) -> None:
        self.tenant = tenant_of(caller)
        self.has_failed = False
        self._caller = caller

    @property
    def gone(self) -> bool:
        return self.has_failed or self._caller.gone


class _ForkedRun:
    """Runs a branch for each of a fork's replies. Branches end in the order that they began.

    The first error ends the request, after the replies of the branches before it.
    """

    def __init__(self, request: Request, fork: GraphStep, after: Graph) -> None:
        self._request = request
        self._caller = _ForkCaller(request.caller)
        self._fork = fork
        self._after = after
        self._values: Tensors = request.inputs
        self._order = InOrder()
        self._open_branches = 0

    def start(self, before: Graph) -> None:
        before.submit(self._request.derive(self._values, self._reach_fork))

    def _reach_fork(self, outcome: Outcome) -> None:
        if isinstance(outcome, ServingError):
            self._request.finish(outcome)
            return
        self._values = {**self._values, **outcome}
        call = self._request.derive(self._values, partial(self._branch, True))
        call.caller, call.on_reply = self._caller, partial(self._branch, False)
        call.room = self._room
        self._fork.submit(call)

    def _room(self, is_urgent: bool) -> float:
        assert self._fork.window
        room = self._request.room(is_urgent) if self._request.room else math.inf
        return room and min(room, self._fork.window() - self._open_branches)

    def _branch(self, is_last: bool, outcome: Outcome) -> None:
        if self._caller.has_failed or (self._caller.gone and not is_last):
            return
        self._open_branches += 1
        branch = self._request.derive(self._values, partial(self._end_branch, is_last))
        # A later fork's replies are held until it is this branch's turn. Their model does not
        # wait for that turn, since an earlier branch may need the same instance.
        branch.caller, branch.on_reply, branch.room = self._caller, self._send, self._request.room
        self._order.keep_order_of([branch])
        if isinstance(outcome, ServingError) or not outcome:
            branch.finish(outcome)
            return
        branch.inputs = {**self._values, **outcome}
        branch.is_mid_stream, branch.deadline = True, math.inf
        self._after.submit(branch)

    def _end_branch(self, is_last: bool, outcome: Outcome) -> None:
        self._open_branches -= 1
        if self._caller.has_failed:
            return
        self._caller.has_failed = isinstance(outcome, ServingError)
        if is_last or self._caller.has_failed:
            self._request.finish(outcome)
        else:
            self._send(outcome)

    def _send(self, outcome: Outcome) -> None:
        if outcome and self._request.on_reply and not self._caller.has_failed:
            self._request.on_reply(outcome)
