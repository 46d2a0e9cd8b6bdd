"""Keys and certificates, which are read again when their files change."""

import hashlib
import logging
import threading
import time
import weakref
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
        self.value = read()
        if self._paths:
            threading.Thread(
                target=_follow, args=[weakref.ref(self)], name="npu_serving-secrets", daemon=True
            ).start()

    def _refresh(self) -> None:
        if (stamps := self._stamps_now()) == self._stamps:
            return
        try:
            self.value = self._read()
        except ServingError as error:
            if stamps != self._unsound_stamps:
                log.warning("%s; what was read before stays in force", error)
            self._unsound_stamps = stamps
        else:
            self._stamps = stamps
            log.info("read %s again", ", ".join(map(str, self._paths)))

    def _stamps_now(self) -> list[object]:
        return list(map(_stamp, self._paths))


def _follow(reference: "weakref.ref[FromFiles[_Value]]") -> None:
    """In a thread, so that no request waits for the disk."""
    while followed := reference():
        try:
            followed._refresh()
        except OSError as error:
            log.debug("cannot look at the keys or certificates: %s", error)
        del followed
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _stamp(path: Path) -> object:
    try:
        facts = path.stat()
    except OSError:
        return None
    return facts.st_ino, facts.st_size, facts.st_ctime_ns
