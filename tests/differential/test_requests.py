import pytest

from tests.differential.driver import assert_like_triton
from tests.differential.families import family_named


@pytest.mark.slow
def test_right_and_wrong_requests_get_tritons_answers():
    assert_like_triton(family_named("requests"), 500)
