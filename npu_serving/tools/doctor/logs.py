"""The ends of the newest CANN logs."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_DAYS = 7
_MOST_FILES = 20
_TAIL_BYTES = 256 << 10


def recent_logs() -> dict[str, list[str]]:
    """Lines by path, newest file first. Debug lines, which can hold data, are left out."""
    since = time.time() - _DAYS * 86400
    recent = sorted({found for found in _log_files() if found[0] >= since}, reverse=True)
    return {str(path): _tail(path) for _, path in recent[:_MOST_FILES]}


def _log_files() -> Iterator[tuple[float, Path]]:
    for folder in _folders():
        # os.walk passes over what it may not read, and follows no link.
        for parent, _, names in os.walk(folder):
            for path in (Path(parent, name) for name in names if name.endswith(".log")):
                with suppress(OSError):
                    if stat.S_ISREG((status := path.lstat()).st_mode):
                        yield status.st_mtime, path


def _folders() -> Iterator[Path]:
    roots = [Path("~/ascend/log").expanduser()]
    if chosen := os.environ.get("ASCEND_PROCESS_LOG_PATH"):
        roots.append(Path(chosen))
    if work := os.environ.get("ASCEND_WORK_PATH"):
        roots.append(Path(work, "log"))
    # CANN's own subfolders alone: a variable may name a folder that holds other logs too.
    return (root / name for root in roots for name in ("debug", "run", "plog"))


def _tail(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            start = file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            lines = file.read(_TAIL_BYTES).decode(errors="replace").splitlines()
    except OSError as error:
        return [f"cannot be read: {error.strerror}"]
    # Half a line may be a secret without the name by which we would know it.
    return [line for line in lines[1 if start else 0 :] if not line.startswith("[DEBUG]")]
