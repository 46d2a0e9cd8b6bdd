import pytest

from tests.differential.driver import assert_like_triton
from tests.differential.families import family_named


@pytest.mark.slow
def test_forwarded_headers_and_trace_settings_act_as_tritons_do():
    assert_like_triton(family_named("headers"), 100)
