import os
import subprocess

import pytest

from npu_serving.backends.onnxruntime import gpu
from npu_serving.backends.onnxruntime.gpu_builds import advice_for
from npu_serving.core.onnxruntime_import import import_onnxruntime
from npu_serving.devices.cuda import Gpu
from npu_serving.doctor.gpu import check_gpu
from npu_serving.doctor.system import check_cache, check_shm
from tests.support.paths import ROOT
from tests.support.server import failed_start


def test_a_missing_shm_is_given_its_flag(tmp_path):
    assert check_shm(tmp_path).status == "ok"
    assert "--shm-size" in check_shm(tmp_path / "gone").fix


def test_a_cache_is_judged_without_being_made(tmp_path):
    (tmp_path / "file").touch()

    assert "not a folder" not in check_cache(tmp_path / "new/cache").detail
    assert "not a folder" in check_cache(tmp_path / "file/cache").detail
    assert not (tmp_path / "new").exists()


@pytest.fixture
def old_gpu(tmp_path, monkeypatch):
    """Returns the advice for the stand-in driver's GPU."""
    if gpu.CUDA in import_onnxruntime().get_available_providers():
        pytest.skip("this ONNX Runtime would start on the stand-in driver")
    source = ROOT / "tests/devices/stand_in_cuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("GPUS", "o")
    return advice_for(Gpu(capability=(7, 0), cuda=(12, 4)), os.uname().machine)


def test_a_gpu_that_refuses_to_open_gives_its_cause(old_gpu, monkeypatch):
    monkeypatch.setenv("GPUS", "x")

    check = check_gpu()

    assert check.status == "warn"
    assert "out of memory" in check.detail
    assert "--gpus all" in check.fix


def test_the_cpu_build_is_told_the_build_for_this_gpu_and_driver(old_gpu):
    check = check_gpu()

    assert (check.status, check.fix) == ("warn", old_gpu)
    assert check.detail.endswith("built for the CPU alone")


def test_the_server_names_the_same_build(old_gpu, affine_model):
    assert old_gpu in failed_start("--model", affine_model, "--gpu_ids", "0", "--no_fallback")
