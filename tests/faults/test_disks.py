"""Full and read-only disks, each a tmpfs in a mount namespace. Every card here is emulated."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from npu_serving.core.spec import default_cache_dir
from tests.support import onnx_models, paddle_models
from tests.support.emulator import Emulator
from tests.support.namespace import with_mounts
from tests.support.server import failed_start, serving

pytestmark = pytest.mark.slow

FULL = "No space left on device"
WIDTH = 1 << 16


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "disk").mkdir()
    return tmp_path / "disk"


@pytest.fixture
def heavy(tmp_path):
    """`y` is `x` doubled, by 256 KB of weights."""
    graph = f"(float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{ y = Mul(x, w) }}"
    (tmp_path / "heavy").mkdir()
    model = onnx.load(path := onnx_models.save(tmp_path / "heavy", "model", graph))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(WIDTH, 2, "f"), "w"))
    onnx.save(model, path)
    return path


def warnings_in(server):
    assert "Traceback" not in server.log
    return [line for line in server.log.splitlines() if "WARNING" in line]


def test_a_disk_that_fills_as_atc_writes_gives_way_to_a_temporary_cache(tmp_path, disk, heavy):
    """There is room for atc's input, but not for its output too."""
    emulator = Emulator(tmp_path / "host", "910:6")
    prefix = [*with_mounts((disk, "size=340k")), *emulator.prefix]
    flags = ["--model", heavy, "--cache_dir", disk, "--use_ascend_cl", "--no_fallback"]

    with serving(*flags, "--batch_infer_size", 1, "--accuracy_guard=off", prefix=prefix) as server:
        assert (server.predict({"x": np.ones((1, WIDTH), "f")})["y"] == 2).all()

    [warning] = warnings_in(server)
    assert f"cannot write to the cache {disk} ({FULL})" in warning
    assert emulator.compiles() == 2


def test_a_conversion_that_fills_the_disk_is_made_elsewhere_and_is_no_refusal(disk):
    """There is room for the converter's orders, but not for what it makes."""
    x, model = np.ones((1, 13), "f"), paddle_models.linear_model()
    prefix = with_mounts((disk, "size=4k"))

    with serving("--model", model, "--cache_dir", disk, prefix=prefix) as server:
        assert np.allclose(server.predict({"x": x})["price"], paddle_models.linear_answer(x))
        assert server.status()["models"][0]["backend"] == "onnxruntime"

    [warning] = warnings_in(server)
    assert FULL in warning and "--cache_dir" in warning


def test_under_a_read_only_home_and_with_no_shared_memory_paddle_still_serves(disk):
    prefix = with_mounts((disk, "ro"), ("/dev/shm", "ro"))
    environment = {"HOME": str(disk), "NPU_SERVING_CACHE": "", "XDG_CACHE_HOME": ""}
    flags = ["--model", paddle_models.unconvertible_model()]

    with serving(*flags, prefix=prefix, env=environment) as server:
        assert np.allclose(server.predict({"x": np.full((1, 3), 3, "f")})["y"], np.log(2))

    [warning] = warnings_in(server)
    assert f"{disk}/.cache/npu_serving (Read-only file system)" in warning


def test_with_nowhere_to_write_the_start_fails_in_one_line(disk, affine_model):
    prefix = with_mounts((disk, "ro"), ("/dev/shm", "ro"))
    flags = ["--model", affine_model, "--cache_dir", disk]

    error = failed_start(*flags, prefix=prefix, env={"TMPDIR": str(disk)})

    assert "Read-only file system) or to a temporary folder; give --cache_dir" in error


@pytest.mark.parametrize(
    ("size", "work"), [("64k", "cannot decrypt"), ("400k", "cannot convert or compile")]
)
def test_an_encrypted_model_that_outgrows_dev_shm_says_so_and_never_spills_to_a_disk(
    tmp_path, heavy, size, work
):
    locked, key = tmp_path / "locked", tmp_path / "key"
    encrypt = [sys.executable, "-m", "npu_serving", "encrypt", heavy.parent, "-o", locked]
    subprocess.run([*encrypt, "--key", key], check=True, capture_output=True)
    emulator = Emulator(tmp_path / "host", "910:6")
    flags = ["--model", locked, "--model_key_file", key, "--cache_dir", tmp_path / "cache"]
    prefix = [*with_mounts(("/dev/shm", f"size={size}")), *emulator.prefix]

    error = failed_start(*flags, "--use_ascend_cl", "--no_fallback", prefix=prefix)

    assert work in error and FULL in error and "give --private_dir" in error
    assert emulator.compiles() == 0


def test_a_compile_that_fails_with_no_shared_memory_names_it_and_falls_back(tmp_path, affine_model):
    emulator = Emulator(tmp_path / "host", "910:6")
    emulator.atc(error="EC0010")
    flags = ["--model", affine_model, "--use_ascend_cl", "--batch_gears", "1,7"]
    prefix = [*with_mounts(("/dev/shm", "size=4k")), *emulator.prefix]

    with serving(*flags, prefix=prefix, env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        [model] = server.status()["models"]

    assert model["devices"] == ["cpu"] and "--shm-size" in model["fallback"]


def test_a_user_with_no_name_and_no_home_still_has_a_cache_folder(monkeypatch):
    for name in ("HOME", "NPU_SERVING_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("os.getuid", lambda: 1_234_567)

    assert str(default_cache_dir()) == "/.cache/npu_serving"
