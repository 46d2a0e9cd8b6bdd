"""Runs steps that feed each other. Each starts as soon as the values that it needs exist."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

from npu_serving.core.errors import Cause, ServingError, bad_setup
from npu_serving.core.request import Outcome, Request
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
    forks: bool = False
    """It gives many replies, to `on_reply`. The steps after it run once for each."""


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
        fork = next((step for step in steps if step.forks), None)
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
            elif step.forks and step is not fork:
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


class _ForkedRun:
    def __init__(self, request: Request, fork: GraphStep, after: Graph) -> None:
        self._request = request
        self._fork = fork
        self._after = after
        self._values: Tensors = request.inputs
        self._order = InOrder()

    def start(self, before: Graph) -> None:
        before.submit(self._request.derive(self._values, self._reach_fork))

    def _reach_fork(self, outcome: Outcome) -> None:
        if isinstance(outcome, ServingError):
            self._request.finish(outcome)
            return
        self._values = {**self._values, **outcome}
        call = self._request.derive(self._values, partial(self._branch, True))
        call.on_reply = partial(self._branch, False)
        self._fork.submit(call)

    def _branch(self, is_last: bool, outcome: Outcome) -> None:
        """Branches end in the order that they began, so the last one's end is the request's."""
        branch = self._request.derive(self._values, self._request.finish if is_last else self._send)
        branch.on_reply = self._send
        self._order.keep_order_of([branch])
        if isinstance(outcome, ServingError) or not outcome:
            branch.finish(outcome)
        else:
            branch.inputs = {**self._values, **outcome}
            self._after.submit(branch)

    def _send(self, outcome: Outcome) -> None:
        if outcome and self._request.on_reply:
            self._request.on_reply(outcome)
