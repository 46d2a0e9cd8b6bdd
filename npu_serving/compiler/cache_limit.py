"""Keeps the cache under its size limit, by removing the least recently used entries."""

import asyncio
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from npu_serving.compiler import cache
from npu_serving.core import snapshot, temporary_caches
from npu_serving.core.background import in_background
from npu_serving.core.cache_holds import FOLDER_LOCK, Holds, unheld

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1
_INSTALLED = "converter"
"""The user put it there, and no server could get it back."""


@dataclass(frozen=True)
class CacheLimit:
    """Trims a cache in the background, whenever the entries in use have changed."""

    cache_dir: Path
    max_bytes: int

    async def enforce(self) -> None:
        """Start it once the first models have loaded, so that their entries are held."""
        seen, has_warned = -1, False
        while True:
            if seen != Holds.changes:
                seen = Holds.changes
                with suppress(OSError, RuntimeError):  # The latter if no thread can be had now.
                    for temporary_dir in temporary_caches.existing(self.cache_dir):
                        await in_background(trim, temporary_dir, self.max_bytes)
                    size = await in_background(trim, self.cache_dir, self.max_bytes)
                    if size > self.max_bytes and not has_warned:
                        log.warning(
                            "the cache %s stays over its limit, since %d bytes of it are in use "
                            "or read-only; raise --cache_max_size",
                            *(self.cache_dir, size),
                        )
                    has_warned = size > self.max_bytes
            await asyncio.sleep(_CHECK_SECONDS)


def trim(cache_dir: Path, max_bytes: int) -> int:
    """Gives the size that is left. The copies of loaded models count, but are never removed."""
    snapshot.sweep(cache_dir / snapshot.FOLDER)
    size, found = _size_of(cache_dir / snapshot.FOLDER), []
    for path, remove in _removable(cache_dir):
        with suppress(OSError):
            found.append((path.stat().st_mtime_ns, _size_of(path), path, remove))
            size += found[-1][1]
    for _, own_size, path, remove in sorted(found, key=lambda each: each[0]):
        if size <= max_bytes:
            break
        with suppress(OSError):
            remove()
            log.info("removed %s, to keep the cache under --cache_max_size", path)
        if not path.exists():  # Another server may have removed it first.
            size -= own_size
    return size


def _removable(cache_dir: Path) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Only what we made, since the folder may hold the user's own files too."""
    for entry in cache.all_entries(cache_dir):
        if entry.parent.name != _INSTALLED:
            yield entry, partial(cache.evict, entry)
    for pattern in (f"sealed/{cache.ANY_NAME}.sealed", "logs/atc-*.log"):
        for file in cache_dir.glob(pattern):
            yield file, partial(_remove_file, file)
    folders = [*cache_dir.glob(f"tensorrt/{cache.ANY_NAME}-*")]
    if (cache_dir / "locks").is_dir():  # A compile makes both.
        folders += cache_dir.glob("operators/*")
    for folder in folders:
        yield folder, partial(_remove_folder, folder)


def _remove_file(file: Path) -> None:
    with unheld(file):
        file.unlink()


def _remove_folder(folder: Path) -> None:
    (folder / FOLDER_LOCK).touch()
    with unheld(folder / FOLDER_LOCK):
        # Moved first, so that a compile that starts now gets a new folder.
        shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}-removed")))


def _size_of(path: Path) -> int:
    size = path.stat().st_size if path.is_file() else 0
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(OSError):
                size += Path(folder, name).lstat().st_size
    return size
