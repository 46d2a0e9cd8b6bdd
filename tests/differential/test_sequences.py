import pytest

from tests.differential.driver import assert_like_triton
from tests.differential.families import family_named


@pytest.mark.slow
def test_sequences_run_as_in_triton():
    assert_like_triton(family_named("sequences"), 150)
