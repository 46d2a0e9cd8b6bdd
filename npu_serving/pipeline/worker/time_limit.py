"""A limit on how long a user's function may run."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from typing import Any

_SECONDS_TO_UNWIND = 5


class OutOfTime(BaseException):
    """Not an Exception, so that users' handlers let it pass."""


def call_within(seconds: float, work: Callable[[], Any], if_stuck: Callable[[], None]) -> Any:
    """Raises OutOfTime, both here and inside `work`, which meets it at its next line of Python."""
    result: Future[Any] = Future()

    def run() -> None:
        with suppress(OutOfTime):
            try:
                result.set_result(work())
            except BaseException as error:
                if not result.done():
                    result.set_exception(error)

    thread = threading.Thread(target=copy_context().run, args=[run], daemon=True)
    thread.start()
    if wait([result], seconds).done:
        return result.result()
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(OutOfTime)
    )
    threading.Thread(target=_watch, args=[thread, if_stuck], daemon=True).start()
    raise OutOfTime


def _watch(thread: threading.Thread, if_stuck: Callable[[], None]) -> None:
    thread.join(_SECONDS_TO_UNWIND)
    if thread.is_alive():
        if_stuck()
