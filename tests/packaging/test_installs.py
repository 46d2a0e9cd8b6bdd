import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.packaging.installing import install, need, required_by, run
from tests.support.engines import record_package
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

EXTENSION = "npu_serving/transport/http2/_nghttp2.abi3.so"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, as a repository of its own."""
    need("git")
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT, check=False)
    if listed.returncode:
        pytest.skip("this is not a git checkout")
    for name in listed.stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Everything"]):
        run(*git, *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built by way of the source archive, so that it shows what the archive lacks."""
    out = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "uv", "build", "--python", sys.executable, "-o", out, repository)
    return next(out.glob("*.whl"))


def names_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return archive.namelist()


def demo_of(requirement, folder):
    programs = install(requirement, folder / "env")
    cache = {"NPU_SERVING_CACHE": folder / "cache"}
    return run(programs / "npu-serving", "demo", cwd=folder, env=cache).stdout


def test_the_demo_runs_from_a_wheel(wheel, tmp_path):
    assert "212.0 Fahrenheit" in demo_of(f"{wheel}[paddle]", tmp_path)
    assert list(tmp_path.glob("env/lib/*/site-packages/paddle"))


def test_pip_does_not_put_paddle_over_its_gpu_build(repository, wheel, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    record_package(packages, "paddlepaddle-gpu", "3.1.0")
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python"]

    run(*pip, "wheel", "--no-deps", "-w", tmp_path, repository, env={"NPU_SERVING_PURE_PYTHON": 1})

    (for_this_host,) = tmp_path.glob("*.whl")
    assert required_by(wheel) - required_by(for_this_host) == {"paddlepaddle"}


def test_the_demo_runs_from_a_git_url(repository, tmp_path):
    assert "212.0 Fahrenheit" in demo_of(f"git+{repository.as_uri()}", tmp_path)


def test_the_wheel_holds_the_whole_package_and_no_stock_name(wheel, repository):
    shipped = {name for name in names_in(wheel) if ".dist-info/" not in name}

    tracked = set(run("git", "ls-files", "npu_serving", cwd=repository).stdout.split())
    assert shipped - {EXTENSION} == tracked


def test_a_wheel_built_with_a_compiler_has_the_extension_for_every_python(wheel):
    need("cc")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        pytest.skip("Python's headers are not installed")

    assert "-cp310-abi3-" in wheel.name
    assert EXTENSION in names_in(wheel)


@pytest.mark.parametrize(
    ("env", "tag"),
    [({"CC": "/no/compiler"}, "-abi3-"), ({"NPU_SERVING_PURE_PYTHON": "1"}, "-py3-none-any")],
)
def test_a_wheel_is_built_without_a_compiler(env, tag, tmp_path):
    run(sys.executable, ROOT / "scripts/build_wheel.py", tmp_path, env=env)

    (wheel,) = tmp_path.iterdir()
    assert tag in wheel.name
    assert EXTENSION not in names_in(wheel)
