"""Reads and writes key files. Ours hold 32 bytes as hex; Paddle's hold 16 raw bytes.

Only an encrypted folder makes the server import `cryptography`.
"""

import os
import re
import secrets
from pathlib import Path
from typing import TYPE_CHECKING

from npu_serving.core.errors import bad_setup
from npu_serving.core.shortages import cannot_read
from npu_serving.core.text import read_text
from npu_serving.formats.folder import ENCRYPTED_ARCHIVE, file_named

if TYPE_CHECKING:
    from npu_serving.encryption.decrypted_model import DecryptedModel


_KEY_BYTES = 32
_RAW_SIZES = (16, 24, 32)


def read_key(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise cannot_read(f"the key {path}", error) from None
    if len(data) in _RAW_SIZES:
        return data
    if not re.fullmatch(r"[0-9A-Fa-f]{64}", text := read_text(path).strip()):
        raise bad_setup(
            f"{path} is not a key; expected 64 hex digits, as npu-serving encrypt writes"
        )
    return bytes.fromhex(text)


def write_new_key(path: Path) -> None:
    _write_private(path, f"{secrets.token_hex(_KEY_BYTES)}\n".encode())


def paddle_key(path: Path) -> bytes:
    """A new key, unless the file has one: that may be the only key of an earlier model."""
    if not path.exists():
        _write_private(path, secrets.token_bytes(_RAW_SIZES[0]))
    if (key := read_key(path)) != path.read_bytes():
        raise bad_setup(
            f"{path} is not a key in Paddle's form, which its clients send; move it away"
        )
    return key


def _write_private(path: Path, content: bytes) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)


def key_for(folder: Path, key_file: Path | None) -> bytes | None:
    """The stock server keeps a Paddle model's key beside it, in the file `key`."""
    beside = None if file_named(folder, ENCRYPTED_ARCHIVE) else file_named(folder, "key")
    return read_key(path) if (path := beside or key_file) else None


def decrypted_model_for(
    folder: Path, key: bytes | None, cache_dir: Path, private_dir: Path | None
) -> "DecryptedModel":
    from npu_serving.encryption.decrypted_model import DecryptedModel

    if key is None:
        raise bad_setup(f"{folder} is encrypted; name its key with --model_key_file")
    return DecryptedModel(folder, key, cache_dir, private_dir)
