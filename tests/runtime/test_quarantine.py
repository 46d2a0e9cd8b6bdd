import numpy as np
import pytest

from npu_serving.core.errors import Cause, ServingError
from npu_serving.runtime.quarantine import SECONDS, Quarantine

FAULT = ServingError(Cause.CRASH, "the worker was killed by SIGSEGV")
BAD = {"x": np.arange(1000.0).reshape(1, -1), "text": np.array([b"a"], object)}


def barring(inputs, **how):
    quarantine = Quarantine(**how)
    for worker in (1, 2):
        quarantine.blame(inputs, worker, FAULT)
    return quarantine


def test_an_input_is_barred_only_once_it_has_ended_two_different_workers():
    quarantine = Quarantine()
    for _ in range(2):
        quarantine.blame(BAD, 1, FAULT)
    assert quarantine.refusal([BAD]) is None

    quarantine.blame(BAD, 2, FAULT)
    assert "SIGSEGV" in quarantine.refusal([BAD]).message


def test_a_good_run_between_two_crashes_clears_it():
    quarantine = Quarantine()
    quarantine.blame(BAD, 1, FAULT)
    quarantine.release([BAD])
    quarantine.blame(BAD, 2, FAULT)

    assert quarantine.refusal([BAD]) is None


def test_it_is_found_among_joined_rows_and_no_other_input_is_taken_for_it():
    other = {**BAD, "x": BAD["x"].copy()}
    other["x"][0, 1] = -1
    joined = {name: np.concatenate([other[name], BAD[name]]) for name in BAD}
    quarantine = barring(BAD)

    assert quarantine.refusal([joined]) and quarantine.refusal([other, BAD])
    assert quarantine.refusal([other]) is None
    assert quarantine.refusal([BAD], options="other parameters") is None


def test_the_bar_lifts_in_time():
    now = 0
    quarantine = barring(BAD, now=lambda: now)
    now = SECONDS

    assert quarantine.refusal([BAD]) is None


def test_an_input_that_is_sent_no_more_is_forgotten():
    now = 0
    quarantine = barring(BAD, now=lambda: now)
    now = SECONDS + 600

    assert quarantine.refusal([BAD]) is None
    assert not quarantine.culprits


@pytest.mark.parametrize(("how", "hang"), [({}, 60), ({"run_timeout": 3600}, 3600)])
def test_a_strike_outlasts_a_restart_and_a_second_hang(how, hang):
    now = 0
    quarantine = Quarantine(now=lambda: now, **how)
    for worker in (1, 2):
        now += 30 + hang
        quarantine.blame(BAD, worker, FAULT)

    assert quarantine.refusal([BAD])


def test_each_further_worker_that_it_ends_doubles_the_bar_up_to_an_hour():
    now = 0
    quarantine = barring(BAD, now=lambda: now)

    for worker, bar in enumerate([60, 120, 240, 480, 960, 1920, 3600, 3600], start=3):
        now += bar - 1
        assert f"is not run for {bar} s" in quarantine.refusal([BAD]).message
        now += 1
        assert quarantine.refusal([BAD]) is None
        now += 60
        quarantine.blame(BAD, worker, FAULT)


def test_it_remembers_only_so_many():
    quarantine = Quarantine()
    for value in range(100):
        quarantine.blame({"x": np.array(value)}, value, FAULT)

    assert len(quarantine.culprits) == 16
