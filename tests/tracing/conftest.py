import pytest

from tests.support.collector import collecting


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector
