"""Making a folder under CACHE once, however many test processes ask for it."""

import hashlib
import shutil
import subprocess
import sys

import pytest
from filelock import FileLock

from tests.support.paths import CACHE
from tests.support.slow import require_slow_mark

_unavailable = {}


class Unavailable(Exception):
    """This machine lacks a tool or a download. Any other exception is a fault, and fails."""


def built_once(name, build, *, is_quick=False):
    """CACHE/name, filled by `build(folder)` if it is absent. Skips the test on Unavailable.

    Only slow tests may use it, unless it `is_quick`: made in seconds, with no download.
    """
    if not is_quick:
        require_slow_mark(name)
    folder = CACHE / name
    if not folder.exists() and name not in _unavailable:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            try:
                _build_into_place(folder, build)
            except Unavailable as error:
                _unavailable[name] = f"cannot make {name}: {error}"
    if name in _unavailable:
        pytest.skip(_unavailable[name])
    return folder


def pinned_environment(name, pins, *options):
    """A virtual environment of this Python with `pins`. `options` go to `uv pip install`."""

    def install(folder):
        uv, python = [sys.executable, "-m", "uv"], folder / "bin/python"
        set_up("make an environment", *uv, "venv", "--python", sys.executable, folder)
        set_up(f"install {pins[0]}", *uv, "pip", "install", "--python", python, *options, *pins)

    digest = hashlib.sha256(repr([pins, sys.version_info[:2]]).encode()).hexdigest()[:8]
    return built_once(f"peers/{name}-{digest}", install)


def _build_into_place(folder, build):
    if folder.exists():
        return
    draft = folder.with_name(folder.name + ".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        build(draft)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def set_up(purpose, *command, env=None):
    """Runs one step that needs something from outside; Unavailable if it fails."""
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=540)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"could not {purpose}: {error}") from error
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).split())
        raise Unavailable(f"could not {purpose} (status {done.returncode}): {said[-500:]}")
    return done.stdout
