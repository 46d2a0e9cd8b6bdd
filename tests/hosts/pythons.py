"""These are Pythons from conda-forge, as on openEuler and Kylin, that run this checkout's server.

Each is made once under CACHE. A test skips, with the reason, where that is impossible.
"""

import hashlib
import shlex
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from tests.packaging.installing import run
from tests.support.paths import ROOT
from tests.support.stock_env.once import built_once, set_up

_VERSION = sysconfig.get_python_version()
_PACKAGES = f"lib/python{_VERSION}/site-packages"
_SYSROOT = "sysroot_linux-aarch64=2.28"  # The oldest glibc that we support.
_QEMU = "qemu-execve-aarch64>=9"  # Older ones show x86's /proc/cpuinfo, and ONNX Runtime crashes.
# With any -L but /, qemu takes a lock to look up each path, and a forked child can hang on it.
# So the sysroot is given to the loader instead.
_UNDER_QEMU = f"""#!/bin/sh
host=${{0%/*/*}}
system=$host/aarch64-conda-linux-gnu/sysroot/lib64
exec "$host/tools/bin/qemu-execve-aarch64" -cpu neoverse-n1 -L / \\
    "$system/ld-linux-aarch64.so.1" \\
    --library-path "${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}$system:$host/lib" \\
    "$host/bin/python{_VERSION}" "$@"
"""
# So that the server's children run under qemu too.
_SET_EXECUTABLE = "import sys; sys.executable = sys.prefix + '/bin/python-under-qemu'"


@dataclass(frozen=True)
class Python:
    path: Path
    emulator_env: dict = field(default_factory=dict)
    """These variables make the emulator build its libraries for this Python."""


def conda_python():
    """Returns conda's Python for this machine, with the packages of the tests' own environment."""
    return Python(built_once(_name("conda"), _build_conda) / "bin/python")


def arm_python():
    """Returns conda's Python for aarch64 with glibc 2.28, which runs under qemu-user."""
    folder = built_once(_name("aarch64"), _build_arm)
    compiler = shlex.quote(str(folder / "tools/bin/aarch64-conda-linux-gnu-gcc"))
    return Python(folder / "bin/python-under-qemu", {"CC": compiler})


def _name(kind):
    recipe = [Path(__file__), ROOT / "constraints.txt"]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, recipe)) + sys.prefix.encode())
    return f"hosts/{kind}-{_VERSION}-{digest.hexdigest()[:8]}"


def _conda(folder, *packages):
    create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"]
    set_up("install from conda-forge", *create, "--prefix", folder, *packages)


def _build_conda(folder):
    folder.rmdir()
    _conda(folder, f"python={_VERSION}")
    line = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    (folder / _PACKAGES / "tests.pth").write_text(line)


def _build_arm(folder):
    folder.rmdir()
    _conda(folder, "--platform=linux-aarch64", f"python={_VERSION}", _SYSROOT, "libstdcxx")
    _conda(folder / "tools", _QEMU, "gcc_impl_linux-aarch64", _SYSROOT)
    (folder / "bin/python-under-qemu").write_text(_UNDER_QEMU)
    (folder / "bin/python-under-qemu").chmod(0o755)
    set_up(
        "install wheels for aarch64",
        *[sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable],
        *["--python-platform", "aarch64-manylinux_2_28", "--only-binary", ":all:"],
        *["--requirement", ROOT / "pyproject.toml"],
        *["--constraint", ROOT / "constraints.txt", "--target", folder / _PACKAGES],
    )
    (folder / _PACKAGES / "checkout.pth").write_text(f"{ROOT}\n{_SET_EXECUTABLE}\n")
    # Bytecode suits any processor, and qemu would take many times as long to make it.
    run(
        sys.executable,
        "-m",
        "compileall",
        "-qq",
        "-x",
        "/tests?/",
        folder / _PACKAGES / "..",
        check=False,
    )
