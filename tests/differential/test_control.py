import pytest

from tests.differential.driver import assert_like_triton
from tests.differential.families import family_named


@pytest.mark.slow
def test_models_load_and_unload_as_in_triton():
    assert_like_triton(family_named("control"), 160)
