"""Measures each level of load: warms up, then runs, with the server's counters read around it."""

import asyncio
import resource
import select
import selectors
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

import uvloop

from npu_serving.core.errors import bad_setup
from npu_serving.tools.bench.load import Arrivals, Clients, Load, Timing
from npu_serving.tools.bench.results import LoadStep, Measurements
from npu_serving.tools.bench.runs import ArrivalsRun, BenchConnections, ClientsRun
from npu_serving.tools.bench.server_times import CounterReader, ServerTimes
from npu_serving.tools.bench.target import BenchWorkload, Target

_SPARE_FILES = 64


def sweep(
    target: Target, workload: BenchWorkload, loads: Iterable[Load], timing: Timing
) -> Iterator[LoadStep]:
    """Ends early at a step in which nothing succeeded: more load would tell no more."""
    read = CounterReader(target)
    for load in loads:
        yield (step := measure(target, workload, load, timing, read))
        if not step.succeeded:
            return


def measure(
    target: Target, workload: BenchWorkload, load: Load, timing: Timing, read: CounterReader
) -> LoadStep:
    _allow_connections(load.count if isinstance(load, Clients) else load.max_connections)
    with closing(_new_loop(load)) as loop:
        connections = BenchConnections(target, workload)
        try:
            if timing.warm_up:
                warm_up = loop.run_until_complete(_run(connections, load, timing.warm_up))
                if not warm_up.latencies:
                    return LoadStep.of(load, warm_up, None)
            before = read()
            measured = loop.run_until_complete(_run(connections, load, timing.seconds))
            after = read() if measured.latencies else None
            return LoadStep.of(load, measured, ServerTimes.between(before, after))
        finally:
            loop.run_until_complete(_shut_down(connections))


async def _run(connections: BenchConnections, load: Load, seconds: float) -> Measurements:
    busy_before = _busy_seconds()
    if isinstance(load, Arrivals):
        measured = await ArrivalsRun(connections, seconds, load).to_end()
    else:
        measured = await ClientsRun(connections, seconds, load).to_end()
    measured.busy = min((_busy_seconds() - busy_before) / measured.seconds, 1.0)
    return measured


async def _shut_down(connections: BenchConnections) -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    connections.close()
    await asyncio.sleep(0)


class _PreciseSelector(selectors.DefaultSelector):
    """epoll and uvloop wait in whole milliseconds, and the excess would count as latency."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout != 0:
            select.select([self], [], [], timeout)
        return super().select(0)


def _new_loop(load: Load) -> asyncio.AbstractEventLoop:
    if isinstance(load, Arrivals):
        return asyncio.SelectorEventLoop(_PreciseSelector())
    return uvloop.new_event_loop()


def _busy_seconds() -> float:
    """Time spent waiting for a core counts too: on a crowded host, that is the limit."""
    waited = 0.0
    with suppress(OSError, ValueError, IndexError):
        waited = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return time.thread_time() + waited


def _allow_connections(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if (needed := count + _SPARE_FILES) > hard:
        raise bad_setup(f"{count} connections need {needed} open files, but `ulimit -Hn` is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, needed), hard))
