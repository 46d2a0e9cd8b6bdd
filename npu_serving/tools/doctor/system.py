"""Checks that hold on any host: Python, glibc, /dev/shm and the cache folder."""

import os
import platform
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from npu_serving.tools.doctor import versions
from npu_serving.tools.doctor.check import DoctorCheck

_LEAST_SHM_MIB = 32
_LEAST_CACHE_MIB = 1024


def check_python() -> DoctorCheck:
    shown = f"{platform.python_version()} at {sys.executable}"
    if find_spec("paddle2onnx"):
        return DoctorCheck("Python", "ok", shown)
    return DoctorCheck(
        "Python",
        "warn",
        f"{shown} has no paddle2onnx, so it cannot convert a Paddle model",
        "install npu-serving, with its dependencies, on Python 3.10 to 3.12",
    )


def glibc_version() -> str | None:
    name, version = platform.libc_ver()
    return version if name == "glibc" else None


def check_glibc() -> DoctorCheck:
    return versions.GLIBC.check(glibc_version())


def check_shm(folder: Path = Path("/dev/shm")) -> DoctorCheck:
    """Our workers share tensors through a memfd. It is `atc`'s processes that need this."""
    fix = "in a container, add --shm-size 1g; on the host, `sudo mount -t tmpfs tmpfs /dev/shm`"
    if not os.access(folder, os.W_OK):
        return DoctorCheck("/dev/shm", "warn", "missing or read-only, and atc needs it", fix)
    free = _free_mib(folder)
    if free < _LEAST_SHM_MIB:
        fix = "delete what is stale in it; in a container, add --shm-size 1g"
        return DoctorCheck("/dev/shm", "warn", f"only {free} MiB free", fix)
    return DoctorCheck("/dev/shm", "ok", f"{free} MiB free")


def check_cache(folder: Path) -> DoctorCheck:
    folder = folder.absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    elsewhere = "set NPU_SERVING_CACHE to another folder"
    if not nearest.is_dir():
        return DoctorCheck("cache", "warn", f"{nearest} is not a folder", elsewhere)
    if not os.access(nearest, os.W_OK | os.X_OK):
        detail = f"this user may not write in {nearest}, so compiled models are not kept"
        fix = f"{elsewhere}, or: sudo install -d -o {os.getuid()} {shlex.quote(str(folder))}"
        return DoctorCheck("cache", "warn", detail, fix)
    free = _free_mib(nearest)
    if free < _LEAST_CACHE_MIB:
        return DoctorCheck("cache", "warn", f"{folder} has only {free} MiB free", elsewhere)
    return DoctorCheck("cache", "ok", f"{folder}, {free >> 10} GiB free")


def _free_mib(folder: Path) -> int:
    return shutil.disk_usage(folder).free >> 20
