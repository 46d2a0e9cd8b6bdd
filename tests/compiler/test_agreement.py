import numpy as np
import pytest

from npu_serving.compiler.agreement import disagreement, varies

X = np.random.default_rng(0).random((4, 48), np.float32)


def test_rounding_is_no_difference():
    assert disagreement(X, X * 1.00001) is None


@pytest.mark.parametrize(
    ("wrong", "how"),
    [
        (X + 0.5, "is off by 0.5"),
        (X * np.nan, "is off by nan"),
        (X[:1], "has shape [1, 48] in place of [4, 48]"),
        (np.float64(X), "has type float64"),
    ],
)
def test_a_deviation_is_described(wrong, how):
    assert how in disagreement(X, wrong)


def test_an_attention_mask_hides_no_error():
    assert disagreement(np.float32([1, -1e9]), np.float32([2, -1e9])) == "is off by 1"


def test_boxes_may_come_in_any_order_but_each_must_come():
    assert disagreement(X, X[::-1])
    assert disagreement(X, X[::-1], are_boxes=True) is None
    assert disagreement(X, X[[0, 0, 2, 3]], are_boxes=True)


def test_the_corners_of_a_box_hide_no_error_in_its_score():
    assert disagreement(np.float32([[0.9, 640]]), np.float32([[0.5, 640]]), are_boxes=True)


@pytest.mark.parametrize("results", [[X], [X, X * 1.00001], [X[:0], X[:0]], [X, X * np.nan]])
def test_results_that_do_not_vary_are_no_evidence(results):
    assert not varies(results)
    assert varies([*results, X + 1])
