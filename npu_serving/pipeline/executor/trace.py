"""Writes each request's times as a Perfetto trace, or as the stock client's profile."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator, Sequence
from io import FileIO
from itertools import pairwise
from pathlib import Path
from typing import Any

import orjson

from npu_serving.core.log_queue import LogQueue
from npu_serving.pipeline.executor.context import PHASES, RequestContext

log = logging.getLogger(__name__)

_LARGEST_FILE = 256 << 20
_WRITE_SECONDS = 0.5
_ENDING = b"\n]\n"


class TraceFile:
    """Writes Chrome's JSON trace format. The file is complete after every write."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tracks: dict[str, int] = {}
        self._due: list[dict[str, Any]] = []
        self._file: FileIO | None = None
        self._has_ended = False
        self._queue = LogQueue(self._write)
        first = {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "pipeline"}}
        self._queue.put(b"[\n" + orjson.dumps(first))

    def add(self, context: RequestContext) -> None:
        if not self._has_ended:
            if not self._due:
                asyncio.get_running_loop().call_later(_WRITE_SECONDS, self.flush)
            self._due += self._events(context)

    def flush(self) -> None:
        due, self._due = self._due, []
        try:
            if due:
                self._queue.put(b"".join([b",\n" + orjson.dumps(event) for event in due]))
        except TypeError as error:
            self._end(error)

    def _events(self, context: RequestContext) -> Iterator[dict[str, Any]]:
        spans = context.spans or ()
        ids = {"pid": 1, "args": {"log_id": context.log_id, "data_id": context.data_id}}
        waits = [(f"wait for {each.op}", each.queued, each.marks[0]) for each in spans]
        whole = "request", context.arrived, time.monotonic()
        for at, (name, *times) in enumerate([whole, *waits]):
            # These overlap, so each is an asynchronous slice with an id of its own.
            common = {"name": name, "cat": "request", "id": context.data_id << 8 | at, "tid": 0}
            for edge, moment in zip("be", times, strict=True):
                yield {"ph": edge, "ts": moment * 1e6, **common, **ids}
        for span in spans:
            if span.thread not in self._tracks:
                self._tracks[span.thread] = len(self._tracks) + 1
                named = {"name": "thread_name", "args": {"name": span.thread}}
                yield {"ph": "M", "pid": 1, "tid": len(self._tracks), **named}
            for phase, (start, end) in zip(PHASES, pairwise(span.marks), strict=False):
                start, end = round(start * 1e6), round(end * 1e6)
                timing = {"ts": start, "dur": end - start, "tid": self._tracks[span.thread]}
                yield {"ph": "X", "name": f"{span.op} {phase}", **timing, **ids}

    def _write(self, events: Sequence[bytes]) -> None:
        if self._has_ended:
            return
        try:
            if self._file:
                self._file.seek(-len(_ENDING), os.SEEK_END)
            else:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self._path.open("wb", buffering=0)
                log.info("the trace goes to %s; open it at ui.perfetto.dev", self._path)
            self._file.write(b"".join([*events, _ENDING]))
            if self._file.tell() > _LARGEST_FILE:
                self._end("it has reached 256 MiB")
        except OSError as error:
            self._end(error.strerror)

    def _end(self, reason: object) -> None:
        self._has_ended = True
        if self._file:
            log.warning("the trace in %s ends here: %s", self._path, reason)
        else:
            log.warning("cannot write the trace to %s: %s. Serving goes on", self._path, reason)


def profile_text(context: RequestContext) -> str:
    """In the form that Paddle Serving's timeline tool reads."""
    to_epoch = time.time() - time.monotonic()
    timings = [(f"call_{context.data_id}#DAG", context.arrived, time.monotonic())]
    for span in context.spans or ():
        for phase, times in zip(("prep", "midp", "postp"), pairwise(span.marks), strict=False):
            timings.append((f"{phase}#[{span.op}|0]", *times))
    stamps = (
        f"{name}_{edge}:{round((moment + to_epoch) * 1e6)}"
        for name, *times in timings
        for edge, moment in enumerate(times)
    )
    return f"PROFILE\tpid:{os.getpid()}\t{' '.join(stamps)} \n"
