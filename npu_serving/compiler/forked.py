"""Runs a model in a forked process, so that inputs that crash it lose only their own answer."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from npu_serving.compiler.onnx_session import Run
from npu_serving.core.children import describe_exit
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.tensors import Tensors

_SPARE_BYTES = 2 << 30
_SPARE_SECONDS, _TIMES_THE_SLOWEST = 10, 20


class ForkedModel:
    """Runs a model, and restarts after a crash. Only a child with no threads may use it."""

    def __init__(self, load: Callable[[], Run]) -> None:
        self._load, self._slowest = load, 0.0
        self._start()

    def run(self, inputs: Tensors, is_risky: bool = False) -> Tensors:
        """A risky run has limits, since a large integer may be a size or a count of steps."""
        if not self._process.is_alive():
            self._start()
        started = time.monotonic()
        self._pipe.send((inputs, is_risky))
        timeout = _SPARE_SECONDS + _TIMES_THE_SLOWEST * self._slowest if is_risky else None
        outputs = self._receive(timeout)
        if not is_risky:
            self._slowest = max(self._slowest, time.monotonic() - started)
        return outputs

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _start(self) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._load, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._receive(None)

    def _receive(self, timeout: float | None) -> Tensors:
        try:
            if not self._pipe.poll(timeout):
                raise EOFError
            reply: Tensors | ServingError = self._pipe.recv()
        except (EOFError, ConnectionError):
            self.close()
            ending = describe_exit(self._process.exitcode or 0)
            raise ServingError(Cause.CRASH, f"its process {ending}") from None
        if isinstance(reply, ServingError):
            raise reply
        return reply


def _serve(load: Callable[[], Run], pipe: Connection) -> None:
    usual = resource.getrlimit(resource.RLIMIT_AS)
    try:
        run = load()
    except ServingError as error:
        pipe.send(error)
        return
    pipe.send({})
    while True:
        inputs, is_risky = pipe.recv()
        limit = usual[0]
        if is_risky and limit == resource.RLIM_INFINITY:
            pages = int(Path("/proc/self/statm").read_text().split()[0])
            limit = pages * resource.getpagesize() + _SPARE_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, usual[1]))
        try:
            pipe.send(run(inputs))
        except ServingError as error:
            pipe.send(error)
