"""Decodes and encodes large bodies in a thread, while the event loop serves other clients.

Jobs run one at a time, so that the memory that they work in does not add up.
"""

import asyncio
import sys
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from npu_serving.core.background import Tasks, in_background
from npu_serving.core.bounds import check_unencoded_size
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.pieces import MANY_VALUES
from npu_serving.core.request import Caller
from npu_serving.core.tensors import Tensors

_Result = TypeVar("_Result")
Fail = Callable[[Exception], None]
_SWITCH_SECONDS = 0.0005
"""The loop waits so long for the interpreter's lock at each of its callbacks."""
_RAW_VALUES_AS_ONE = 64
_TEXT_BYTES_AS_ONE = 16


class _OffloadedCall(NamedTuple):
    caller: Caller
    work: Callable[[], Any] | None
    use: Callable[[Any], None]
    fail: Fail
    size: int


class _Queue:
    def __init__(self) -> None:
        self.jobs: deque[_OffloadedCall] = deque()
        self.size = 0
        self._next_steps: list[_OffloadedCall] | None = None

    def add(self, job: _OffloadedCall) -> None:
        self.size += job.size
        _waiting[id(job.caller)] += 1
        (self.jobs if self._next_steps is None else self._next_steps).append(job)

    async def run(self) -> None:
        usual = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            while self.jobs:
                await self._run_first()
        finally:
            sys.setswitchinterval(usual)
            del _queues[asyncio.get_running_loop()]

    async def _run_first(self) -> None:
        job, result, failure = self.jobs.popleft(), None, None
        try:
            if job.work and job.caller.gone:
                raise ServingError(Cause.CANCELLED, "the request was cancelled")
            result = await (in_background(job.work) if job.work else asyncio.sleep(0))
        except Exception as error:
            failure = error
        finally:
            self.size -= job.size
            _waiting.subtract([key := id(job.caller)])
            if not _waiting[key]:
                del _waiting[key]
        self._next_steps = []
        try:
            _end(job, result, failure)
        except Exception as error:  # A bug, which must not strand the other jobs.
            asyncio.get_running_loop().call_exception_handler({"exception": error})
        # A request's next step comes before the requests that followed it.
        self.jobs.extendleft(reversed(self._next_steps))
        self._next_steps = None


_queues: dict[asyncio.AbstractEventLoop, _Queue] = {}
_waiting = Counter[int]()
"""Unfinished jobs, by the `id` of their caller."""
_tasks = Tasks()


def offload(
    caller: Caller,
    work: Callable[[], _Result] | None,
    use: Callable[[_Result], None],
    fail: Fail,
    outputs: Tensors | None = None,
) -> None:
    """Later calls `use` with the result on the loop, or `fail` with the error of either.

    A job with no `work` only keeps its place. `outputs` are those that it holds while it waits.
    """
    if (queue := _queues.get(loop := asyncio.get_running_loop())) is None:
        queue = _queues[loop] = _Queue()
        _tasks.start(queue.run())
    size = sum(each.nbytes for each in (outputs or {}).values())
    if size and queue.size:
        try:
            check_unencoded_size(queue.size + size)
        except ServingError as error:
            refusal = error
            work, use, size = None, lambda _: fail(refusal), 0
    queue.add(_OffloadedCall(caller, work, use, fail, size))


async def result_of(caller: Caller, work: Callable[[], _Result]) -> _Result:
    """`offload`, for a coroutine."""
    done: asyncio.Future[_Result] = asyncio.get_running_loop().create_future()

    def end(set_outcome: Callable[[Any], None], outcome: object) -> None:
        if not done.done():
            set_outcome(outcome)

    offload(caller, work, partial(end, done.set_result), partial(end, done.set_exception))
    return await done


def has_jobs(caller: Caller) -> bool:
    """If so, what it sends or gets next must wait in the same queue, to stay in order."""
    return bool(_waiting) and id(caller) in _waiting


def is_slow_to_encode(outputs: Tensors, raw_kinds: str) -> bool:
    """`raw_kinds` are the kinds of NumPy type that the reply only copies."""
    count = 0
    for each in outputs.values():
        kind = each.dtype.kind
        count += each.size // _RAW_VALUES_AS_ONE if kind in raw_kinds else each.size
        if kind == "O" and count <= MANY_VALUES:
            count += sum(map(len, each.flat)) // _TEXT_BYTES_AS_ONE
    return count > MANY_VALUES


def _end(job: _OffloadedCall, result: Any, failure: Exception | None) -> None:
    try:
        if failure is None:
            job.use(result)
    except Exception as error:
        failure = error
    if failure is not None:
        job.fail(failure)
        # Its frames hold the body, and through the thread's future they hold each other.
        failure.__traceback__ = failure.__context__ = None
