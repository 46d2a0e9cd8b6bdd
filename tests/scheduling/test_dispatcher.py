import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_serving.core.errors import Cause, ServingError
from npu_serving.scheduling.batcher import QueueDelay
from npu_serving.scheduling.dispatcher import Dispatcher
from npu_serving.scheduling.stats import ModelStats
from tests.scheduling.parts import HandClock, HandRunner, outcome_of, request


def dispatching(*requests, runners=None, capacity=100):
    clock = HandClock()
    dispatcher = Dispatcher("m", capacity, clock, ModelStats())
    dispatcher.runners = runners or [HandRunner()]
    for each in requests:
        dispatcher.submit(each)
    clock.advance()
    return dispatcher, clock, dispatcher.runners[0]


def failing(cause):
    return lambda x: ServingError(cause, "it failed")


def test_requests_that_arrive_together_run_together_and_get_their_own_rows():
    one, two = request(1), request(2, 3)
    _, _, runner = dispatching(one, two)

    assert runner.finish() == [1, 2, 3]
    assert outcome_of(one)["y"].tolist() == [-1]
    assert outcome_of(two)["y"].tolist() == [-2, -3]


def test_a_lingering_queue_waits_for_company_or_its_time_and_no_longer():
    dispatcher, clock, runner = dispatching(runners=[HandRunner(slots=2)])
    dispatcher.linger = QueueDelay(seconds=5, requests=2)

    dispatcher.submit(request(1))
    clock.advance(4.9)
    assert runner.busy == 0
    clock.advance(0.2)
    assert runner.finish() == [1]

    dispatcher.submit(request(2))
    dispatcher.submit(request(3))
    clock.advance()
    assert runner.finish() == [2, 3]


def test_past_its_capacity_the_queue_refuses_at_once():
    refused = request(2)
    dispatching(request(1), refused, capacity=1)

    assert outcome_of(refused).cause is Cause.OVERLOADED


def test_a_deadline_passes_even_while_every_runner_is_busy():
    waiting = request(2, kind=None, deadline=5)
    _, clock, _ = dispatching(request(1, kind=None), waiting)

    clock.advance(6)

    assert outcome_of(waiting).cause is Cause.DEADLINE


def test_work_for_a_caller_that_has_gone_is_not_run():
    left = request(2)
    left.caller.gone = True
    _, _, runner = dispatching(request(1), left)

    assert runner.finish() == [1]


def test_a_failed_batch_is_retried_apart_so_that_the_bad_request_fails_alone():
    good, bad = request(1), request(2)
    _, clock, runner = dispatching(good, bad)

    runner.finish(failing(Cause.ENGINE))
    clock.advance()
    assert runner.finish() == [1]
    clock.advance()
    assert runner.finish(failing(Cause.ENGINE)) == [2]

    assert outcome_of(good)["y"].tolist() == [-1]
    assert outcome_of(bad).cause is Cause.ENGINE


def test_every_batch_has_its_row_count_checked():
    dispatcher, clock, runner = dispatching(first := request(1), request(2))
    mismatches = []
    dispatcher.on_rows_mismatch = lambda: mismatches.append(True)

    runner.finish(lambda x: {"y": np.arange(3)})
    clock.advance()
    runner.finish(lambda x: {"y": np.arange(5)})

    assert mismatches == [True]
    assert len(outcome_of(first)["y"]) == 5


def test_a_convoy_has_its_row_count_checked_before_it_counts_as_a_success():
    convoy, mismatches = request(1, 2, 3), []
    convoy.convoy, convoy.may_retry = 3, False
    dispatcher, _, runner = dispatching(convoy)
    dispatcher.on_rows_mismatch = lambda: mismatches.append(True)

    runner.finish(lambda x: {"y": x[:1]})

    assert mismatches == [True]
    assert outcome_of(convoy).cause is Cause.ENGINE


def test_a_suspect_of_a_crash_gets_a_worker_to_itself():
    suspects = request(1), request(2)
    _, clock, runner = dispatching(*suspects, runners=[HandRunner(slots=2)])

    runner.finish(failing(Cause.CRASH))
    clock.advance()

    assert runner.busy == 1


def test_a_slow_device_gets_less_work():
    quick, slow = HandRunner("npu:0"), HandRunner("npu:1")
    requests = [request(value, kind=None) for value in range(6)]
    _, clock, _ = dispatching(*requests, runners=[quick, slow])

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
    dispatcher, clock, _ = dispatching(runners=runners, capacity=20)
    requests = []

    def finish(cause):
        if runner := max(runners, key=lambda each: each.busy):
            ran = runner.running and runner.finish(*[failing(cause)] if cause else [])
            assert len(ran) <= 8

    for event in events:
        if isinstance(event, tuple):
            start = 10 * len(requests)
            requests.append(request(*range(start, start + event[0]), kind=event[1]))
            dispatcher.submit(requests[-1])
        else:
            finish(event)
            clock.advance()
    for _ in range(len(requests) + 2):
        clock.advance()
        finish(None)

    for each in requests:
        outcome = outcome_of(each)
        assert isinstance(outcome, ServingError) or (outcome["y"] == -each.inputs["x"]).all()
