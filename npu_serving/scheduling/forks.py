"""A graph with steps that reply many times. What follows such a step runs once for each reply."""

from collections.abc import Callable, Sequence
from functools import partial

from npu_serving.core.errors import ServingError, bad_setup
from npu_serving.core.request import Outcome, Request
from npu_serving.core.tensors import Tensors
from npu_serving.scheduling.graph import Graph, GraphStep
from npu_serving.scheduling.ordering import InOrder

Flow = Callable[[Request], None]


class Fork(GraphStep):
    """A step that gives its replies to `on_reply`."""


def flow_through(steps: Sequence[GraphStep], results: Sequence[str]) -> Flow:
    """`steps` come each after those that feed it."""
    fork = next((step for step in steps if isinstance(step, Fork)), None)
    if fork is None:
        return Graph(steps, results).submit
    before, after, forked = [], [], set(fork.gives)
    for step in steps:
        if forked.intersection(step.needs):
            after.append(step)
            forked.update(step.gives)
        elif isinstance(step, Fork) and step is not fork:
            raise bad_setup("decoupled steps must follow one another, not run side by side")
        elif step is not fork:
            before.append(step)
    made = {name for step in before for name in step.gives}
    used = {*results, *(name for step in (fork, *after) for name in step.needs)}
    first, rest = Graph(before, sorted(made & used)), flow_through(after, results)
    return lambda request: _Forking(request, fork, rest).start(first)


class _Forking:
    def __init__(self, request: Request, fork: GraphStep, rest: Flow) -> None:
        self._request = request
        self._fork = fork
        self._rest = rest
        self._values: Tensors = request.inputs
        self._order = InOrder()

    def start(self, first: Graph) -> None:
        first.submit(self._request.derive(self._values, self._reach_fork))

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
        self._order.enrol([branch])
        if isinstance(outcome, ServingError) or not outcome:
            branch.finish(outcome)
        else:
            branch.inputs = {**self._values, **outcome}
            self._rest(branch)

    def _send(self, outcome: Outcome) -> None:
        if outcome and self._request.on_reply:
            self._request.on_reply(outcome)
