"""A folder in Paddle Serving's encrypted form. Its server waits, unready, until it gets the key."""

import shutil

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from tests.support import paddle_models

KEY = bytes(range(32))
_COUNTER = bytes(16)


def locked_model(parent):
    plain, folder = paddle_models.linear_model(), parent / "locked"
    folder.mkdir()
    for pattern, name in [("*.pdmodel", "encrypt_model"), ("*.pdiparams", "encrypt_params")]:
        [file] = plain.glob(pattern)
        cipher = Cipher(algorithms.AES(KEY), modes.CTR(_COUNTER)).encryptor()
        (folder / name).write_bytes(_COUNTER + cipher.update(file.read_bytes()))
    shutil.copy(plain / "serving_server_conf.prototxt", folder)
    return folder
