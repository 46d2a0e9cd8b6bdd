"""The CPU image, built by buildah on a bare Debian and run with no network.

It takes minutes and needs root, so pytest runs it only by name, as .ci/run does.
"""

import os
import shutil

import pytest

from tests.devices.hosts import build_library
from tests.packaging.buildah import Buildah
from tests.packaging.installing import ONES, ask_offline, need, run
from tests.support.paddle_models import linear_answer, linear_model
from tests.support.paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

PRICE = pytest.approx(linear_answer(ONES).item())


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    need("buildah", "debootstrap", "make", "unshare")
    if os.geteuid():
        pytest.skip("making the base needs root")
    folder = tmp_path_factory.mktemp("image")
    yield Buildah(folder).build("cpu", run(ROOT / "scripts/bare-debian.sh").stdout.strip())
    shutil.rmtree(folder)


@pytest.fixture
def volumes(tmp_path):
    shutil.copytree(linear_model("separate"), tmp_path / "models/bert_seq128_model")
    shutil.copytree(linear_model("pir"), tmp_path / "models/model")
    run("chmod", "-R", "a+rX", tmp_path / "models")
    run("install", "-d", "--owner=1000", tmp_path / "cache")
    return [f"--volume={tmp_path}/models:/models:ro", f"--volume={tmp_path}/cache:/cache"]


def test_the_guides_command_works_as_typed(image, volumes):
    typed = (
        "python3 -m paddle_serving_server.serve --model bert_seq128_model --thread 6 --port 9292 "
        "--use_ascend_cl"
    )

    report = ask_offline(image.docker_run(*typed.split(), options=volumes))

    assert report["price"] == PRICE
    assert report["model"]["devices"] == ["cpu"]
    assert report["model"]["fallback"]


def test_with_no_arguments_it_converts_a_pir_model_and_is_healthy_while_it_serves(
    image, volumes, tmp_path
):
    report = ask_offline(image.docker_run(options=volumes), health=image.health_check())

    assert (report["port"], report["price"]) == (9292, PRICE)
    assert report["model"]["backend"] == "onnxruntime"
    assert (report["healthy"], report["healthy once stopped"]) == (True, False)
    assert list((tmp_path / "cache").rglob("*.onnx"))


def test_it_runs_as_the_drivers_user_who_cannot_change_the_server(image):
    assert run(*image.docker_run("id", "-un")).stdout == "HwHiAiUser\n"
    assert run(*image.docker_run("find", "/opt", "-writable", "!", "-type", "l")).stdout == ""


def test_a_user_with_no_volume_may_write_in_the_cache(image):
    run(*image.docker_run("touch", "/cache/file"))


def test_the_loader_learns_the_folder_of_a_python_like_that_of_huaweis_base(image, tmp_path):
    build_library(tmp_path / "lib/libpython3.99.so.1.0")
    (tmp_path / "python3").write_text("#!/bin/sh\necho /python/lib\n")
    (tmp_path / "python3").chmod(0o755)
    shutil.copy(ROOT / "docker/steps/prepare-system.sh", tmp_path)
    script = "PATH=/python:$PATH /python/prepare-system.sh && ldconfig -p"
    options = ["--user=0", f"--volume={tmp_path}:/python"]

    known = run(*image.docker_run("sh", "-c", script, options=options)).stdout

    assert "=> /python/lib/libpython3.99.so.1.0" in known


def test_it_has_the_quick_path_for_grpc(image):
    run(*image.docker_run("python3", "-c", "import npu_serving.transport.http2._nghttp2"))


def test_a_word_that_is_no_program_is_a_subcommand(image):
    assert run(*image.docker_run("devices", "--json")).stdout.strip() == "[]"
