from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache"
"""Downloads and environments that the tests make once and keep."""


def shared(relative):
    """A public sample that lives beside the checkout; skips the test where it is absent."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"the sample {relative} is not beside the checkout")
    return path
