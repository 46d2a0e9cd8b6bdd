"""A stand-in for Paddle's NPU plugin, built against the headers of the installed Paddle."""

import hashlib
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from tests.support.stock_env.once import Unavailable, built_once

_SOURCE = Path(__file__).with_name("plugin.cc")


def plugin_environment(cards=1, log=None, fault=None):
    """The variables under which Paddle finds an "npu" device. `plugin.cc` explains each."""
    version = hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:8]
    name = f"npu-plugin-{metadata.version('paddlepaddle')}-{version}"
    folder = built_once(name, _build, is_quick=True)
    return {
        "CUSTOM_DEVICE_ROOT": str(folder),
        "NPU_PLUGIN_CARDS": str(cards),
        "NPU_PLUGIN_LOG": str(log or ""),
        "NPU_PLUGIN_FAULT": fault or "",
    }


def _build(folder):
    if not (compiler := shutil.which("c++")):
        raise Unavailable("there is no C++ compiler")
    headers = metadata.distribution("paddlepaddle").locate_file("paddle/include")
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wall", "-Werror", "-isystem", headers]
    subprocess.run([compiler, *flags, _SOURCE, "-o", folder / "libnpu.so"], check=True)
