import shlex
from dataclasses import replace

import pytest

from npu_serving.core.errors import ServingError
from npu_serving.devices.card import Card
from npu_serving.devices.discovery import Survey
from npu_serving.tools.doctor.docker import docker_run, image_for
from npu_serving.tools.doctor.host import CONTROL_NODES, DeviceNode, HostFacts, NpuSmi

CARDS = [Card(id=n, name="310P3", health="OK") for n in (4, 5, 6)]
PATHS = ("/dev/davinci4", "/dev/davinci5", "/dev/davinci6", *CONTROL_NODES)
DRIVER_ONLY = HostFacts(
    Survey(CARDS, {}, "no CANN toolkit was found"),
    nodes=tuple(DeviceNode(path, 1001, "HwHiAiUser", 0o660, True, True) for path in PATHS),
    driver="/opt/Ascend/driver",
    driver_extras=("/usr/local/dcmi",),
    npu_smi=NpuSmi("/usr/local/sbin/npu-smi"),
)


def words(*arguments):
    return shlex.split(docker_run(*arguments).replace("\\\n", ""))


def test_the_line_has_all_that_the_chosen_cards_need_of_this_host(tmp_path):
    (tmp_path / "bert").mkdir()

    assert words(DRIVER_ONLY, (4, 6), tmp_path / "bert", None) == shlex.split(f"""
        docker run --rm -p 9292:9292 --device /dev/davinci4 --device /dev/davinci6
        --device /dev/davinci_manager --device /dev/devmm_svm --device /dev/hisi_hdc
        --group-add 1001 -v /opt/Ascend/driver:/usr/local/Ascend/driver:ro
        -v /usr/local/sbin/npu-smi:/usr/local/bin/npu-smi:ro -v /usr/local/dcmi:/usr/local/dcmi:ro
        --shm-size 1g -v {tmp_path}/bert:/models/bert:ro -v npu-serving-cache:/cache
        npu-serving:310p npu-serving serve --model /models/bert --port 9292
        --use_ascend_cl --npu_ids 4,6 --no_fallback
    """)


def test_a_node_that_the_board_lacks_is_left_out():
    board = replace(DRIVER_ONLY, nodes=DRIVER_ONLY.nodes[:4])

    assert "/dev/hisi_hdc" not in words(board, None, None, None)


def test_a_missing_card_is_refused_with_those_that_exist():
    with pytest.raises(ServingError, match="4, 5, 6"):
        docker_run(DRIVER_ONLY, (2,), None, None)


def test_a_line_for_another_host_has_the_usual_nodes_and_mounts():
    line = words(HostFacts(), (2,), None, "mine:1")

    assert {"/dev/davinci2", *CONTROL_NODES, "mine:1"} <= set(line)
    assert "/etc/ascend_install.info:/etc/ascend_install.info:ro" in line


def test_a_models_name_stays_text(tmp_path):
    model = tmp_path / "a b; $(c)'.onnx"
    model.touch()

    assert f"/models/{model.name}" in words(DRIVER_ONLY, "all", model, None)


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        *((name, "910") for name in ("910A", "910B", "910ProB", "910PremiumA")),
        *((name, "910b") for name in ("910B3", "910B2C", "910B4-1")),
        ("310P3", "310p"),
        ("310Pvir02", "310p"),
        ("310", "310"),
    ],
)
def test_the_image_follows_the_chip(name, tag):
    assert image_for([name]) == f"npu-serving:{tag}"


@pytest.mark.parametrize("names", [["310B4"], ["Ascend910"], ["310P3", "910A"]], ids=str)
def test_chips_that_no_image_fits_are_not_given_a_wrong_one(names):
    with pytest.raises(ServingError, match="--image"):
        image_for(names)
