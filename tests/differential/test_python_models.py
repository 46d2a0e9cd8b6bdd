import pytest

from tests.differential.driver import assert_like_triton
from tests.differential.families import family_named


@pytest.mark.slow
def test_python_models_answer_as_tritons_do():
    assert_like_triton(family_named("python_models"), 149)
