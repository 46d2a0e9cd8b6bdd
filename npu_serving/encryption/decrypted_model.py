"""Decrypts a model into memory, and keeps the plain files only while they are read."""

import asyncio
import errno
import logging
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from npu_serving.compiler.cache import digest
from npu_serving.core.background import in_background
from npu_serving.core.errors import ServingError, bad_setup
from npu_serving.core.exit_cleanup import remove_after
from npu_serving.core.shortages import cannot
from npu_serving.core.snapshot import Snapshot
from npu_serving.core.spec import EngineOptions, Format, ModelFiles
from npu_serving.core.temporary_caches import PRIVATE_PREFIX
from npu_serving.encryption import paddle_cipher
from npu_serving.encryption.archive import decrypt_archive, encrypt_archive
from npu_serving.formats.folder import ENCRYPTED_ARCHIVE, file_named
from npu_serving.formats.prototxt import SERVER_CONFIG

log = logging.getLogger(__name__)


_IN_MEMORY = ("tmpfs", "ramfs")


class PrivateFolder:
    """Holds a folder in memory that only this user can read, and that ends with this process."""

    def __init__(self, parent: Path | None) -> None:
        parent = _checked(parent)
        try:
            self.path = Path(tempfile.mkdtemp(prefix=PRIVATE_PREFIX, dir=parent))
            self.remove = remove_after(self, self.path)
        except OSError as error:
            raise cannot(f"make a folder to decrypt into, in {parent}", error) from None

    def empty(self) -> None:
        for inner in self.path.iterdir():
            shutil.rmtree(inner, ignore_errors=True)


def _checked(parent: Path | None) -> Path:
    folder = (parent or Path("/dev/shm")).resolve()
    if _file_system(folder) not in _IN_MEMORY or not os.access(folder, os.W_OK):
        raise bad_setup(
            f"a decrypted model may lie only in memory, and {folder} is not a tmpfs that this "
            "user can write to; name one with --private_dir"
        )
    return folder


def _file_system(folder: Path) -> str:
    mounts = [line.split()[1:3] for line in Path("/proc/self/mounts").read_text().splitlines()]
    above = {Path(at.replace("\\040", " ")): kind for at, kind in mounts}
    return next((above[each] for each in (folder, *folder.parents) if each in above), "")


class DecryptedModel:
    """Provides an encrypted model's plain files inside `opened`, and encrypts its compile cache."""

    def __init__(self, source: Path, key: bytes, cache_dir: Path, private_dir: Path | None) -> None:
        """`source` is a folder that either we or Paddle Serving encrypted."""
        encrypted = file_named(source, ENCRYPTED_ARCHIVE)
        originals = [encrypted] if encrypted else paddle_cipher.encrypted_files(source)
        config = [] if encrypted else [*filter(None, [file_named(source, SERVER_CONFIG)])]
        # A restarted worker decrypts again, and must find the model that was loaded.
        self._snapshot = snapshot = Snapshot([*originals, *config], cache_dir)
        self._sources, self._name = list(map(snapshot.path_of, originals)), originals[0]
        self._decrypt: Callable[[Path, bytes], None] = (
            partial(decrypt_archive, self._sources[0])
            if encrypted
            else partial(paddle_cipher.decrypt_folder, self._sources[0].parent)
        )
        self._key = key
        self._encrypted_cache = cache_dir / "sealed"
        self._private = PrivateFolder(private_dir)
        self.files = self._private.path / "model"
        self.cache_dir = self._private.path / "cache"
        """Takes the place of the real one, which gets it encrypted."""
        self._digest: str | None = None
        self._cached: list[tuple[Path, int]] = []
        self._readers = 0
        self._changing = asyncio.Lock()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with self._changing:
            if not self._readers:
                await in_background(self._open)
            self._readers += 1
        try:
            yield
        finally:
            async with self._changing:
                self._readers -= 1
                if not self._readers:
                    await in_background(self._close)

    def confine(self, options: EngineOptions) -> EngineOptions:
        """So that all that is made from the model stays in memory too."""
        return replace(options, cache_dir=self.cache_dir, scratch=self.cache_dir)

    def discard(self) -> None:
        self._private.remove()
        self._snapshot.close()

    def _open(self) -> None:
        self._snapshot.check()
        self._digest = digest(ModelFiles(Format.OTHER, self._sources[0], tuple(self._sources[1:])))
        try:
            self.files.mkdir()
            self._decrypt(self.files, self._key)
            self._open_cache()
        except BaseException as error:
            self._private.empty()
            if isinstance(error, ServingError):
                own, given = (str(each.parent) for each in (self._sources[0], self._name))
                raise ServingError(error.cause, error.message.replace(own, given)) from None
            if not isinstance(error, OSError):
                raise
            advice = "; enlarge it, or give --private_dir" if error.errno == errno.ENOSPC else ""
            where = self._private.path.parent
            raise bad_setup(
                f"cannot decrypt {self._name} into {where}: {error.strerror}{advice}"
            ) from None

    def _open_cache(self) -> None:
        self.cache_dir.mkdir()
        self._snapshot.holds.add(self._entry, self._entry)
        try:
            if self._entry.exists():
                decrypt_archive(self._entry, self.cache_dir, self._key)
        except ServingError as error:  # Each entry inside has checksums, so a part does no harm.
            log.warning("the encrypted cache entry is made again: %s", error)
        self._cached = self._cache_listing()

    def _close(self) -> None:
        partial_entry = self._entry.with_suffix(f".{os.getpid()}-{id(self)}")
        try:
            if (listing := self._cache_listing()) != self._cached:
                self._encrypted_cache.mkdir(parents=True, exist_ok=True)
                try:
                    encrypt_archive(
                        self.cache_dir, [path for path, _ in listing], partial_entry, self._key
                    )
                    self._snapshot.holds.add(self._entry, partial_entry)
                    partial_entry.replace(self._entry)
                finally:
                    partial_entry.unlink(missing_ok=True)
        except OSError as error:
            log.warning("cannot keep %s, so it will be compiled again: %s", self._entry, error)
        finally:
            self._private.empty()

    @property
    def _entry(self) -> Path:
        return self._encrypted_cache / f"{str(self._digest)[:32]}.sealed"

    def _cache_listing(self) -> list[tuple[Path, int]]:
        entries = (path for path in self.cache_dir.glob("*/*/**/*") if path.is_file())
        return sorted((path, path.stat().st_mtime_ns) for path in entries)
