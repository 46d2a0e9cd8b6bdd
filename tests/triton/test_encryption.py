"""Encrypted models: our own format, and Paddle Serving's."""

import base64
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from npu_serving.core.errors import ServingError
from npu_serving.encryption.archive import decrypt_archive, encrypt_archive
from tests.support import paddle_models
from tests.support.emulator import Emulator
from tests.support.server import failed_start, serving, wait_until
from tests.support.stock import stock_environment, stock_server_environment
from tests.support.triton import Client, row, x_to_y

KEY = bytes(range(32))
SECRET = np.random.default_rng(7).integers(1, 500, 64).astype(np.float32)
PADDLE_ENCRYPTS = """
import sys
from paddle.base.core import CipherFactory, CipherUtils
key = CipherUtils.gen_key_to_file(128, sys.argv[1])
for plain, sealed in zip(sys.argv[2::2], sys.argv[3::2]):
    CipherFactory.create_cipher().encrypt_to_file(open(plain, "rb").read(), key, sealed)
"""
STOCK_ASKS = """
import sys, numpy as np
from paddle_serving_client import Client
client = Client()
client.load_client_config(sys.argv[1])
client.use_key(sys.argv[2])
client.connect(["127.0.0.1:" + sys.argv[3]], encryption=True)
print(client.predict({"x": np.ones((1, 13), "float32")}, ["price"], batch=True)["price"].item())
"""


def encrypt(*arguments):
    command = [sys.executable, "-m", "npu_serving", "encrypt", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.fixture
def private():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.fixture
def encrypted(tmp_path):
    (plain := tmp_path / "plain" / "inner").mkdir(parents=True)
    (plain / "权重").write_bytes(np.random.default_rng(0).bytes((2 << 20) + 5))
    encrypt_archive(plain.parent, [plain / "权重"], tmp_path / "sealed", KEY)
    return tmp_path / "sealed"


def test_an_encrypted_folder_opens_as_it_was(encrypted, tmp_path):
    decrypt_archive(encrypted, tmp_path / "opened", KEY)

    assert (tmp_path / "opened/inner/权重").read_bytes() == (
        tmp_path / "plain/inner/权重"
    ).read_bytes()


def test_a_file_encrypted_in_format_1_still_opens(tmp_path):
    decrypt_archive(Path(__file__).with_name("format-1.sealed"), tmp_path, KEY)

    assert (tmp_path / "note.txt").read_text() == "sealed in format 1\n"


PIECE = (1 << 20) + 16


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:10] + bytes([data[10] ^ 1]) + data[11:],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data[: 40 + 2 * PIECE],
        lambda data: data + b"\0",
        lambda data: (
            data[:40]
            + data[40 + PIECE : 40 + 2 * PIECE]
            + data[40 : 40 + PIECE]
            + data[40 + 2 * PIECE :]
        ),
    ],
    ids=["salt", "last byte", "last piece gone", "added to", "pieces swapped"],
)
def test_any_change_to_an_encrypted_file_is_found(encrypted, tmp_path, damage):
    encrypted.write_bytes(damage(encrypted.read_bytes()))

    with pytest.raises(ServingError, match="cut off or altered"):
        decrypt_archive(encrypted, tmp_path / "opened", KEY)


@pytest.mark.slow
def test_plain_weights_never_rest_on_disk_and_the_cache_still_saves_a_compile(
    repository, tmp_path, private
):
    agent = (
        f'model_repository_agents {{ agents {{ name: "decrypt" parameters {{ key: "key_file" '
        f'value: "{tmp_path}/key" }} }} }}'
    )
    file = repository.onnx("plain", "(float[N, 64] x) => (float[N, 64] y) { y = Mul(x, w) }", agent)
    model = onnx.load(file)
    model.graph.initializer.append(onnx.numpy_helper.from_array(SECRET, "w"))
    onnx.save(model, file)
    assert (
        encrypt(file.parents[1], "-o", repository.root / "m", "--key", tmp_path / "key").returncode
        == 0
    )
    shutil.rmtree(file.parents[1])
    emulator = Emulator(tmp_path / "host", "310P:0")
    flags = ("--use_ascend_cl", "--cache_dir", tmp_path / "cache", "--private_dir", private)
    (temporary := tmp_path / "tmp").mkdir()

    for _ in range(2):
        with repository.serving(
            *flags, prefix=emulator.prefix, env={"TMPDIR": str(temporary)}
        ) as server:
            client = Client(server, "http")
            assert np.array_equal(client.run("m", {"x": row(1, 64)})["y"][0], SECRET)
            assert files_in(private) == []

            [worker] = server.workers
            worker.kill()
            server.wait_for(lambda: "back in service" in server.log)
            assert np.array_equal(client.run("m", {"x": row(1, 64)})["y"][0], SECRET)
            wait_until(lambda: files_in(private) == [])
            for path in files_in(tmp_path):
                assert SECRET.tobytes() not in path.read_bytes(), path

    assert emulator.compiles() == 1
    assert [path.suffix for path in files_in(tmp_path / "cache")] == [".sealed"]
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600
    assert list(private.iterdir()) == []


def test_a_killed_server_leaves_no_plain_file(repository, tmp_path, private):
    script = repository.python(
        "plain", "def execute(self, rs): return [reply(y=get(r)) for r in rs]", x_to_y()
    )
    encrypt(script.parents[1], "-o", repository.root / "m", "--key", tmp_path / "key")
    shutil.rmtree(script.parents[1])

    with repository.serving(
        "--model_key_file", tmp_path / "key", "--private_dir", private
    ) as server:
        assert Client(server, "grpc").run("m", {"x": row(1)})
        assert [path.name for path in files_in(private)] == ["model.py"]
        server.process.kill()
        server.process.wait()

    wait_until(lambda: not list(private.iterdir()))


def test_a_model_folder_is_served_with_its_key_and_with_no_other(tmp_path):
    locked, x = tmp_path / "locked", np.ones((1, 13), np.float32)
    encrypt(paddle_models.linear_model(), "-o", locked, "--key", tmp_path / "key")
    (tmp_path / "other").write_text(KEY.hex())
    (tmp_path / "key").write_bytes(
        b"\xef\xbb\xbf" + (tmp_path / "key").read_bytes().upper().replace(b"\n", b"\r\n")
    )
    flags = ("--model", locked, "--cache_dir", tmp_path / "cache", "--model_key_file")

    with serving(*flags, tmp_path / "key") as server:
        np.testing.assert_allclose(
            server.predict({"x": x})["price"], paddle_models.linear_answer(x), rtol=1e-5
        )
    assert "the key is wrong" in failed_start(*flags, tmp_path / "other")
    assert "--model_key_file" in failed_start("--model", locked)
    assert "not a tmpfs" in failed_start(*flags, tmp_path / "key", "--private_dir", "/proc")
    assert "exists already" in encrypt(locked, "-o", locked, "--key", tmp_path / "key").stderr


@pytest.fixture
def by_paddle(tmp_path):
    """As Paddle Serving's tools leave it, by Paddle's own cipher, with the key beside it."""
    plain, folder = paddle_models.linear_model(), tmp_path / "encrypt_server"
    folder.mkdir()
    [graph], [weights] = plain.glob("*.pdmodel"), plain.glob("*.pdiparams")
    pairs = [graph, folder / "encrypt_model", weights, folder / "encrypt_params"]
    done = stock_server_environment().run(PADDLE_ENCRYPTS, tmp_path / "key", *pairs)
    assert done.returncode == 0, done.stderr
    shutil.copy(plain / "serving_server_conf.prototxt", folder)
    return folder


@pytest.mark.slow
def test_the_stock_client_unlocks_a_folder_that_paddle_encrypted(by_paddle, tmp_path):
    flags = ("--model", by_paddle, "--use_encryption_model", "--cache_dir", tmp_path / "cache")
    (script := tmp_path / "ask.py").write_text(STOCK_ASKS)
    wrong = {"key": base64.b64encode(os.urandom(16)).decode()}
    with serving(*flags, wait=False) as server:
        server.wait_for(lambda: "waiting for a client" in server.log)
        assert "does not open" in server.post_json(wrong, "/")[1]["message"]
        assert not server.is_ready()

        for _ in range(2):
            done = stock_environment().run(
                script,
                by_paddle / "serving_server_conf.prototxt",
                tmp_path / "key",
                server.port,
            )
            assert done.returncode == 0, done.stderr
            assert float(done.stdout.split()[-1]) == pytest.approx(
                paddle_models.linear_answer(np.ones((1, 13))).item(), rel=1e-5
            )
        assert "not the model's key" in server.post_json(wrong, "/")[1]["message"]
    assert len(files_in(by_paddle)) == 3


@pytest.mark.slow
def test_a_key_inside_the_folder_opens_it_at_once(by_paddle, tmp_path):
    shutil.copy(tmp_path / "key", by_paddle)

    with serving(
        "--model", by_paddle, "--use_encryption_model", "--cache_dir", tmp_path / "cache"
    ) as server:
        assert server.predict({"x": np.ones((1, 13), np.float32)})["price"].shape == (1, 1)
