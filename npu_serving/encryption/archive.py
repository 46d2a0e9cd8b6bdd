"""Stores a folder as one encrypted, authenticated file.

Format 1: `NPUSEAL`, the version as a byte and a 32-byte salt; then a tar archive in pieces of
1 MiB, each under AES-256-GCM. The file's key is HKDF-SHA256 of the user's key and the salt. A
piece's nonce is its number and whether it is the last, so none can be moved, dropped or added.
"""

import io
import os
import shutil
import tarfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from npu_serving.core.errors import bad_setup

_MAGIC = b"NPUSEAL"
_VERSION = 1
_SALT_BYTES = 32
_PIECE = 1 << 20
_TAG_BYTES = 16


class _Cipher:
    def __init__(self, key: bytes, header: bytes) -> None:
        own = HKDF(SHA256(), 32, header[-_SALT_BYTES:], b"npu_serving sealed folder").derive(key)
        self._aes, self._header, self._count = AESGCM(own), header, 0

    def encrypt(self, piece: bytes, is_last: bool) -> bytes:
        return self._aes.encrypt(self._nonce(is_last), piece, self._header)

    def decrypt(self, piece: bytes, is_last: bool) -> bytes:
        return self._aes.decrypt(self._nonce(is_last), piece, self._header)

    def _nonce(self, is_last: bool) -> bytes:
        self._count += 1
        return self._count.to_bytes(11, "big") + bytes([is_last])


class _EncryptingWriter:
    """Only the last piece is short, even if that leaves it empty."""

    def __init__(self, file: BinaryIO, cipher: _Cipher) -> None:
        self._file, self._cipher, self._pending = file, cipher, bytearray()

    def write(self, data: bytes) -> None:
        self._pending += data
        while len(self._pending) >= _PIECE:
            self._file.write(self._cipher.encrypt(bytes(self._pending[:_PIECE]), False))
            del self._pending[:_PIECE]

    def finish(self) -> None:
        self._file.write(self._cipher.encrypt(bytes(self._pending), True))


class _DecryptingReader:
    def __init__(self, file: BinaryIO, cipher: _Cipher) -> None:
        self._file, self._cipher = file, cipher
        self._piece, self._is_last = io.BytesIO(), False

    def read(self, size: int) -> bytes:
        while not (data := self._piece.read(size)) and not self._is_last:
            encrypted = self._file.read(_PIECE + _TAG_BYTES)
            self._is_last = len(encrypted) < _PIECE + _TAG_BYTES
            self._piece = io.BytesIO(self._cipher.decrypt(encrypted, self._is_last))
        return data


def encrypt_archive(folder: Path, files: Iterable[Path], target: Path, key: bytes) -> None:
    """The files keep their places under `folder`. A link is stored as what it leads to."""
    header = _MAGIC + bytes([_VERSION]) + os.urandom(_SALT_BYTES)
    with target.open("wb") as output:
        output.write(header)
        writer: Any = _EncryptingWriter(output, _Cipher(key, header))
        with tarfile.open(fileobj=writer, mode="w|") as archive:
            for path in files:
                entry = tarfile.TarInfo(path.relative_to(folder).as_posix())
                entry.size = path.stat().st_size
                with path.open("rb") as file:
                    archive.addfile(entry, file)
        writer.finish()


def decrypt_archive(source: Path, folder: Path, key: bytes) -> None:
    """After an error, `folder` may hold a part."""
    with source.open("rb") as file:
        header = file.read(len(_MAGIC) + 1 + _SALT_BYTES)
        if len(header) <= len(_MAGIC) or not header.startswith(_MAGIC):
            raise bad_setup(f"{source} was not made by npu-serving encrypt")
        if (version := header[len(_MAGIC)]) != _VERSION:
            raise bad_setup(f"{source} has format {version}, but this release reads {_VERSION}")
        reader: Any = _DecryptingReader(file, _Cipher(key, header))
        try:
            _extract(reader, folder)
            while reader.read(_PIECE):  # Only the last piece proves that none is missing.
                pass
        except (InvalidTag, tarfile.TarError):
            raise bad_setup(
                f"cannot decrypt {source}: the key is wrong, or the file is cut off or altered"
            ) from None


def _extract(stream: Any, folder: Path) -> None:
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for entry in archive:
            name = PurePosixPath(entry.name)
            content = archive.extractfile(entry) if entry.isfile() else None
            if content is None or name.is_absolute() or ".." in name.parts:
                raise tarfile.TarError(entry.name)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                shutil.copyfileobj(content, file, _PIECE)
