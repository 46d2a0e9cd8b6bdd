"""A bounded queue that gives out batches. Unless told to linger, a batch is whatever has queued."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from npu_serving.core.request import Request


class Batcher:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._queue: deque[Request] = deque()

    def __len__(self) -> int:
        return len(self._queue)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._queue)

    @property
    def oldest(self) -> Request:
        return self._queue[0]

    def add(self, request: Request) -> bool:
        """False if the queue is full."""
        if len(self._queue) >= self.capacity:
            return False
        self._queue.append(request)
        return True

    def put_back(self, requests: Sequence[Request]) -> None:
        """Requests to run again keep their turn, and are never refused."""
        self._queue.extendleft(reversed(requests))

    def take(self) -> list[Request]:
        """The oldest request, and those of its kind that fit beside it."""
        queue = self._queue
        batch = [queue.popleft()]
        layout = batch[0].layout
        if layout.kind is None:
            return batch
        room = layout.max_rows - layout.rows
        other_kinds = []
        while queue and room > 0:
            layout_here = queue[0].layout
            if layout_here.kind != layout.kind:
                other_kinds.append(queue.popleft())
            elif layout_here.rows <= room:
                room -= layout_here.rows
                batch.append(queue.popleft())
            else:
                break  # Overtaking would starve large requests.
        self.put_back(other_kinds)
        return batch

    def remove_unwanted(self, now: float) -> list[Request]:
        """Those past their deadline, or whose caller has gone."""
        unwanted = [request for request in self._queue if not is_wanted(request, now)]
        if unwanted:
            removed = set(unwanted)
            self._queue = deque(request for request in self._queue if request not in removed)
        return unwanted

    def remove_all(self) -> list[Request]:
        requests = list(self._queue)
        self._queue.clear()
        return requests


@dataclass(frozen=True)
class QueueDelay:
    """How long the oldest request waits for others, and for how many in all."""

    seconds: float
    requests: int

    def due_at(self, queue: Batcher) -> float:
        is_full = len(queue) >= self.requests or queue.oldest.layout.kind is None
        return 0.0 if is_full else queue.oldest.queued_at + self.seconds


def is_wanted(request: Request, now: float) -> bool:
    return now < request.deadline and not request.caller.gone
