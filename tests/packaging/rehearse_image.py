"""The CPU image, built from its Dockerfile on a bare Debian and run with no network.

It takes minutes and needs root, so pytest runs it only by name, as .ci/run does.
"""

import os
import shutil

import pytest

from tests.packaging.dockerfile import build
from tests.packaging.installing import ONES, ask_offline, need, run
from tests.support.paddle_models import linear_answer, linear_model
from tests.support.paths import ROOT

pytestmark = pytest.mark.timeout(1200)

PRICE = pytest.approx(linear_answer(ONES).item())


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    need("debootstrap", "unshare")
    if os.geteuid():
        pytest.skip("a chroot needs root")
    folder = tmp_path_factory.mktemp("image")
    image = build(run(ROOT / "scripts/bare-debian.sh").stdout.strip(), folder)
    shutil.copytree(linear_model("separate"), image.path("/models/bert_seq128_model"))
    shutil.copytree(linear_model("pir"), image.path("/models/model"))
    run("chmod", "-R", "a+rX", image.path("/models"))
    yield image
    shutil.rmtree(folder)


def test_the_guides_command_works_as_typed(image):
    typed = (
        "python3 -m paddle_serving_server.serve --model bert_seq128_model --thread 6 --port 9292 "
        "--use_ascend_cl"
    )

    report = ask_offline(image.docker_run(*typed.split()))

    assert report["price"] == PRICE
    assert report["model"]["devices"] == ["cpu"]
    assert report["model"]["fallback"]


def test_with_no_arguments_it_converts_a_pir_model_and_is_healthy_while_it_serves(image):
    report = ask_offline(image.docker_run(), health=image.health_check())

    assert (report["port"], report["price"]) == (9292, PRICE)
    assert report["model"]["backend"] == "onnxruntime"
    assert (report["healthy"], report["healthy once stopped"]) == (True, False)
    assert list(image.path("/cache").rglob("*.onnx"))


def test_it_runs_as_the_drivers_user_who_cannot_change_the_server(image):
    assert run(*image.docker_run("id", "-un")).stdout == "HwHiAiUser\n"
    assert run(*image.docker_run("find", "/opt", "-writable", "!", "-type", "l")).stdout == ""


def test_it_has_the_quick_path_for_grpc(image):
    run(*image.docker_run("python3", "-c", "import npu_serving.wire.http2._nghttp2"))


def test_a_word_that_is_no_program_is_a_subcommand(image):
    assert run(*image.docker_run("devices", "--json")).stdout.strip() == "[]"
