"""This is how atc finds the Python library that it embeds to compile operators.

Source: github.com/hicann/ge, HandleManager::LaunchDynamicLib in
compiler/opcompiler/op_compile_adapter/source/python_adapter/py_decouple.cc.
"""

import os
import re
import subprocess
from pathlib import Path

from .errors import AtcError


def find_python_library():
    """The emulated loader searches only LD_LIBRARY_PATH, so this machine's own files never help."""
    loader_path = os.environ.get("ASCEND_EMULATOR_LIBRARY_PATH", "")
    said = _output("python3 -V || python -V", loader_path)
    if not (found := re.search(r"Python (\d+)\.(\d+)", said)):
        raise _bad_path("executing the cmd python3 -V and python -V")
    major, minor = map(int, found.groups())
    if major != 3 or minor < 7:
        raise AtcError("E40002", f"The Python version [{found[0]}] is older than Python 3.7.")
    name = f"libpython3.{minor}{'m' * (minor == 7)}.so.1.0"
    prefixes = _output("python3-config --prefix", loader_path).splitlines()
    for folder in filter(None, [*(f"{each}/lib" for each in prefixes), *loader_path.split(":")]):
        if Path(folder, name).is_file():
            return Path(folder, name)
    raise _bad_path("executing the cmd python3-config --prefix, Unable to load a valid Python SO")


def _output(command, loader_path):
    env = {**os.environ, "LD_LIBRARY_PATH": loader_path}
    return subprocess.run(command, shell=True, env=env, capture_output=True, text=True).stdout


def _bad_path(situation):
    return AtcError(
        "E40001",
        f"Value [{os.environ.get('PATH', '')}] for environment variable [PATH] is invalid when "
        f"{situation}. Reason: invalid Python version.",
    )
