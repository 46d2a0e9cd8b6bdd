"""Writes standard output and error so that their reader never blocks a server or its workers."""

import atexit
import io
import os
import select
import stat
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from npu_serving.core import dropped_lines
from npu_serving.core.log_queue import LogQueue, flush_queues, in_pieces

STDOUT, STDERR = 1, 2
_NAMES = {STDOUT: "stdout", STDERR: "stderr"}
_PIPE_BYTES = 1 << 16


def _write(descriptor: int, lines: Sequence[bytes]) -> None:
    # A pipe mixes longer writes with those of other processes.
    for data in in_pieces(lines, select.PIPE_BUF):
        try:
            while data:
                try:
                    data = data[os.write(descriptor, data) :]
                except BlockingIOError:
                    select.select([], [descriptor], [])
        except OSError:
            dropped_lines.add(data.count(b"\n"))


_queues = {descriptor: LogQueue(partial(_write, descriptor)) for descriptor in _NAMES}
_relays: dict[int, "_Relay"] = {}


class _Queued(io.RawIOBase):
    def __init__(self, descriptor: int, keeps_pace: bool) -> None:
        self._descriptor, self.name = descriptor, f"<{_NAMES[descriptor]}>"
        self._keeps_pace = keeps_pace

    def write(self, data: Any) -> int:
        if line := bytes(data):
            _queues[self._descriptor].put(line, self._keeps_pace)
        return len(line)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)


class _Relay:
    """A pipe that is always read. Engines and drivers print past Python's streams."""

    def __init__(self, queue: LogQueue) -> None:
        self._queue, self._owner = queue, os.getpid()
        self._read_end, self.write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        threading.Thread(target=self._run, name="npu_serving-relay", daemon=True).start()
        atexit.register(self._pass_on)

    def _run(self) -> None:
        (waiting := select.poll()).register(self._read_end, select.POLLIN)
        while waiting.poll():
            self._pass_on()

    def _pass_on(self) -> None:
        with suppress(BlockingIOError):
            if os.getpid() == self._owner:
                self._queue.put(os.read(self._read_end, _PIPE_BYTES))


def never_block_server() -> None:
    """From now on, logs and Python's streams are written from threads."""
    if not LogQueue.is_on:
        dropped_lines.share_with_workers()
        _use_queues(keeps_pace=False)


def never_block_worker() -> None:
    """The same, if this process is a server's worker."""
    if not LogQueue.is_on and dropped_lines.join_server():
        _use_queues(keeps_pace=True)


def for_workers(descriptor: int) -> int | None:
    """What a worker gets as that stream. None is our own, which has no reader to wait for."""
    with suppress(OSError):
        mode = os.fstat(descriptor).st_mode
        has_reader = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(descriptor)
        if LogQueue.is_on and has_reader and descriptor not in _relays:
            _relays[descriptor] = _Relay(_queues[descriptor])
    return _relays[descriptor].write_end if descriptor in _relays else None


def to_stderr(line: bytes) -> None:
    with suppress(OSError, ValueError):
        if sys.stderr is not sys.__stderr__:
            print(line.decode(), end="", file=sys.stderr, flush=True)
        elif sys.stderr:
            # Past the stream's buffer: what a full disk left in it would fail the exit.
            _queues[STDERR].put(line)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    flush_queues()


def _use_queues(keeps_pace: bool) -> None:
    flush_streams()
    LogQueue.is_on = True
    with suppress(OSError):
        if os.path.sameopenfile(STDOUT, STDERR):  # One queue keeps their lines in order.
            _queues[STDOUT] = _queues[STDERR]
    for descriptor, name in _NAMES.items():
        if (usual := getattr(sys, name)) and usual is getattr(sys, f"__{name}__"):
            raw: Any = _Queued(descriptor, keeps_pace)
            stream = io.TextIOWrapper(raw, usual.encoding, usual.errors, line_buffering=True)
            setattr(sys, name, stream)
            setattr(sys, f"__{name}__", stream)


atexit.register(flush_streams)
