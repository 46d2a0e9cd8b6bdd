"""Key files. Ours hold 32 bytes as hex; Paddle's hold 16 bytes as they are."""

import os
import re
import secrets
from pathlib import Path

from npu_serving.core.errors import bad_setup
from npu_serving.core.shortages import cannot_read
from npu_serving.core.text import read_text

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
    with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(secrets.token_hex(_KEY_BYTES) + "\n")
