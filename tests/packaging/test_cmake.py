import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.packaging.installing import ONES, install, need, required_by, run
from tests.support.paddle_models import linear_answer, linear_model
from tests.support.paths import ROOT
from tests.support.server import running

pytestmark = pytest.mark.slow

ASCEND_910 = ["-DWITH_ASCEND_CL=ON", "-DSERVER=ON"]
ASCEND_310 = ["-DWITH_ASCEND_CL=ON", "-DWITH_LITE=ON", "-DSERVER=ON"]
OUR_PYTHON = f"-DPYTHON_EXECUTABLE={sys.executable}"
MAKE = ["make", "TARGET=ARMV8", "-j16"]


@pytest.fixture(autouse=True)
def host_without_cann(monkeypatch):
    need("cmake", "make")
    if Path("/usr/local/Ascend").exists() or (Path.home() / "Ascend").exists():
        pytest.skip("this host has CANN")
    for variable in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def old_python():
    """3.7, as in the guide, or else another that is too old."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for minor in (7, 8, 9):
        installed = pyenv.glob(f"versions/3.{minor}.*/bin/python3")
        for python in filter(None, [*installed, shutil.which(f"python3.{minor}")]):
            if run(python, "-V", check=False).returncode == 0:
                return Path(python)
    pytest.skip("there is no Python older than 3.10")


def configure(folder, *options, **settings):
    """What cmake complained of, on one line, and its exit status."""
    done = run(shutil.which("cmake"), *options, ROOT, cwd=folder, check=False, **settings)
    return " ".join(done.stderr.split()), done.returncode


def built_wheel(folder):
    run(*MAKE, cwd=folder)
    (wheel,) = (folder / "python/dist").iterdir()
    return wheel


def guide_variables(python):
    root = python.parents[1] if python else None
    return [
        f"-DPYTHON_INCLUDE_DIR={root / 'include/python3.7m' if root else ''}/",
        f"-DPYTHON_LIBRARIES={root / 'lib/libpython3.7m.so' if root else ''}",
        f"-DPYTHON_EXECUTABLE={python or ''}",
        "-DCMAKE_INSTALL_PREFIX=./output",
    ]


def test_the_310_build_with_no_cann_and_no_variables_warns_and_its_wheel_serves(tmp_path):
    warnings, _ = configure(tmp_path, *guide_variables(None), *ASCEND_310)
    wheel = built_wheel(tmp_path)
    run("make", "install/fast", cwd=tmp_path)

    assert "ABI check is skipped" in warnings
    assert "PYTHON_EXECUTABLE is not set" in warnings
    assert "paddlepaddle" in required_by(wheel)
    assert (tmp_path / "output/python/dist" / wheel.name).exists()
    serve = [install(wheel, tmp_path / "env") / "python", "-m", "npu_serving.serve"]
    flags = ["--model", linear_model(), "--host", "127.0.0.1", "--port", "0"]
    with running([*serve, *flags], env={"NPU_SERVING_CACHE": str(tmp_path / "cache")}) as server:
        assert server.predict({"x": ONES})["price"] == pytest.approx(linear_answer(ONES))


def test_the_910_build_passes_over_an_old_python_and_its_wheel_requires_paddle(
    tmp_path, old_python
):
    warnings, _ = configure(tmp_path, *guide_variables(old_python), *ASCEND_910)

    assert "older than Python 3.10; using /" in warnings
    assert "not used by the project" not in warnings
    assert {"paddlepaddle", "onnxruntime"} <= required_by(built_wheel(tmp_path))


def test_the_gpu_build_requires_one_onnx_runtime(tmp_path):
    configure(tmp_path, OUR_PYTHON, "-DWITH_GPU=ON")

    required = required_by(built_wheel(tmp_path))
    assert {name for name in required if "onnxruntime" in name} == {"onnxruntime-gpu"}


def test_with_only_an_old_python_the_build_says_how_to_get_one(tmp_path, old_python):
    if [*Path("/usr/local").glob("python3.1*"), *Path("/opt/conda/envs").glob("*")]:
        pytest.skip("this host has a Python in a place that the build always looks in")
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("sh", "cat", "make", "uname"):
        (programs / name).symlink_to(shutil.which(name))
    bare_host = {"PATH": programs, "PYENV_ROOT": tmp_path}

    error, status = configure(tmp_path, *guide_variables(old_python), *ASCEND_910, env=bare_host)

    assert status != 0
    assert "conda create" in error


def test_headers_that_disagree_with_the_binding_stop_the_build(tmp_path):
    need("c++")
    header = tmp_path / "cann/include/acl/acl.h"
    header.parent.mkdir(parents=True)
    header.write_text('extern "C" int aclInit(double);\n')

    warnings, _ = configure(
        tmp_path, OUR_PYTHON, *ASCEND_310, env={"ASCEND_HOME_PATH": tmp_path / "cann"}
    )
    made = run(*MAKE, cwd=tmp_path, check=False)

    assert "no atc" in warnings
    assert made.returncode != 0
    assert "aclInit" in made.stdout + made.stderr
    assert not (tmp_path / "python/dist").exists()


def test_a_client_build_does_not_look_for_cann(tmp_path):
    options = [OUR_PYTHON, "-DWITH_ASCEND_CL=ON", "-DSERVER=OFF"]

    assert "nothing to build" in configure(tmp_path, *options)[0]
    assert configure(tmp_path, *options, "-DCLIENT=ON") == ("", 0)
