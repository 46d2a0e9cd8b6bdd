"""Keys and certificates, which are read again when their files change."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, TypeVar

from npu_serving.core.errors import ServingError

log = logging.getLogger(__name__)

_Value = TypeVar("_Value")
_SECONDS_BETWEEN_LOOKS = 1.0

Digests = frozenset[bytes]


def digest(secret: bytes) -> bytes:
    """Digests are compared, so that the time taken tells nothing of a secret."""
    return hashlib.sha256(secret).digest()


class FromFiles(Generic[_Value]):
    """A value that follows its files. While they are unsound, the last good one stays."""

    def __init__(self, read: Callable[[], _Value], paths: Iterable[Path | None]) -> None:
        self._read = read
        self._paths = [path for path in paths if path]
        self._stamps = self._unsound_stamps = self._stamps_now()
        self._looked_at = time.monotonic()
        self._value = read()

    @property
    def value(self) -> _Value:
        if (now := time.monotonic()) - self._looked_at > _SECONDS_BETWEEN_LOOKS:
            self._looked_at = now
            self._refresh()
        return self._value

    def _refresh(self) -> None:
        if (stamps := self._stamps_now()) == self._stamps:
            return
        try:
            self._value = self._read()
        except ServingError as error:
            if stamps != self._unsound_stamps:
                log.warning("%s; what was read before stays in force", error)
            self._unsound_stamps = stamps
        else:
            self._stamps = stamps
            log.info("read %s again", ", ".join(map(str, self._paths)))

    def _stamps_now(self) -> list[object]:
        return list(map(_stamp, self._paths))


def _stamp(path: Path) -> object:
    try:
        facts = path.stat()
    except OSError:
        return None
    return facts.st_ino, facts.st_size, facts.st_ctime_ns
