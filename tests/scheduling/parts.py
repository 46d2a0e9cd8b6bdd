"""A clock and a runner that a test drives by hand."""

from types import SimpleNamespace

import numpy as np

from npu_serving.core.request import BatchLayout, Request


class HandClock:
    def __init__(self):
        self.time = 0.0
        self._due = []

    def now(self):
        return self.time

    def soon(self, callback):
        self.later(0, callback)

    def later(self, delay, callback):
        self._due.append((self.time + delay, callback))

    def advance(self, seconds=0.0):
        self.time += seconds
        while ready := [entry for entry in self._due if entry[0] <= self.time]:
            self._due.remove(ready[0])
            ready[0][1]()


class HandRunner:
    def __init__(self, label="cpu", slots=1):
        self.label, self._slots = label, slots
        self.running = []

    @property
    def busy(self):
        return len(self.running)

    @property
    def free(self):
        return self._slots - self.busy

    def run(self, batch, done):
        self.running.append((np.concatenate([each.inputs["x"] for each in batch]), done))

    def finish(self, answer=lambda x: {"y": -x}):
        x, done = self.running.pop(0)
        done(answer(x))
        return x.tolist()


def request(*values, kind="same", max_rows=8, deadline=100.0):
    """Its outcomes collect in `caller.outcomes`."""
    caller = SimpleNamespace(gone=False, outcomes=[])
    layout = BatchLayout(len(values), kind, max_rows)
    return Request({"x": np.array(values)}, caller, caller.outcomes.append, deadline, layout=layout)


def outcome_of(request):
    [outcome] = request.caller.outcomes
    return outcome
