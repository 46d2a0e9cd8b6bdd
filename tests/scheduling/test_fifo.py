from npu_serving.scheduling.policy import FifoPolicy
from tests.scheduling.parts import HandRunner, request


def queue_of(*requests):
    """A function that takes the next batch."""
    policy = FifoPolicy("model 'm'", capacity=10)
    for each in requests:
        policy.add(each, now=0)
    return lambda: policy.take(HandRunner(), now=0)


def test_a_small_request_never_overtakes_a_large_one():
    first, large, small = request(*range(4)), request(*range(6)), request(0)
    take = queue_of(first, large, small)

    assert take() == [first]
    assert take() == [large, small]


def test_requests_of_another_shape_keep_their_turn():
    wide, narrow, wide_too, narrow_too = (request(0, kind=kind) for kind in "wnwn")
    take = queue_of(wide, narrow, wide_too, narrow_too)

    assert take() == [wide, wide_too]
    assert take() == [narrow, narrow_too]


def test_a_request_of_no_kind_runs_alone():
    lone, other = request(0, kind=None), request(0, kind=None)

    assert queue_of(lone, other)() == [lone]
