import pytest

from tests.differential.driver import assert_like_triton
from tests.differential.families import family_named


@pytest.mark.slow
def test_a_polled_repository_is_followed_as_in_triton():
    assert_like_triton(family_named("polling"), 40)
