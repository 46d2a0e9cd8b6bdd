"""Provides a Python model's own environment, which its `EXECUTION_ENV_PATH` names."""

import logging
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from npu_serving.core.background import in_background
from npu_serving.core.children import run_child
from npu_serving.core.errors import bad_setup, one_line
from npu_serving.core.exit_cleanup import remove_after
from npu_serving.core.shortages import cannot, cannot_read, is_shortage
from npu_serving.core.tar_files import BadArchive, unpack
from npu_serving.formats.triton.schema import Config

log = logging.getLogger(__name__)

PARAMETER = "EXECUTION_ENV_PATH"
MODEL_FOLDER = "$$TRITON_MODEL_DIRECTORY"

_LAUNCHER = Path(__file__).parents[1] / "backends" / "python" / "launcher.py"
# As `python -c`, so that the launcher's folder is not on the path.
_RUN_FILE = (
    "import runpy, sys; sys.path[:] = [p for p in sys.path if p]; del sys.argv[0];"
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)
_ACTIVATE = """
_prefix=$0 _command=("$@"); set --
unset PYTHONHOME CONDA_PREFIX VIRTUAL_ENV
[ -f "$_prefix/bin/activate" ] && . "$_prefix/bin/activate"
export PATH=$_prefix/bin:$PATH LD_LIBRARY_PATH=$_prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
exec "${_command[@]}"
"""
_PROBE = (
    "import sys; sys.path[:] = [p for p in sys.path if p]\n"
    "if sys.version_info < (3, 8): sys.exit('it has Python ' + sys.version.split()[0])\n"
    "import ctypes, numpy"
)
_PROBE_SECONDS = 120


@dataclass(frozen=True)
class PythonEnvironment:
    """A folder with a Python of its own: a conda environment, or a virtual one."""

    prefix: Path

    def command(self, module: str, *arguments: str) -> list[str]:
        """The command line that runs the worker's module in this environment."""
        return self._python("-c", _RUN_FILE, str(_LAUNCHER), module, *arguments)

    @property
    def variables(self) -> dict[str, str]:
        """They hide the server's packages. The rest of `PYTHONPATH` stays, since CANN needs it."""
        folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        kept = os.pathsep.join(each for each in folders if not _holds_our_packages(Path(each)))
        return {"PYTHONPATH": kept, "PYTHONNOUSERSITE": "1", "PYTHONDONTWRITEBYTECODE": "1"}

    def check(self, source: Path) -> None:
        """Raises unless a worker can start in it. `source` is what the user named."""
        python = self.prefix / "bin" / "python"
        if not python.exists():
            fault = "is a link to a Python that is absent" if python.is_symlink() else "is absent"
            raise bad_setup(f"{source} is not a Python environment: its bin/python {fault}")
        if not os.access(python, os.X_OK):
            raise bad_setup(
                f"the Python of {source} may not be run. Either {self.prefix} is mounted with "
                "noexec, or its files lost their modes in a copy; a conda-pack archive keeps them"
            )
        done = run_child(self._python("-c", _PROBE), timeout=_PROBE_SECONDS, env=self.variables)
        if done.status or done.timed_out:
            why = one_line(done.stderr.strip().rpartition("\n")[2]) or f"its Python {done.ending}"
            raise bad_setup(f"{source} needs a working Python 3.8 or later, with NumPy: {why}")

    def _python(self, *arguments: str) -> list[str]:
        python = str(self.prefix / "bin" / "python")
        bash = shutil.which("bash") or "/bin/bash"
        return [bash, "-c", _ACTIVATE, str(self.prefix), python, *arguments]


def _holds_our_packages(folder: Path) -> bool:
    return any(os.path.isdir(folder / name) for name in ("npu_serving", "numpy"))  # noqa: PTH112


class _Unpacked:
    """An archive that is unpacked once, for all the models that use it."""

    def __init__(self, archive: Path, parent: Path | None) -> None:
        self.users = 0
        self._archive, self._parent = archive, parent
        self._folder: Path | None = None
        self._remove: Callable[[], object] = lambda: None
        self._lock = threading.Lock()

    def folder(self) -> Path:
        with self._lock:
            if not self._folder:
                self._folder = self._unpack()
            return self._folder

    def remove(self) -> None:
        with self._lock:
            self._remove()

    def _unpack(self) -> Path:
        log.info("unpacking the Python environment %s", self._archive)
        try:
            folder = Path(tempfile.mkdtemp(prefix="npu_serving-env-", dir=self._parent)).absolute()
            self._remove = remove_after(self, folder)
            unpack(self._archive, folder, lambda: self.users > 0)
        except (BadArchive, OSError) as error:
            self._remove()
            if isinstance(error, OSError) and is_shortage(error):
                setting = "--private_dir" if self._parent else "TMPDIR"
                raise cannot(f"unpack {self._archive} in the folder of {setting}", error) from None
            raise bad_setup(f"cannot unpack {self._archive}: {one_line(error)}") from None
        return folder


_unpacked: dict[tuple[int, ...], _Unpacked] = {}


def environment_path(config: Config, folder: Path) -> Path | None:
    """What the config of the model in `folder` names."""
    given = config.parameters[PARAMETER].string_value if PARAMETER in config.parameters else ""
    return Path(given.replace(MODEL_FOLDER, str(folder.absolute()))).absolute() if given else None


def archive_stamp(path: Path) -> tuple[int, ...] | None:
    """What differs once an archive is written again. None for anything but a file."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG((facts := path.stat()).st_mode):
            return facts.st_dev, facts.st_ino, facts.st_size, facts.st_ctime_ns
    return None


@asynccontextmanager
async def environment_at(path: Path, private_dir: Path | None) -> AsyncIterator[PythonEnvironment]:
    """`path` is a folder or an archive. A decrypted archive must stay in its `private_dir`."""
    async with _folder_for(path, private_dir) as folder:
        environment = PythonEnvironment(folder)
        await in_background(environment.check, path)
        yield environment


def _real_path(path: Path) -> Path:
    try:
        return Path(os.path.realpath(path, strict=True))
    except OSError as error:
        raise cannot_read(path, error) from None
    except ValueError:
        raise bad_setup(f"{str(path)!r} cannot be a path") from None


@asynccontextmanager
async def _folder_for(path: Path, private_dir: Path | None) -> AsyncIterator[Path]:
    if (stamp := await in_background(archive_stamp, path)) is None:
        # A restarted worker must get the same folder, even if a link has been moved since.
        yield await in_background(_real_path, path)
        return
    unpacked = _unpacked.setdefault(stamp, _Unpacked(path, private_dir))
    unpacked.users += 1
    try:
        yield await in_background(unpacked.folder)
    finally:
        unpacked.users -= 1
        if not unpacked.users:
            await in_background(_unpacked.pop(stamp).remove)
