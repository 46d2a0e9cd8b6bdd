"""Runs steps that feed each other. Each starts as soon as the values that it needs exist."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import Outcome, Request


@dataclass(frozen=True)
class GraphStep:
    needs: tuple[str, ...]
    submit: Callable[[Request], None]
    """Its outcome names the values that it gives. A step that never gets its own is skipped."""
    gives: tuple[str, ...] = ()
    """Needed only in a graph that forks."""


def in_order(follows: Mapping[str, Sequence[str]], kind: str) -> list[str]:
    """The names, each after those that it follows."""
    try:
        return list(TopologicalSorter(follows).static_order())
    except CycleError as error:
        cycle = " -> ".join(map(repr, error.args[1]))
        raise ServingError(Cause.BAD_SETUP, f"the {kind} form a cycle: {cycle}") from None


class Graph:
    def __init__(self, steps: Sequence[GraphStep], results: Sequence[str]) -> None:
        self.steps = steps
        self.results = results

    def submit(self, request: Request) -> None:
        """The first error ends the request, and no further step starts."""
        _Run(self, request).advance(request.inputs)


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
