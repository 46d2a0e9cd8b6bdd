"""One stretch of load. It starts from idle and awaits every answer, so no slow one is lost."""

import asyncio
import itertools
import math
from abc import ABC, abstractmethod
from time import perf_counter

from npu_serving.client.transports.interface import Answer
from npu_serving.core.errors import Cause, ServingError
from npu_serving.tools.bench.line import BenchConnection
from npu_serving.tools.bench.load import Arrivals, Clients
from npu_serving.tools.bench.tally import Tally
from npu_serving.tools.bench.target import Target
from npu_serving.tools.bench.workload import BenchWorkload

_WATCH_SECONDS = 0.02
_RECONNECT_SECONDS = 0.05


class Lines:
    """The connections, which outlast the warm-up."""

    def __init__(self, target: Target, workload: BenchWorkload) -> None:
        self.target, self.workload = target, workload
        self.busy: set[BenchConnection] = set()
        self._idle: list[BenchConnection] = []
        self._calls = itertools.cycle(workload.calls)

    def send(self, due: float, run: "Run") -> None:
        while self._idle and self._idle[-1].is_closed:
            self._idle.pop()
        line = self._idle.pop() if self._idle else BenchConnection(self.target, self.workload)
        self.busy.add(line)
        line.send(next(self._calls), due, run)

    def release(self, line: BenchConnection) -> None:
        self.busy.remove(line)
        self._idle.append(line)

    def close(self) -> None:
        for line in (*self.busy, *self._idle):
            line.close()


class Run(ABC):
    def __init__(self, lines: Lines, seconds: float) -> None:
        self._lines = lines
        self._tally = Tally()
        self._loop = asyncio.get_running_loop()
        self._timeout = lines.target.timeout
        self._too_late = ServingError(Cause.DEADLINE, f"no answer in {self._timeout:g} s")
        self._start = perf_counter()
        self._end = self._last_success = self._start + seconds
        self._is_over = False

    async def to_end(self) -> Tally:
        try:
            self._begin()
            while self._lines.busy or self._has_more():
                # One watch over all lines is cheaper than a timer for each request.
                await asyncio.sleep(_WATCH_SECONDS)
                overdue = perf_counter() - self._timeout
                for line in [each for each in self._lines.busy if each.sent_at < overdue]:
                    line.fail(self._too_late)
        finally:
            self._is_over = True
        self._tally.seconds = max(self._end, self._last_success) - self._start
        return self._tally

    def answered(self, line: BenchConnection, answer: Answer) -> None:
        if self._is_over:
            return
        now, tally = perf_counter(), self._tally
        self._lines.release(line)
        if isinstance(answer, bytes):
            try:
                tally.tokens += self._lines.workload.check(answer)
            except ServingError as error:
                answer = error
        if isinstance(answer, ServingError):
            tally.add_failure(answer)
        else:
            self._last_success = now
            tally.latencies.append(now - line.due)
            if line.first_token_at:
                tally.first_tokens.append(line.first_token_at - line.due)
        self._go_on(is_broken=line.is_closed and isinstance(answer, ServingError))

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _go_on(self, is_broken: bool) -> None:
        """A request has ended; `is_broken` if its connection failed."""

    @abstractmethod
    def _has_more(self) -> bool: ...


class ClientsRun(Run):
    def __init__(self, lines: Lines, seconds: float, clients: Clients) -> None:
        super().__init__(lines, seconds)
        self._count = clients.count

    def _begin(self) -> None:
        for _ in range(self._count):
            self._lines.send(perf_counter(), self)

    def _go_on(self, is_broken: bool = False) -> None:
        if is_broken:  # Or a server that has gone would be dialled in a tight loop.
            self._loop.call_later(_RECONNECT_SECONDS, self._go_on)
        elif (now := perf_counter()) < self._end and not self._is_over:
            self._lines.send(now, self)

    def _has_more(self) -> bool:
        return perf_counter() < self._end


class ArrivalsRun(Run):
    """A request's clock starts when it is due, so a stall counts against all that it holds up."""

    def __init__(self, lines: Lines, seconds: float, arrivals: Arrivals) -> None:
        super().__init__(lines, seconds)
        self._most_busy = arrivals.max_connections
        self._schedule = arrivals.schedule(seconds)
        self._due = self._next_due()
        self._is_full = False
        self._full_until = -math.inf

    def _begin(self) -> None:
        self._send_those_due()

    def _go_on(self, is_broken: bool) -> None:
        if self._is_full:
            self._is_full, self._full_until = False, perf_counter()
            self._send_those_due()

    def _has_more(self) -> bool:
        return self._due < math.inf

    def _send_those_due(self) -> None:
        while self._due <= (now := perf_counter()) and not self._is_over:
            if len(self._lines.busy) >= self._most_busy:
                self._is_full = True
                return
            due, self._due = self._due, self._next_due()
            if due < self._full_until:
                self._tally.held_back += 1
            else:
                self._tally.delays.append(now - due)
            if now - due < self._timeout:
                self._lines.send(due, self)
            else:
                self._tally.add_failure(self._too_late)
        if self._has_more() and not self._is_over:
            self._loop.call_later(self._due - now, self._send_those_due)

    def _next_due(self) -> float:
        return self._start + next(self._schedule, math.inf)
