"""Limits how many requests are under way in something that has no such limit of its own."""

from collections.abc import Callable

from npu_serving.core.request import Outcome, Request
from npu_serving.runtime.runner import RunDone


class Limiter:
    """A runner that passes each request on, and is busy with it until it is finished."""

    def __init__(self, label: str, limit: int, submit: Callable[[Request], None]) -> None:
        self.label = label
        self.busy = 0
        self._limit = limit
        self._submit = submit

    @property
    def free(self) -> int:
        return self._limit - self.busy

    def run(self, batch: list[Request], done: RunDone) -> None:
        [request] = batch
        finish = request.finish

        def release(outcome: Outcome) -> None:
            self.busy -= 1
            done(None)
            finish(outcome)

        self.busy += 1
        request.finish = release
        self._submit(request)
