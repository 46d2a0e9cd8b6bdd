"""Installing the project as a user does, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes

import pytest
from packaging.requirements import Requirement

from tests.support.paths import ROOT
from tests.support.slow import require_slow_mark

ONES = [[1.0] * 13]


def run(*command, cwd=None, env=None, check=True):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "MAKE"))}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=inherited | {name: str(value) for name, value in (env or {}).items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def install(requirement, folder):
    """A new environment that holds `requirement` and no extra. Returns its `bin`."""
    require_slow_mark("packages from PyPI")
    uv = [sys.executable, "-m", "uv", "--quiet"]
    run(*uv, "venv", "--python", sys.executable, folder, cwd=folder.parent)
    locked = ["--constraint", ROOT / "constraints.txt"]
    run(*uv, "pip", "install", "--python", folder, *locked, requirement, cwd=folder.parent)
    return folder / "bin"


def required_by(wheel):
    """The names of the packages that a plain install of the wheel brings."""
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        listed = message_from_bytes(archive.read(name)).get_all("Requires-Dist")
    return {Requirement(line).name for line in listed if "extra ==" not in line}


def offline():
    """A command prefix: a network namespace of its own, with only the loopback device."""
    need("unshare", "ip")
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    prefix = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if refusal := run(*prefix, "true", check=False).stderr:
        pytest.skip(f"cannot make a network namespace: {refusal}")
    return prefix


def ask_offline(command, health=(), env=None):
    """Start a server of the linear model, offline, and return the report of `ask.py`."""
    job = json.dumps({"server": command, "health": health, "env": env}, default=str)
    asked = run(*offline(), sys.executable, "-m", "tests.packaging.ask", job, cwd=ROOT)
    return json.loads(asked.stdout)
