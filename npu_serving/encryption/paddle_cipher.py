"""Reads and writes Paddle Serving's encrypted folders.

Each file is a 16-byte counter, then AES in CTR mode.
"""

import secrets
import shutil
from pathlib import Path

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from npu_serving.core.errors import ServingError, bad_setup
from npu_serving.core.spec import Format
from npu_serving.formats.folder import PADDLE_ENCRYPTED, file_named
from npu_serving.formats.paddle_model import read_program
from npu_serving.formats.prototxt import SERVER_CONFIG

ENCRYPTED_NAMES = (PADDLE_ENCRYPTED, "encrypt_params")
_PLAIN_NAMES = ("__model__", "__params__")
_COUNTER_BYTES = 16


def encrypted_files(folder: Path) -> list[Path]:
    found = {name: file_named(folder, name) for name in ENCRYPTED_NAMES}
    if missing := [name for name, path in found.items() if path is None]:
        raise bad_setup(f"{folder} lacks {missing[0]}; copy the whole encrypted folder")
    return list(filter(None, found.values()))


def decrypt_folder(source: Path, folder: Path, key: bytes) -> None:
    graph, weights = (folder / name for name in _PLAIN_NAMES)
    encrypted_graph, encrypted_weights = encrypted_files(source)
    try:
        _decrypt(encrypted_graph, graph, key)
        read_program(Format.PADDLE, graph)
    except (ServingError, ValueError):
        # This cipher proves nothing, so the only sign is a program that does not parse.
        raise bad_setup(f"the key does not open {source}") from None
    try:
        _decrypt(encrypted_weights, weights, key)
    except ValueError:
        raise bad_setup(f"{encrypted_weights} is cut off; copy it again") from None
    if config := file_named(source, SERVER_CONFIG):
        shutil.copyfile(config, folder / SERVER_CONFIG)


def encrypt_in_place(graph: Path, weights: Path, key: bytes) -> None:
    """Replaces the two files with encrypted ones, under the stock names."""
    for source, name in zip((graph, weights), ENCRYPTED_NAMES, strict=True):
        source.touch()  # A model may have no weights.
        with source.open("rb") as plain, source.with_name(name).open("wb") as encrypted:
            encrypted.write(counter := secrets.token_bytes(_COUNTER_BYTES))
            cipher = Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor()
            while block := plain.read(1 << 20):
                encrypted.write(cipher.update(block))
        source.unlink()


def _decrypt(source: Path, target: Path, key: bytes) -> None:
    with source.open("rb") as encrypted, target.open("wb") as plain:
        cipher = Cipher(algorithms.AES(key), modes.CTR(encrypted.read(_COUNTER_BYTES))).decryptor()
        while block := encrypted.read(1 << 20):
            plain.write(cipher.update(block))
