import numpy as np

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
    quarantine.pardon([BAD])
    quarantine.blame(BAD, 2, FAULT)

    assert quarantine.refusal([BAD]) is None


def test_it_is_found_among_joined_rows_and_no_other_input_is_taken_for_it():
    other = {**BAD, "x": BAD["x"].copy()}
    other["x"][0, 1] = -1
    joined = {name: np.concatenate([other[name], BAD[name]]) for name in BAD}
    quarantine = barring(BAD)

    assert quarantine.refusal([joined]) and quarantine.refusal([other, BAD])
    assert quarantine.refusal([other]) is None
    assert quarantine.refusal([BAD], terms="other parameters") is None


def test_the_bar_lifts_in_time():
    now = 0
    quarantine = barring(BAD, now=lambda: now)
    now = SECONDS

    assert quarantine.refusal([BAD]) is None
    assert not quarantine.culprits


def test_it_remembers_only_so_many():
    quarantine = Quarantine()
    for value in range(100):
        quarantine.blame({"x": np.array(value)}, value, FAULT)

    assert len(quarantine.culprits) == 16
