from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import Attempt
from npu_serving.formats.triton.schema import new_config
from npu_serving.models.kinds.tensor_runner import BatchJoiner, TensorRunner
from npu_serving.runtime.runner import NotStarted, WorkerLost
from npu_serving.scheduling.policy import FifoPolicy, QueueDelay
from npu_serving.scheduling.scheduler import Scheduler
from npu_serving.scheduling.stats import ModelStats
from tests.scheduling.parts import HandClock, HandRunner, outcome_of, request


def scheduling(*requests, runners=None, capacity=100, delay=None, may_run_twice=True):
    clock, policy = HandClock(), FifoPolicy("model 'm'", capacity, delay)
    scheduler = Scheduler(policy, runners or [HandRunner()], clock, may_run_twice)
    for each in requests:
        scheduler.submit(each)
    clock.advance()
    return scheduler, clock, scheduler.runners[0]


def failing(cause):
    return lambda x: ServingError(cause, "it failed")


def test_requests_that_arrive_together_run_together_and_get_their_own_rows():
    one, two = request(1), request(2, 3)
    _, _, runner = scheduling(one, two)

    assert runner.finish() == [1, 2, 3]
    assert outcome_of(one)["y"].tolist() == [-1]
    assert outcome_of(two)["y"].tolist() == [-2, -3]


def test_a_request_waits_for_a_full_batch_or_the_max_queue_delay_and_no_longer():
    scheduler, clock, runner = scheduling(
        runners=[HandRunner(slots=2)], delay=QueueDelay(seconds=5, requests=2)
    )

    scheduler.submit(request(1))
    clock.advance(4.9)
    assert runner.busy == 0
    clock.advance(0.2)
    assert runner.finish() == [1]

    scheduler.submit(request(2))
    scheduler.submit(request(3))
    clock.advance()
    assert runner.finish() == [2, 3]


def test_past_its_capacity_the_queue_refuses_at_once():
    refused = request(2)
    scheduling(request(1), refused, capacity=1)

    assert outcome_of(refused).cause is Cause.OVERLOADED


def test_a_deadline_passes_even_while_every_runner_is_busy():
    waiting = request(2, kind=None, deadline=5)
    _, clock, _ = scheduling(request(1, kind=None), waiting)

    clock.advance(6)

    assert outcome_of(waiting).cause is Cause.DEADLINE


def test_work_for_a_caller_that_has_gone_is_not_run():
    left = request(2)
    left.caller.gone = True
    _, _, runner = scheduling(request(1), left)

    assert runner.finish() == [1]


def test_a_failed_batch_is_retried_apart_so_that_the_bad_request_fails_alone():
    good, bad = request(1), request(2)
    _, clock, runner = scheduling(good, bad)

    runner.finish(failing(Cause.ENGINE))
    clock.advance()
    assert runner.finish() == [1]
    clock.advance()
    assert runner.finish(failing(Cause.ENGINE)) == [2]

    assert outcome_of(good)["y"].tolist() == [-1]
    assert outcome_of(bad).cause is Cause.ENGINE


def test_every_batch_has_its_row_count_checked():
    scheduler, clock, runner = scheduling(first := request(1), request(2))
    mismatches = []
    scheduler.on_rows_mismatch = lambda: mismatches.append(True)

    runner.finish(lambda x: {"y": np.arange(3)})
    clock.advance()
    runner.finish(lambda x: {"y": np.arange(5)})

    assert mismatches == [True]
    assert len(outcome_of(first)["y"]) == 5


def test_a_group_has_its_row_count_checked_before_it_counts_as_a_success():
    group, mismatches = request(1, 2, 3), []
    group.count = 3
    scheduler, _, runner = scheduling(group)
    scheduler.on_rows_mismatch = lambda: mismatches.append(True)

    runner.finish(lambda x: {"y": x[:1]})

    assert mismatches == [True]
    assert outcome_of(group).cause is Cause.ENGINE


def test_a_suspect_of_a_crash_gets_a_worker_to_itself():
    suspects = request(1), request(2)
    _, clock, runner = scheduling(*suspects, runners=[HandRunner(slots=2)])

    runner.finish(failing(Cause.CRASH))
    clock.advance()

    assert runner.busy == 1


def test_a_full_queue_refuses_newcomers_but_takes_retries_back():
    scheduler, clock, runner = scheduling(request(1), capacity=1)
    scheduler.submit(request(2))
    scheduler.submit(refused := request(3))

    runner.finish(failing(Cause.DEVICE))
    clock.advance()

    assert outcome_of(refused).cause is Cause.OVERLOADED
    assert runner.finish() == [1]


@pytest.mark.parametrize(("may_run_twice", "runs"), [(True, 2), (False, 1)])
def test_a_request_that_crashes_alone_runs_twice_only_if_it_may(may_run_twice, runs):
    _, clock, runner = scheduling(bad := request(1), may_run_twice=may_run_twice)

    for _ in range(runs):
        runner.finish(failing(Cause.CRASH))
        clock.advance()

    assert outcome_of(bad).cause is Cause.CRASH


def test_a_request_that_shared_a_lost_worker_runs_once_more():
    _, clock, runner = scheduling(one := request(1), may_run_twice=False)
    lost = WorkerLost(ServingError(Cause.CRASH, "it ended"), [one], was_shared=True)

    for _ in range(2):
        assert not one.caller.outcomes
        runner.finish(lambda x: lost)
        clock.advance()

    assert outcome_of(one) is lost.error


def test_a_configs_batch_that_its_deployed_model_refuses_is_not_retried():
    refusal, sent = ServingError(Cause.UNAVAILABLE, "it has no working device"), []
    model = SimpleNamespace(name="m", main=None, submit=sent.append)
    mapping = SimpleNamespace(to_graph=dict, graphs_outputs=tuple)
    runner = TensorRunner(model, BatchJoiner(new_config()), mapping, ModelStats(), True)
    requests = [request(1), request(2)]
    scheduling(*requests, runners=[runner])

    [whole] = sent
    whole.finish(refusal)

    assert [outcome_of(each) for each in requests] == [refusal, refusal]
    assert runner.free


def test_requests_that_were_not_started_keep_their_turn_and_are_no_retries():
    scheduler, clock, runner = scheduling(request(1), request(2))
    scheduler.stats = ModelStats()
    scheduler.submit(request(3))

    ran = [runner.finish(lambda x: NotStarted())]
    for _ in range(3):
        clock.advance()
        ran.append(runner.finish())

    assert ran == [[1, 2], [1], [2], [3]]
    assert scheduler.stats.retried == 0


@pytest.mark.parametrize(
    ("cause", "attempt"), [(Cause.ENGINE, Attempt.APART), (Cause.CRASH, Attempt.SUSPECT)]
)
def test_a_group_starts_at_once_and_its_maker_is_told_how_its_members_run_again(cause, attempt):
    scheduler, _, runner = scheduling()
    group = request(1, 2, 3)
    group.count = scheduler.group_size(request(1).layout, 3)

    scheduler.submit(group)
    assert scheduler.group_size(request(1).layout, 3) == 0
    runner.finish(failing(cause))

    assert outcome_of(group).attempt is attempt


def test_a_retry_expires_while_it_waits_for_a_runner():
    scheduler, clock, runner = scheduling(waiting := request(1, deadline=5))
    scheduler.runners.clear()

    runner.finish(failing(Cause.DEVICE))
    clock.advance()
    clock.advance(6)

    assert outcome_of(waiting).cause is Cause.DEADLINE


def test_a_batch_that_fails_after_the_scheduler_has_closed_is_not_retried():
    scheduler, _, runner = scheduling(one := request(1), two := request(2))

    scheduler.close(ServingError(Cause.UNAVAILABLE, "unloaded"))
    runner.finish(failing(Cause.CRASH))

    assert outcome_of(one).cause is outcome_of(two).cause is Cause.CRASH


def test_a_slow_device_gets_less_work():
    quick, slow = HandRunner("npu:0"), HandRunner("npu:1")
    requests = [request(value, kind=None) for value in range(6)]
    _, clock, _ = scheduling(*requests, runners=[quick, slow])

    while quick.running:
        quick.finish()
        clock.advance()

    assert [len(each.caller.outcomes) for each in requests] == [1, 0, 1, 1, 1, 1]


SUBMIT = st.tuples(st.integers(1, 8), st.sampled_from(["a", "b", None]))
FINISH = st.sampled_from([None, None, Cause.ENGINE, Cause.CRASH, Cause.DEVICE])


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(SUBMIT | FINISH, max_size=60))
def test_whatever_fails_each_request_is_answered_once_with_its_own_rows(events):
    runners = [HandRunner("a", slots=2), HandRunner("b")]
    scheduler, clock, _ = scheduling(runners=runners, capacity=20)
    requests = []

    def finish(cause):
        if runner := max(runners, key=lambda each: each.busy):
            ran = runner.running and runner.finish(*[failing(cause)] if cause else [])
            assert len(ran) <= 8

    for event in events:
        if isinstance(event, tuple):
            start = 10 * len(requests)
            requests.append(request(*range(start, start + event[0]), kind=event[1]))
            scheduler.submit(requests[-1])
        else:
            finish(event)
            clock.advance()
    for _ in range(len(requests) + 2):
        clock.advance()
        finish(None)

    for each in requests:
        outcome = outcome_of(each)
        assert isinstance(outcome, ServingError) or (outcome["y"] == -each.inputs["x"]).all()
