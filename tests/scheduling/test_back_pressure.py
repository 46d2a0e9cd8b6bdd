"""When a model waits for the reader of a stream, and when it stops waiting."""

import math
from types import SimpleNamespace

import pytest

from npu_serving.core.request import Request
from npu_serving.scheduling.back_pressure import (
    LONGEST_WAIT_SECONDS,
    STALL_SECONDS,
    OpenStreams,
    ReaderRoom,
)


class Model:
    def __init__(self):
        self.now = 0
        self._streams = OpenStreams(lambda: self.now)

    def open(self, is_behind):
        caller, reader = SimpleNamespace(gone=False, is_behind=is_behind), ReaderRoom()
        request = Request({}, caller, lambda _: None, math.inf, on_reply=lambda _: None)
        request.room = lambda is_urgent: reader.given(caller.is_behind, is_urgent)
        self._streams.watch(request)
        return request


def test_a_wait_that_delays_another_caller_ends_until_the_reader_has_caught_up():
    model = Model()
    slow, other = model.open(is_behind=True), model.open(is_behind=False)
    assert not slow.room(False)

    model.now += STALL_SECONDS
    assert slow.room(False)
    slow.on_reply({})
    other.finish({})
    assert slow.room(False)

    slow.caller.is_behind = False
    assert slow.room(False)
    slow.caller.is_behind = True
    assert not slow.room(False)


@pytest.mark.parametrize(
    "change",
    [
        lambda other: other.on_reply({}),
        lambda other: other.finish({}),
        lambda other: setattr(other.caller, "gone", True),
        lambda other: setattr(other.caller, "is_behind", True),
    ],
    ids=["is served", "has finished", "has gone", "is behind too"],
)
def test_a_wait_that_delays_nobody_goes_on_but_not_for_ever(change):
    model = Model()
    slow, other = model.open(is_behind=True), model.open(is_behind=False)

    model.now += STALL_SECONDS
    change(other)
    assert not slow.room(False)

    other.finish({})
    model.now = LONGEST_WAIT_SECONDS
    assert slow.room(False)
