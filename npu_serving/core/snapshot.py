"""Keeps a model's files as they were when it loaded, so that a later load gives the same model."""

import fcntl
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from npu_serving.core import temporary_caches
from npu_serving.core.background import off_loop
from npu_serving.core.cache_holds import Holds
from npu_serving.core.errors import bad_setup

log = logging.getLogger(__name__)

FOLDER = "loaded"
_MOST_BYTES = 4 << 30
_PREFIX = "npu_serving-loaded-"


class Snapshot:
    """Holds private copies of some files, until this object is closed or collected.

    Files that are too large to copy, or have no room, stay in place and are only watched.
    """

    def __init__(
        self, files: Iterable[Path], cache_dir: Path | None, root: Path | None = None
    ) -> None:
        """With no `cache_dir`, nothing is copied. `root` is a folder above all the files."""
        self.holds = Holds()
        """For the cache's entries that are made from these files."""
        self._stamps = {path: _stamp(path) for path in files}
        self._root = root or Path(
            os.path.commonpath([path.parent for path in self._stamps] or [Path("/")])
        )
        self._folder: Path | None = None
        self._remove: Callable[[], object] = lambda: None
        size = sum(stamp[1] for stamp in self._stamps.values() if stamp)
        if cache_dir and self._stamps and size <= _MOST_BYTES:
            self._copy(cache_dir, size)
        if self._folder and (changed := self.changed):
            raise bad_setup(f"{changed} changed as it was read; try again")

    @property
    def changed(self) -> Path | None:
        """One of the original files that is no longer what it was."""
        return next((path for path, stamp in self._stamps.items() if _stamp(path) != stamp), None)

    def path_of(self, original: Path) -> Path:
        """Where to read a file, or a folder above some of them."""
        return self._folder / original.relative_to(self._root) if self._folder else original

    def check(self) -> None:
        """Raises unless `path_of` still gives the bytes that were loaded."""
        if not self._folder and (changed := self.changed):
            raise bad_setup(f"{changed} has changed since it was loaded; load the model again")

    def close(self) -> None:
        self._remove()
        self._folder = None
        self.holds.close()

    def _copy(self, cache_dir: Path, size: int) -> None:
        """Skips the last temporary cache, since a spare copy is not worth its memory."""
        for root in chain([cache_dir], islice(temporary_caches.candidates(cache_dir), 1)):
            try:
                self._copy_under(root.absolute() / FOLDER, size)
                return
            except OSError as error:
                log.debug("cannot keep a copy of a model's files: %s", error)

    def _copy_under(self, parent: Path, size: int) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        sweep(parent)
        if shutil.disk_usage(parent).free < 2 * size:
            raise OSError(f"{parent} has too little room")
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        lock = os.open(folder, os.O_RDONLY)
        self._remove = weakref.finalize(self, off_loop, _remove, folder, lock, os.getpid())
        try:
            fcntl.flock(lock, fcntl.LOCK_SH)
            for path in self._stamps:
                target = folder / path.relative_to(self._root)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, target)
        except OSError:
            self._remove()
            raise
        self._folder = folder


def _stamp(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _remove(folder: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(lock)


def sweep(parent: Path) -> None:
    """Removes the copies that killed servers left. A live one locks its folder, then fills it."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            lock = os.open(folder, os.O_RDONLY)
            try:
                if any(folder.iterdir()):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(lock)
