"""Locks the compile cache's entries that are in use, so that no server removes them.

A hold is a shared lock on a file of the entry, which the kernel releases if its process is killed.
The entry's modification time is that of its last use.
"""

import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import ClassVar

from npu_serving.core.background import off_loop
from npu_serving.core.temporary_caches import is_private

FOLDER_LOCK = ".in_use"
"""In a folder that another program fills."""


class Holds:
    """Locks the entries that one model uses, until this is closed or collected."""

    changes: ClassVar[int] = 0
    """Rises whenever the cache may have grown, or an entry may have been released."""

    def __init__(self, most: int | None = None) -> None:
        self._most = most
        self._locks: dict[Path, int] = {}
        weakref.finalize(self, _release_later, self._locks)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """What is used inside is held by this, even in the tasks and threads that start there."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            Holds.changes += 1

    def add(self, entry: Path, lock_file: Path) -> None:
        """Does nothing if there is no such file, or if its file system has no locks."""
        if is_private(entry) or (lock := _locked(lock_file)) is None:
            return
        _release(self._locks, entry)  # It may have been made again since.
        self._locks[entry] = lock
        _note_use(entry)
        if self._most and len(self._locks) > self._most:
            _release(self._locks, *list(self._locks)[:1])

    def close(self) -> None:
        _release(self._locks, *self._locks)


def hold(entry: Path, lock_file: Path) -> None:
    _current.get().add(entry, lock_file)


def hold_folder(folder: Path) -> None:
    """Makes it if need be. Raises OSError if it cannot."""
    for _ in range(2):  # The first hold may have waited for the folder's removal.
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):
            (folder / FOLDER_LOCK).touch()
        hold(folder, folder / FOLDER_LOCK)


@contextmanager
def unheld(lock_file: Path) -> Iterator[None]:
    """Raises OSError if the entry is in use. Until the end, whoever wants it waits."""
    with lock_file.open("r+b") as file:  # NFS gives this lock only to a writer.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(file.fileno()), lock_file.stat()):
            raise FileExistsError(lock_file)
        yield


def _locked(lock_file: Path) -> int | None:
    with suppress(OSError):
        while True:
            with lock_file.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                if os.path.samestat(os.fstat(file.fileno()), lock_file.stat()):
                    return os.dup(file.fileno())
    return None


def _note_use(entry: Path) -> None:
    with suppress(OSError):
        os.utime(entry)
    Holds.changes += 1


def _release(locks: dict[Path, int], *entries: Path) -> None:
    for entry in entries:
        if (lock := locks.pop(entry, None)) is not None:
            os.close(lock)
            _note_use(entry)


def _release_later(locks: dict[Path, int]) -> None:
    if locks:
        off_loop(_release, locks, *locks)


_of_process = Holds(most=64)
"""For a command or a worker. The bound saves the descriptors of a program that runs for long."""
_current = ContextVar("cache holds", default=_of_process)
