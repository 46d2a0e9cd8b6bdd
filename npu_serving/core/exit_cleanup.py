"""Clearing up after this process however it ends, even by SIGKILL.

A janitor is a shell that reads from a pipe of ours, and acts when the pipe closes.
"""

import os
import shutil
import subprocess
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_DEAF = 'trap "" TERM INT HUP; '
# A compiler may take a moment longer to end.
_REMOVE = _DEAF + 'read -r _; rm -rf -- "$1"; sleep 1; rm -rf -- "$1"'
# Each line lists all the groups. It leaves our family, so that it never counts as a worker.
_KILL = (
    _DEAF + "exec 3<&0; "
    "(while read -r line <&3; do groups=$line; done; "
    'for group in $groups; do kill -s KILL -- "-$group"; done) &'
)


def remove_after(owner: object, folder: Path) -> Callable[[], object]:
    """The folder goes with `owner` or with this process. The result removes it now."""
    try:
        janitor = _start(_REMOVE, str(folder))
    except OSError:
        folder.rmdir()
        raise
    return weakref.finalize(owner, _remove, folder, janitor, os.getpid())


class ProcessGroups:
    """Those of our workers. The kernel ends a worker with us, but not what the worker started."""

    def __init__(self) -> None:
        self._groups: set[int] = set()
        self._janitor: subprocess.Popen[bytes] | None = None

    def add(self, group: int) -> None:
        self._groups.add(group)
        self._tell()

    def discard(self, group: int) -> None:
        self._groups.discard(group)
        self._tell()

    def _tell(self) -> None:
        janitor, self._janitor = self._janitor, None
        with suppress(OSError):  # The next change starts another.
            janitor = janitor or _start(_KILL)
            janitor.wait()
            assert janitor.stdin
            janitor.stdin.write(f"{' '.join(map(str, self._groups))}\n".encode())
            self._janitor = janitor


def _start(script: str, *arguments: str) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        ["/bin/sh", "-c", script, "npu_serving-janitor", *arguments],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _remove(folder: Path, janitor: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
        janitor.kill()
        janitor.communicate()
