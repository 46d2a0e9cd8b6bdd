"""Finding an encrypted folder's key. Only such a folder makes us import `cryptography`."""

from pathlib import Path
from typing import TYPE_CHECKING

from npu_serving.core.errors import bad_setup
from npu_serving.encryption.keys import read_key
from npu_serving.formats.folder import SEALED, file_named

if TYPE_CHECKING:
    from npu_serving.encryption.decrypted_model import DecryptedModel


def key_for(folder: Path, key_file: Path | None) -> bytes | None:
    """The stock server keeps a Paddle model's key beside it, in the file `key`."""
    beside = None if file_named(folder, SEALED) else file_named(folder, "key")
    return read_key(path) if (path := beside or key_file) else None


def vault_for(
    folder: Path, key: bytes | None, cache_dir: Path, private_dir: Path | None
) -> "DecryptedModel":
    from npu_serving.encryption.decrypted_model import DecryptedModel

    if key is None:
        raise bad_setup(f"{folder} is encrypted; name its key with --model_key_file")
    return DecryptedModel(folder, key, cache_dir, private_dir)
