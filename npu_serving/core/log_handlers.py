"""Writes log records to standard error or a file, without raising or waiting for a process."""

import fcntl
import logging
import os
import select
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from npu_serving.core.log_queue import LogQueue, in_pieces
from npu_serving.core.streams import to_stderr


@dataclass(frozen=True)
class Rotation:
    """Says at what size a log file is rotated, and how many old files are kept."""

    max_size: int = 100 << 20
    backups: int = 5


class _Handler(logging.Handler):
    def handle(self, record: logging.LogRecord) -> bool:
        """Without the handler's lock, which would make one thread wait for another's line."""
        if is_wanted := bool(self.filter(record)):
            self.emit(record)
        return is_wanted

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.put(f"{self.format(record)}\n".encode())
        except Exception:
            self.handleError(record)

    def put(self, line: bytes) -> None:
        raise NotImplementedError


class StandardError(_Handler):
    def put(self, line: bytes) -> None:
        to_stderr(line)


class SharedFile(_Handler):
    """Appends to a file that many processes share. The one that finds it full rotates it.

    The standard library's handler would rotate it once for each process, and so lose records.
    Here a record is one appending write, and one that races a rotation lands in the backup.
    """

    _warned_of: ClassVar[set[tuple[Path, int | None]]] = set()

    def __init__(self, path: Path, rotation: Rotation, falls_back: bool = True) -> None:
        """If it `falls_back`, what the file will not take goes to standard error."""
        super().__init__()
        self.path = path.absolute()
        self._rotation = rotation
        self._falls_back = falls_back
        self._descriptor: int | None = None
        self._is_mid_line = False
        self._queue = LogQueue(self._write)

    def put(self, line: bytes) -> None:
        self._queue.put(line)

    def close(self) -> None:
        if self._queue.is_idle:
            self._close_file()
        super().close()

    def _write(self, lines: Sequence[bytes]) -> None:
        # A file is rotated between pieces, and a pipe mixes longer writes with other processes'.
        is_file = os.path.isfile(self.path)  # noqa: PTH113  # Path's own may raise.
        most = self._rotation.max_size >> 8 if is_file else select.PIPE_BUF
        for piece in in_pieces(lines, most):
            try:
                self._append(b"\n" * self._is_mid_line + piece)
            except OSError as error:
                self._warn_once(error)
                if self._falls_back:
                    to_stderr(piece)

    def _append(self, data: bytes) -> None:
        descriptor = self._current()
        size = os.fstat(descriptor).st_size
        # A link may be /dev/stdout, which is not ours to rename.
        if size and size + len(data) > self._rotation.max_size and not self.path.is_symlink():
            self._rotate(descriptor)
            descriptor = self._current()
        while data:
            data = data[os.write(descriptor, data) :]
            self._is_mid_line = bool(data)

    def _current(self) -> int:
        if self._descriptor is None or not self._is_at_path(self._descriptor):
            self._close_file()
            with suppress(FileExistsError):  # The open then names the fault better.
                self.path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        return self._descriptor

    def _is_at_path(self, descriptor: int) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(descriptor), self.path.stat())
        return False

    def _rotate(self, descriptor: int) -> None:
        try:
            # Unlike flock's, this lock is not shared with forked workers.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return  # Another process is rotating it.
        try:
            if self._is_at_path(descriptor):
                for number in range(self._rotation.backups, 1, -1):
                    with suppress(FileNotFoundError):
                        Path(f"{self.path}.{number - 1}").replace(f"{self.path}.{number}")
                self.path.replace(f"{self.path}.1")
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN)

    def _close_file(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)

    def _warn_once(self, error: OSError) -> None:
        if (fault := (self.path.parent, error.errno)) not in self._warned_of:
            self._warned_of.add(fault)
            message = (
                f"cannot write the log {self.path}: {error.strerror}. Serving goes on, and logs "
                "to standard error until that is mended"
            )
            warning = logging.LogRecord(__name__, logging.WARNING, __file__, 0, message, (), None)
            to_stderr(f"{self.format(warning)}\n".encode())
