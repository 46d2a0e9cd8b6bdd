"""Makes temporary caches, for when the real one is full or read-only."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from npu_serving.core.exit_cleanup import remove_after

PRIVATE_PREFIX = "npu_serving-private-"
"""Of a folder that holds a decrypted model. Nothing made in it may be moved to a disk."""

_SHARED_MEMORY = Path("/dev/shm")


class _TemporaryCache:
    def __init__(self, parent: Path) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="npu_serving-", dir=parent))
        remove_after(self, self.path)


_made: dict[tuple[Path, Path], _TemporaryCache] = {}
"""By the cache that each stands in for, and the folder that it lies in."""


def is_private(path: Path) -> bool:
    return any(part.startswith(PRIVATE_PREFIX) for part in path.parts)


def existing(cache_dir: Path) -> list[Path]:
    return [each.path for (real, _), each in list(_made.items()) if real == cache_dir]


def candidates(cache_dir: Path) -> Iterator[Path]:
    """Each is made when it is reached. Memory comes last, as a cache's disk often has /tmp too."""
    if is_private(cache_dir):
        return
    for parent in dict.fromkeys([Path(os.environ.get("TMPDIR") or "/tmp"), _SHARED_MEMORY]):
        key = cache_dir, parent.absolute()
        with suppress(OSError):
            if key not in _made:
                _made.setdefault(key, _TemporaryCache(key[1]))
        if key in _made:
            yield _made[key].path
