"""Reads what the host has, once, for the checks to judge."""

import grp
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from npu_serving.cann.toolkit import Toolkit, find_toolkit
from npu_serving.core.errors import ServingError
from npu_serving.devices import sources
from npu_serving.devices.discovery import NO_ASCEND, Survey, survey
from npu_serving.devices.npu_smi import parse_npu_smi

CONTROL_NODES = ("/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc")
DRIVER = "/usr/local/Ascend/driver"
NPU_SMI = "/usr/local/bin/npu-smi"
INSTALL_INFO = "/etc/ascend_install.info"
DRIVER_EXTRAS = ("/usr/local/dcmi", INSTALL_INFO)

_HUAWEI = "0x19e5"
_ASCEND_PCI_IDS = {"0xd100", "0xd500", "0xd801", "0xd802", "0xd803", "0xd806"}


@dataclass(frozen=True)
class DeviceNode:
    path: str
    gid: int
    group: str
    mode: int
    is_usable: bool
    """This process may read and write it."""
    is_member: bool
    """This process is in its group."""

    @property
    def is_card(self) -> bool:
        return self.path not in CONTROL_NODES

    @property
    def is_public(self) -> bool:
        return self.mode & 0o006 == 0o006


@dataclass(frozen=True)
class NpuSmi:
    path: str
    output: str = ""
    fault: str | None = None


@dataclass(frozen=True)
class HostFacts:
    survey: Survey = field(default_factory=lambda: Survey([], {}, NO_ASCEND))
    nodes: tuple[DeviceNode, ...] = ()
    pci_chips: int = 0
    """The bus shows them even with no driver, and in a container that was given none."""
    driver: str | None = None
    driver_version: str | None = None
    driver_extras: tuple[str, ...] = ()
    npu_smi: NpuSmi | None = None
    toolkit: Toolkit | None = None

    @property
    def works(self) -> bool:
        return self.survey.problem is None

    @property
    def has_ascend(self) -> bool:
        return bool(self.survey.problem != NO_ASCEND or self.nodes or self.pci_chips or self.driver)


def read_host(root: Path = Path("/")) -> HostFacts:
    with ThreadPoolExecutor(1, "doctor") as pool:
        surveyed = pool.submit(survey)
        npu_smi = _run_npu_smi()
    driver = _find_driver(root)
    return HostFacts(
        survey=surveyed.result(),
        nodes=_nodes(root),
        pci_chips=_count_pci_chips(root),
        driver=driver,
        driver_version=_driver_version(root, driver, npu_smi),
        driver_extras=tuple(path for path in DRIVER_EXTRAS if _exists(root, path)),
        npu_smi=npu_smi,
        toolkit=find_toolkit(),
    )


def _run_npu_smi() -> NpuSmi | None:
    if not (path := sources.find_npu_smi()):
        return None
    output = ""
    try:
        output = sources.run_npu_smi(path)
        parse_npu_smi(output)
    except ServingError as error:
        return NpuSmi(path, output, error.message)
    return NpuSmi(path, output)


def _nodes(root: Path) -> tuple[DeviceNode, ...]:
    cards = (f"/dev/davinci{number}" for number in sources.device_nodes(root / "dev"))
    return tuple(_node(root, path) for path in (*cards, *CONTROL_NODES) if _exists(root, path))


def _node(root: Path, path: str) -> DeviceNode:
    status = _under(root, path).stat()
    group = str(status.st_gid)
    with suppress(KeyError):
        group = grp.getgrgid(status.st_gid).gr_name
    is_usable = os.access(_under(root, path), os.R_OK | os.W_OK)
    is_member = status.st_gid in (os.getegid(), *os.getgroups())
    return DeviceNode(path, status.st_gid, group, status.st_mode & 0o777, is_usable, is_member)


def _count_pci_chips(root: Path) -> int:
    return sum(
        read_or_empty(slot / "vendor").strip() == _HUAWEI
        and read_or_empty(slot / "device").strip() in _ASCEND_PCI_IDS
        for slot in root.glob("sys/bus/pci/devices/*")
    )


def _find_driver(root: Path) -> str | None:
    """Where the installer says that it is, or the usual place, or around the DCMI in use."""
    installed = setting(_under(root, INSTALL_INFO), "Driver_Install_Path_Param")
    places = [f"{installed}/driver"] if installed else []
    around = (str(p) for p in Path(sources.find_dcmi() or "").parents if p.name == "driver")
    return next((p for p in (*places, DRIVER, *around) if _exists(root, f"{p}/lib64")), None)


def _driver_version(root: Path, driver: str | None, npu_smi: NpuSmi | None) -> str | None:
    banner = re.search(r"Version: *(\d[\w.]*)", npu_smi.output if npu_smi else "")
    recorded = setting(_under(root, f"{driver or DRIVER}/version.info"), "Version")
    return recorded or (banner[1] if banner else None)


def setting(path: Path, key: str) -> str | None:
    """From a file of `key=value` lines."""
    found = re.search(rf'^{key}="?([^"\r\n]+)', read_or_empty(path), re.IGNORECASE | re.MULTILINE)
    return found[1].strip() if found else None


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", errors="replace")
    except OSError:
        return ""


def _under(root: Path, path: str) -> Path:
    return root / path.lstrip("/")


def _exists(root: Path, path: str) -> bool:
    # Unlike Path.exists, this does not raise at a folder that this user may not enter.
    return os.access(_under(root, path), os.F_OK)
