"""This reads docker/Dockerfile, for tests that need its settings and no image."""

from tests.support.paths import ROOT


def instructions():
    """Each keyword, with the rest of its line."""
    text = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", " ")
    return [line.split(maxsplit=1) for line in text.splitlines() if line and line[0] != "#"]
