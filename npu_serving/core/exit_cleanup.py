"""Removes folders and ends workers' children however this process ends, even by SIGKILL.

The cleaner is a shell that reads from a pipe of ours, and acts when the pipe closes.
"""

import os
import shutil
import subprocess
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_IGNORE_SIGNALS = 'trap "" TERM INT HUP; '
# A compiler may take a moment longer to end.
_REMOVE = _IGNORE_SIGNALS + 'read -r _; rm -rf -- "$1"; sleep 1; rm -rf -- "$1"'
# Each line lists all the groups. It detaches itself, so that it never counts as a worker.
_KILL = (
    _IGNORE_SIGNALS + "exec 3<&0; "
    "(while read -r line <&3; do groups=$line; done; "
    'for group in $groups; do kill -s KILL -- "-$group"; done) &'
)


def remove_after(owner: object, folder: Path) -> Callable[[], object]:
    """The folder goes with `owner` or with this process. The result removes it now."""
    try:
        cleaner = _start(_REMOVE, str(folder))
    except OSError:
        folder.rmdir()
        raise
    return weakref.finalize(owner, _remove, folder, cleaner, os.getpid())


class ProcessGroups:
    """Kills workers' process groups at exit. The kernel ends a worker, but not its children."""

    def __init__(self) -> None:
        self._groups: set[int] = set()
        self._cleaner: subprocess.Popen[bytes] | None = None

    def add(self, group: int) -> None:
        self._groups.add(group)
        self._tell()

    def discard(self, group: int) -> None:
        self._groups.discard(group)
        self._tell()

    def _tell(self) -> None:
        cleaner, self._cleaner = self._cleaner, None
        with suppress(OSError):  # The next change starts another.
            cleaner = cleaner or _start(_KILL)
            cleaner.wait()
            assert cleaner.stdin
            cleaner.stdin.write(f"{' '.join(map(str, self._groups))}\n".encode())
            self._cleaner = cleaner


def _start(script: str, *arguments: str) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        ["/bin/sh", "-c", script, "npu_serving-janitor", *arguments],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _remove(folder: Path, cleaner: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
        cleaner.kill()
        cleaner.communicate()
