from npu_serving.core.errors import Cause, ServingError
from npu_serving.scheduling.rows import SplitRequest
from tests.scheduling.parts import outcome_of, request


def test_pieces_that_end_out_of_order_are_joined_in_order():
    whole, pieces = request(*range(7)), []
    SplitRequest(whole, 3, pieces.append).start()

    for piece in reversed(pieces):
        piece.finish({"y": -piece.inputs["x"]})

    assert [len(piece.inputs["x"]) for piece in pieces] == [3, 3, 1]
    assert outcome_of(whole)["y"].tolist() == [0, -1, -2, -3, -4, -5, -6]


def test_when_several_pieces_fail_the_caller_hears_once():
    whole, pieces = request(*range(7)), []
    SplitRequest(whole, 3, pieces.append).start()

    for piece in pieces:
        piece.finish(ServingError(Cause.ENGINE, "no"))

    assert outcome_of(whole).cause is Cause.ENGINE
