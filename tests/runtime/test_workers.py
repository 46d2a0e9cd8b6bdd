import asyncio
import time
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from npu_serving.backends.interface import Build
from npu_serving.core.device import CPU
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.log_failures import log_failed_batch
from npu_serving.core.request import Attempt, BatchLayout, Request
from npu_serving.deployment.deployment import LoopClock
from npu_serving.runtime.runner import run_once
from npu_serving.runtime.worker import SupervisedRunner
from npu_serving.scheduling.policy import FifoPolicy
from npu_serving.scheduling.scheduler import Scheduler
from npu_serving.server.metrics import _device_metrics
from npu_serving.server.status import device_statuses
from tests.runtime import engine


@asynccontextmanager
async def negator(starts, run_timeout=60):
    runner = SupervisedRunner(Build(partial(engine.Negator, starts), True), CPU, 2, run_timeout)
    queue = FifoPolicy("model 'negator'", 100)
    scheduler = Scheduler(queue, [runner], LoopClock(), may_run_twice=True)

    def log_failure(device, batch, outcome, started):
        if isinstance(outcome, ServingError):
            log_failed_batch("negator", device, batch, outcome)

    scheduler.on_result = log_failure

    def ask(*values):
        answer = asyncio.get_running_loop().create_future()
        caller, layout = SimpleNamespace(gone=False), BatchLayout(len(values), "rows", 1 << 30)
        deadline = time.monotonic() + 120
        inputs = {"x": np.array(values)}
        ask.requests.append(Request(inputs, caller, answer.set_result, deadline, layout=layout))
        scheduler.submit(ask.requests[-1])
        return answer

    ask.requests = []
    await runner.load()
    await runner.enter_service({"x": np.array([1])}, scheduler.wake)
    try:
        yield ask
    finally:
        await runner.stop()


@pytest.mark.parametrize(
    ("value", "ending"),
    [(engine.EXIT, "exited with status 0"), (engine.ABORT, "SIGKILL"), (engine.HANG, "hung")],
)
def test_an_input_that_ends_its_worker_fails_alone_and_costs_two_workers(tmp_path, value, ending):
    async def scenario():
        async with negator(tmp_path / "starts", 2 if value == engine.HANG else 60) as ask:
            return [*await asyncio.gather(ask(1), ask(value), ask(2)), await ask(3)]

    one, bad, two, later = asyncio.run(scenario())

    assert [each["y"].tolist() for each in (one, two, later)] == [[-1], [-2], [-3]]
    assert bad.cause is Cause.CRASH and ending in bad.message
    pids = set(map(int, (tmp_path / "starts").read_text().split()))
    assert len(pids) == 3
    assert not any(map(psutil.pid_exists, pids))


def test_a_barred_input_logs_nothing_and_makes_no_suspect_of_its_batch_mates(tmp_path, caplog):
    async def scenario():
        async with negator(tmp_path / "starts") as ask:
            await ask(engine.EXIT)
            await ask(1)
            caplog.clear()
            outcomes = await asyncio.gather(ask(1), ask(engine.EXIT), ask(2))
            return outcomes, ask.requests[-3:]

    (one, bad, two), requests = asyncio.run(scenario())

    assert [each["y"].tolist() for each in (one, two)] == [[-1], [-2]]
    assert bad.cause is Cause.CRASH and "has ended two workers" in bad.message
    assert [each.attempt for each in requests] == [Attempt.FIRST] * 3
    assert not caplog.records


def test_a_devices_count_of_errors_outlives_the_model_that_met_them(tmp_path):
    def counted():
        devices = device_statuses([], [], ["cpu"])
        [errors] = [each for each in _device_metrics(devices) if each.name.endswith("errors")]
        return next(each.value for each in errors.samples if each.labels == {"device": "cpu"})

    async def scenario():
        async with negator(tmp_path / "starts") as ask:
            await ask(engine.EXIT)
            await ask(1)

    before = counted()
    asyncio.run(scenario())

    assert counted() == before + 2


def test_a_worker_killed_as_it_loads_fails_the_load_and_names_the_signal():
    async def scenario():
        await SupervisedRunner(Build(engine.killed_as_it_loads, True), CPU, 1, 60).load()

    with pytest.raises(ServingError, match="was killed by SIGKILL while it loaded the model"):
        asyncio.run(scenario())


def test_shared_memory_that_grows_and_is_reused_keeps_nothing_of_an_earlier_batch(tmp_path):
    batches = [range(4000, 4008), range(2), range(5000, 400_000), range(10, 18)]

    async def scenario():
        async with negator(tmp_path / "starts") as ask:
            return [await ask(*batch) for batch in batches]

    for batch, answer in zip(batches, asyncio.run(scenario()), strict=True):
        assert answer["y"].tolist() == [-value for value in batch]


def test_large_answers_that_are_kept_are_not_overwritten_by_later_ones(tmp_path):
    batches = [range(start, start + 20_000) for start in range(4000, 4006)]

    async def scenario():
        async with negator(tmp_path / "starts") as ask:
            return [await ask(*batch) for batch in batches]

    for batch, answer in zip(batches, asyncio.run(scenario()), strict=True):
        assert answer["y"].tolist() == [-value for value in batch]


@pytest.mark.parametrize(("kind", "names"), [(engine.Choosy, ["z"]), (engine.Negator, ["y"])])
def test_only_an_engine_that_can_use_it_hears_which_outputs_are_wanted(tmp_path, kind, names):
    async def scenario():
        runner = SupervisedRunner(Build(partial(kind, tmp_path / "starts"), True), CPU, 1, 60)
        await runner.load()
        try:
            return await run_once(partial(runner.start, wanted=["z"]), {"x": np.array([1])})
        finally:
            await runner.stop()

    assert list(asyncio.run(scenario())) == names
