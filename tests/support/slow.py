"""Keeps downloads and large programs out of `make test`, which runs the tests not marked slow."""

from contextlib import contextmanager

import pytest

_is_quick_test = False


@contextmanager
def running_test(item):
    """Records which kind of test is running. Outside pytest, as in the soak, nothing is refused."""
    global _is_quick_test
    _is_quick_test = item.get_closest_marker("slow") is None
    try:
        yield
    finally:
        _is_quick_test = False


def require_slow_mark(what):
    """Fails the running test, which needs `what`, unless it is marked slow."""
    if _is_quick_test:
        pytest.fail(f"this test needs {what}, so mark it or its module with pytest.mark.slow")
