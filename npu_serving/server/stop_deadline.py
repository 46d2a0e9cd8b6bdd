"""Ends the process once a stop has used up its grace period, whatever is stuck."""

import faulthandler
import logging
import math
import os
import signal
import socket
import threading
import time
from contextlib import suppress

from npu_serving.core.log_queue import flush_queues

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_CLEAN_UP_SECONDS = 5
_LAST_LINE_SECONDS = 1
_NO_SIGNAL = b"\0"


class StopDeadline:
    """Times a stop in a thread of its own, since the event loop may be what is stuck."""

    def __init__(self, drain_seconds: float) -> None:
        self._drain_seconds = drain_seconds
        self._drained_at = self._unloaded_at = math.inf
        self._heard, self._tell = socket.socketpair()
        self._tell.setblocking(False)

    def watch(self) -> None:
        """Call it once the loop handles signals. Each is then passed on to the loop."""
        self._loops = os.dup(signal.set_wakeup_fd(self._tell.fileno()))
        self._nowhere = os.open(os.devnull, os.O_WRONLY)
        threading.Thread(target=self._run, name="npu_serving-stop", daemon=True).start()

    def limit_unloading(self, seconds: float) -> None:
        """A stop that had no requests to wait for need not take all of its time."""
        self._unloaded_at = time.monotonic() + seconds
        with suppress(OSError):
            self._tell.send(_NO_SIGNAL)

    def _run(self) -> None:
        while (left := self._seconds_left()) > _LAST_LINE_SECONDS:
            if left < math.inf:
                # This timer needs no GIL, which a stuck thread may take and keep.
                faulthandler.dump_traceback_later(left + 0.5, exit=True, file=self._nowhere)
                self._heard.settimeout(left - _LAST_LINE_SECONDS)
            with suppress(TimeoutError):
                self._take(self._heard.recv(1))
        log.warning(
            "the stop has used up its time, so the server ends now; "
            "--exit_timeout_secs gives requests and models longer"
        )
        flush_queues()
        os._exit(0)

    def _take(self, signal_number: bytes) -> None:
        if signal_number[0] in STOP_SIGNALS:
            seconds = self._drain_seconds if self._drained_at == math.inf else 0
            self._drained_at = min(self._drained_at, time.monotonic() + seconds)
        if signal_number != _NO_SIGNAL:
            with suppress(OSError):
                os.write(self._loops, signal_number)

    def _seconds_left(self) -> float:
        if self._drained_at == math.inf:
            return math.inf
        return min(self._drained_at, self._unloaded_at) + _CLEAN_UP_SECONDS - time.monotonic()
