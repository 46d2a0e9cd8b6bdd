"""Opens a card for one thread. AscendCL and the device are shared, and reference-counted."""

import atexit
import ctypes
import logging
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from npu_serving.cann.acl import Acl, AclError
from npu_serving.cann.codes import WAIT_TIMED_OUT

log = logging.getLogger(__name__)

_POLL_MILLISECONDS = 500


def release(call: Callable[..., Any], *arguments: Any) -> None:
    """On a failed card these calls fail too, and the rest must still be made."""
    try:
        call(*arguments)
    except AclError as error:
        log.warning("while releasing the card: %s", error)


class _Process:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._acl: Acl | None = None
        self._users: Counter[int] = Counter()

    def enter(self, runtime_id: int) -> Acl:
        with self._lock:
            if self._acl is None:
                acl = Acl()
                acl.init()
                self._acl = acl
                # Older toolkits cannot start again after aclFinalize, so it waits for the exit.
                atexit.register(self._finalize, acl)
            if not self._users[runtime_id]:
                self._acl.aclrtSetDevice(runtime_id)
            self._users[runtime_id] += 1
            return self._acl

    def leave(self, acl: Acl, runtime_id: int) -> None:
        with self._lock:
            self._users[runtime_id] -= 1
            if not self._users[runtime_id]:
                release(acl.aclrtResetDevice, runtime_id)

    def _finalize(self, acl: Acl) -> None:
        if not self._users.total():
            release(acl.aclFinalize)


_process = _Process()


class AclSession:
    """Holds a context and a stream on a card. `cleanup` destroys whichever were made."""

    def __init__(self, runtime_id: int, cleanup: ExitStack) -> None:
        self.acl = acl = _process.enter(runtime_id)
        cleanup.callback(_process.leave, acl, runtime_id)
        self._context, self.stream = ctypes.c_void_p(), ctypes.c_void_p()
        acl.aclrtCreateContext(self._context, runtime_id)
        cleanup.callback(release, acl.aclrtDestroyContext, self._context)
        acl.aclrtCreateStream(self.stream)
        cleanup.callback(release, acl.aclrtDestroyStream, self.stream)

    def make_current(self) -> None:
        self.acl.aclrtSetCurrentContext(self._context)

    def wait(self) -> None:
        self.acl.aclrtSynchronizeStream(self.stream)

    def wait_unless(self, should_stop: Callable[[], bool]) -> bool:
        """Waits for the stream and returns True, or drops its work and returns False.

        aclrtStreamAbort would be quicker, but the 310P and the first 910 do not have it.
        """
        while self.can_stop_waiting:
            try:
                self.acl.aclrtSynchronizeStreamWithTimeout(self.stream, _POLL_MILLISECONDS)
                return True
            except AclError as error:
                if error.code != WAIT_TIMED_OUT:
                    raise
            if should_stop():
                self.acl.aclrtDestroyStreamForce(self.stream)
                self.stream.value = None
                self.acl.aclrtCreateStream(self.stream)
                return False
        self.wait()
        return True

    @cached_property
    def can_stop_waiting(self) -> bool:
        calls = ("aclrtSynchronizeStreamWithTimeout", "aclrtDestroyStreamForce")
        return all(map(self.acl.has, calls))
