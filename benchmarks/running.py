"""Starts and checks a server under test, and pauses it whenever it is not its turn."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import grpc
import numpy as np
import psutil

from benchmarks.job import Job
from benchmarks.load import Post
from benchmarks.payloads import Codec, ask
from benchmarks.processes import (
    family,
    listening_addresses,
    metered,
    share_of_a_core,
    signal_family,
)
from benchmarks.results import Role
from benchmarks.rounds import Turn
from tests.support.namespace import Namespace
from tests.support.server import free_ports

T = TypeVar("T")
_START_SECONDS = 180


@dataclass(frozen=True)
class ServerSetup:
    job: Job
    folder: Path
    port: int
    """Where the load goes."""
    spare_port: int


@dataclass(frozen=True)
class Launch:
    command: Sequence[object]
    env: Mapping[str, str] = field(default_factory=dict)
    clean_up: Callable[[], None] = lambda: None
    """For what a killed server leaves outside its folder."""


@dataclass(frozen=True)
class Contender:
    name: str
    role: Role
    codec: Codec
    prepare: Callable[[ServerSetup], Launch]
    setting: str = ""
    """Contenders of one name differ in this, and only the best of them is reported."""
    confined: bool = False
    """It binds every interface, so it gets a network of its own that has loopback alone."""


class RunningServer:
    def __init__(self, contender: Contender, job: Job) -> None:
        self.contender = contender
        self._stack = ExitStack()
        try:
            self._start(job)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._stack.close()

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Some servers poll while idle, which would take from the others' turns."""
        signal_family(self.pid, signal.SIGCONT)
        yield
        # A turn that ends on the clock leaves requests behind.
        for _ in range(30):
            if share_of_a_core(self.pid, 0.05) < 0.3:
                break
        signal_family(self.pid, signal.SIGSTOP)

    def meter(self, load: Callable[[], Turn]) -> Turn:
        return self._call(partial(metered, self.pid, load))

    def _call(self, function: Callable[[], T]) -> T:
        try:
            return self._namespace.call(function) if self._namespace else function()
        except Exception as error:
            said = self._log.read_text(errors="replace")[-3000:]
            raise RuntimeError(f"{self.contender.name}: {error}\nIts log ends:\n{said}") from error

    def _start(self, job: Job) -> None:
        contender, enter = self.contender, self._stack.enter_context
        setup = ServerSetup(job, Path(enter(tempfile.TemporaryDirectory())), *free_ports())
        posts = [contender.codec.write(setup.port, feed, job.fetch) for feed in job.feeds]
        self.post = replace(posts[0], other_bodies=[post.body for post in posts[1:]])
        self._namespace = enter(Namespace()) if contender.confined else None
        self._log = setup.folder / "log"
        launch, answers = contender.prepare(setup), job.answers
        self._stack.callback(launch.clean_up)
        started = time.monotonic()
        process = subprocess.Popen(
            [*(self._namespace.prefix if self._namespace else []), *map(str, launch.command)],
            cwd=setup.folder,
            env={**os.environ, **launch.env},
            stdin=subprocess.DEVNULL,
            stdout=enter(self._log.open("w")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = process.pid
        self._stack.callback(_end, process)
        with self.awake():
            asking = partial(_first_replies, self.pid, posts[: len(answers)], contender.codec.mark)
            ready, replies = self._call(asking)
        self.start_seconds, self.reply = ready - started, replies[0]
        if not contender.confined and (found := listening_addresses(self.pid)) != {"127.0.0.1"}:
            raise RuntimeError(f"{contender.name} must listen on loopback alone, not on {found}")
        if read := contender.codec.read:
            got = [np.ravel(read(reply)) for reply in replies]
            expected = [answer.ravel() for answer in answers]
            np.testing.assert_allclose(got, expected, 1e-4, 1e-4, err_msg=contender.name)


def _first_replies(pid: int, posts: Sequence[Post], mark: bytes) -> tuple[float, list[bytes]]:
    """When the first good one came, which is what "ready" means for every server; and them all."""
    give_up, last = time.monotonic() + _START_SECONDS, ""
    while time.monotonic() < give_up and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
        try:
            if mark in (reply := ask(posts[0])):
                return time.monotonic(), [reply, *map(ask, posts[1:])]
            last = repr(reply)
        except (OSError, RuntimeError, grpc.RpcError) as error:
            last = str(error)
        time.sleep(0.01)
    raise RuntimeError(f"it gave no answer: {last}")


def _end(process: subprocess.Popen[bytes]) -> None:
    """With its group: LitServe's children outlive it."""
    trackers = []
    for each in family(process.pid):
        with suppress(psutil.NoSuchProcess):
            # Left to see the others go, multiprocessing's tracker removes their semaphores.
            if "resource_tracker" in " ".join(each.cmdline()):
                trackers.append(each)
                each.resume()
            else:
                each.kill()
    psutil.wait_procs(trackers, timeout=0.5)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
