from dataclasses import replace

import pytest

from npu_serving.devices.card import Card
from npu_serving.devices.discovery import Survey
from npu_serving.tools.doctor.driver import check_driver, check_nodes, check_permissions
from npu_serving.tools.doctor.host import CONTROL_NODES, DeviceNode, HostFacts, read_host
from tests.devices.hosts import needs_bare_host

pytestmark = needs_bare_host

NODE = DeviceNode("/dev/davinci4", 1001, "HwHiAiUser", 0o660, is_usable=False, is_member=False)


@pytest.fixture
def host_with(tmp_path):
    def read(*paths):
        for path, _, text in (path.partition(" ") for path in paths):
            (tmp_path / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path[1:]).write_text(text)
        return read_host(tmp_path)

    return read


def test_a_full_set_of_nodes_passes(host_with):
    host = host_with("/dev/davinci4", *CONTROL_NODES)

    assert check_nodes(host).status == check_permissions(host).status == "ok"


def test_each_missing_node_is_given_its_device_flag(host_with):
    check = check_nodes(host_with("/dev/davinci4", "/dev/davinci_manager"), named=(4, 5))

    assert check.status == "fail"
    assert check.fix.endswith(
        "add --device /dev/davinci5 --device /dev/devmm_svm --device /dev/hisi_hdc"
    )


def test_a_missing_node_is_only_a_warning_while_the_cards_work():
    assert check_nodes(HostFacts(Survey([Card(id=0)], {}, None))).status == "warn"


def test_a_chip_on_the_bus_shows_that_the_host_is_meant_to_have_a_driver(host_with):
    slots = "/sys/bus/pci/devices"
    network_card = (f"{slots}/a/vendor 0x19e5\n", f"{slots}/a/device 0xa222\n")
    assert not host_with(*network_card).has_ascend

    host = host_with(f"{slots}/b/vendor 0x19e5\n", f"{slots}/b/device 0xd802\n")

    assert host.has_ascend
    assert "PCI bus: 1" in check_nodes(host).detail
    assert "-v /usr/local/Ascend/driver:/usr/local/Ascend/driver" in check_driver(host).fix


@pytest.mark.parametrize(
    ("node", "fix"),
    [
        (NODE, "--group-add 1001"),
        (NODE, "usermod -aG HwHiAiUser"),
        (replace(NODE, mode=0o600), "chmod g+rw /dev/davinci4"),
        (replace(NODE, is_member=True), "--device /dev/davinci4"),
        (replace(NODE, mode=0o666), "--device /dev/davinci4"),
    ],
)
def test_the_fix_for_a_refused_node_follows_its_cause(node, fix):
    check = check_permissions(HostFacts(nodes=(node,)))

    assert check.status == "fail"
    assert fix in check.fix


@pytest.mark.parametrize(("version", "status"), [("24.1.rc2", "ok"), ("21.0.4", "fail")])
def test_the_driver_is_found_where_its_installer_put_it(host_with, version, status):
    host = host_with(
        "/etc/ascend_install.info UserName=HwHiAiUser\r\nDriver_Install_Path_Param=/opt/A\r\n",
        "/opt/A/driver/lib64/driver/libdcmi.so",
        f"/opt/A/driver/version.info ascendhal_version=7.35\nVersion={version}\n",
    )

    check = check_driver(host)

    assert check.status == status
    assert check.detail.startswith(f"{version} in /opt/A/driver")


def test_a_version_file_without_the_libraries_is_no_driver(host_with):
    check = check_driver(host_with("/usr/local/Ascend/driver/version.info Version=24.1.0"))

    assert check.status == "fail"
    assert "-v /usr/local/Ascend/driver" in check.fix
