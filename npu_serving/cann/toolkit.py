"""Finds CANN, so that it works whether or not `set_env.sh` has been sourced."""

# os.path, unlike Path, does not raise at a folder that this user may not enter.
# ruff: noqa: PTH110, PTH111, PTH112, PTH207

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from glob import glob
from pathlib import Path

from npu_serving.core.children import run_child

UNKNOWN_VERSION = "unknown"

_HOME_VARIABLES = ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")
_USUAL_HOMES = ("cann", "ascend-toolkit/latest", "nnae/latest", "nnrt/latest")
_RUNTIME_LIBRARIES = ("libascendcl.so", "libacl_rt.so")
# Before CANN 5.1, each component had a `lib64` and a `bin` of its own.
_RUNTIME_FOLDERS = ("lib64", "runtime/lib64", "fwkacllib/lib64", "acllib/lib64")
_LIBRARY_FOLDERS = (
    *_RUNTIME_FOLDERS,
    "atc/lib64",
    "lib64/plugin/opskernel",
    "lib64/plugin/nnengine",
    f"opp/built-in/op_impl/ai_core/tbe/op_tiling/lib/linux/{os.uname().machine}",
    "tools/aml/lib64",
    "tools/aml/lib64/plugin",
)
_PROGRAM_FOLDERS = (
    "bin",
    "compiler/ccec_compiler/bin",
    "tools/ccec_compiler/bin",
    "atc/bin",
    "atc/ccec_compiler/bin",
)
_PYTHON_FOLDERS = (
    "python/site-packages",
    "opp/built-in/op_impl/ai_core/tbe",
    "atc/python/site-packages",
)
_LIBPYTHON = "libpython3*.so.1.0"
# LIBDIR may be lib64. It is fixed at build time, so it is wrong for a Python that was moved.
_PRINT_LIBRARY_FOLDERS = (
    "import sys, sysconfig; print(sys.base_prefix + '/lib'); "
    "print(sysconfig.get_config_var('LIBDIR'))"
)
_PYTHON_SECONDS = 60.0
_DRIVER = Path("/usr/local/Ascend/driver")
_DRIVER_FOLDERS = ("lib64", "lib64/common", "lib64/driver")
_VERSION_FILES = (
    "*-linux/ascend_*_install.info",
    "ascend_*_install.info",
    "compiler/version.info",
    "runtime/version.info",
    "version.info",
)


@dataclass(frozen=True)
class Toolkit:
    """Describes one installed CANN, and gives the environment that its programs need."""

    home: Path
    version: str
    """Such as 8.1.RC1, or UNKNOWN_VERSION."""
    atc: Path | None
    """None on a host with only the run time."""

    def environment(self) -> dict[str, str]:
        """What `set_env.sh` would set, and the driver's folders, which some versions omit.

        The loader reads LD_LIBRARY_PATH once, so this is for a process that has yet to start.
        """
        homes = dict.fromkeys((*_HOME_VARIABLES, "ASCEND_AICPU_PATH"), str(self.home))
        variables = {
            **homes,
            "ASCEND_OPP_PATH": os.environ.get("ASCEND_OPP_PATH") or str(self.home / "opp"),
            "PATH": _extended("PATH", _existing(self.home, _PROGRAM_FOLDERS)),
            "PYTHONPATH": _extended("PYTHONPATH", _existing(self.home, _PYTHON_FOLDERS)),
            "LD_LIBRARY_PATH": _extended(
                "LD_LIBRARY_PATH",
                _existing(self.home, _LIBRARY_FOLDERS),
                last=_existing(_DRIVER, _DRIVER_FOLDERS),
            ),
        }
        return {name: value for name, value in variables.items() if value}

    def compiler_environment(self) -> dict[str, str]:
        """Returns the same, with the folders of the libraries that only `atc` loads.

        The stubs come last of all. They let `atc` start on a host with no driver.
        """
        variables = self.environment()
        folders = [variables.get("LD_LIBRARY_PATH", ""), *_libpython_folders(variables)]
        if not os.path.isdir(_DRIVER):
            folders += _existing(self.home, [f"{os.uname().machine}-linux/devlib"])
        if any(folders):
            variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        return variables


def find_toolkit() -> Toolkit | None:
    """The toolkit or run time that the environment names, else one in a usual place."""
    for home in _candidate_homes():
        own_atc = shutil.which("atc", path=os.pathsep.join(_existing(home, _PROGRAM_FOLDERS)))
        if own_atc or any(_has_runtime(home / folder) for folder in _RUNTIME_FOLDERS):
            atc = own_atc or shutil.which("atc")
            return Toolkit(home, _version(home), Path(atc).absolute() if atc else None)
    return None


def driver_version() -> str:
    return _version(_DRIVER)


def _libpython_folders(variables: dict[str, str]) -> list[str]:
    """`atc` embeds the first python3 on PATH, and may not find its shared library unaided."""
    command = ["python3", "-c", _PRINT_LIBRARY_FOLDERS]
    # Not in the current folder, where a user's file could shadow a module.
    printed = run_child(command, timeout=_PYTHON_SECONDS, env=variables, cwd=Path("/")).stdout
    return [line for line in dict.fromkeys(printed.splitlines()) if glob(_LIBPYTHON, root_dir=line)]


def _candidate_homes() -> Iterator[Path]:
    for variable in _HOME_VARIABLES:
        if named := os.environ.get(variable):
            yield Path(named).absolute()
    if atc := shutil.which("atc"):
        yield from _homes_above(Path(atc).absolute().parent)
    for folder in _entries("LD_LIBRARY_PATH"):
        if _has_runtime(Path(folder)):
            yield from _homes_above(Path(folder).absolute())
    for root in ("/usr/local/Ascend", os.path.expanduser("~/Ascend")):
        yield from (Path(root, home) for home in _USUAL_HOMES)


def _homes_above(folder: Path) -> Iterator[Path]:
    """The home of a `bin` or `lib64`, which may sit in a component's folder or be a link."""
    for parent in (*folder.parents[:2], *folder.resolve().parents[:2]):
        if os.path.isdir(parent / "opp"):
            yield parent
    yield folder.parent


def _has_runtime(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in _RUNTIME_LIBRARIES)


def _version(home: Path) -> str:
    for pattern in _VERSION_FILES:
        with suppress(OSError):
            for path in sorted(home.glob(pattern)):
                text = path.read_text(errors="replace")
                if found := re.search(r"^version=(\S+)", text, re.IGNORECASE | re.MULTILINE):
                    return found[1]
    return UNKNOWN_VERSION


def _existing(root: Path, folders: Iterable[str]) -> list[str]:
    return [str(root / folder) for folder in folders if os.path.isdir(root / folder)]


def _entries(variable: str) -> list[str]:
    return [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry]


def _extended(variable: str, first: list[str], last: Iterable[str] = ()) -> str:
    """Folders that the user has already placed stay where they are."""
    present = _entries(variable)
    missing = [folder for folder in first if folder not in present]
    return os.pathsep.join(dict.fromkeys([*missing, *present, *last]))
