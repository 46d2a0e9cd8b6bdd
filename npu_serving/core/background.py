"""Runs blocking work beside the event loop, in threads that never delay a shutdown."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from npu_serving.core.children import interrupt_children

_Result = TypeVar("_Result")
_THREAD_NAME = "npu_serving-background"


async def in_background(work: Callable[..., _Result], *arguments: object) -> _Result:
    """As `asyncio.to_thread`, whose threads the interpreter would wait for at exit."""
    result: Future[_Result] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work(*arguments))
        except BaseException as error:
            result.set_exception(error)

    _start(contextvars.copy_context().run, run)
    return await asyncio.wrap_future(result)


def off_loop(work: Callable[..., object], *arguments: object) -> None:
    """For a finalizer, which runs in whichever thread drops the last reference."""
    try:
        asyncio.get_running_loop()
        _start(work, *arguments)
    except RuntimeError:  # This thread has no loop, or no other thread can be had.
        work(*arguments)


def _start(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name=_THREAD_NAME, daemon=True).start()


class Tasks:
    """Keeps tasks that nobody awaits. The loop itself would let them be collected."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def wait(self) -> None:
        await asyncio.gather(*self._running, return_exceptions=True)

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await self.wait()


async def end_background_work(patience: float) -> None:
    """End its child programs, and give it a moment to remove what they half wrote."""
    give_up = time.monotonic() + patience
    while time.monotonic() < give_up and any(t.name == _THREAD_NAME for t in threading.enumerate()):
        interrupt_children()
        await asyncio.sleep(0.02)
